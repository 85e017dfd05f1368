import subprocess
import sys

from smallops.tuning import headline


def test_bench_prints_every_case():
    command = [sys.executable, "-m", "smallops", "bench", "--quick"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    for case in headline.CASES:
        [row] = [line for line in lines if line.startswith(f"{case}  ")]
        assert "x" in row[len(case) :]


def test_a_missing_command_is_a_usage_error():
    done = subprocess.run([sys.executable, "-m", "smallops"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "usage: smallops" in done.stderr
