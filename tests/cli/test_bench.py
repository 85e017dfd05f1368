import subprocess
import sys

import torch

from smallops.cli import bench, main
from smallops.ops import OPS
from smallops.tuning import grid, headline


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


def test_the_grid_has_a_ratio_for_each_size(monkeypatch, capsys):
    longest = max(OPS, key=len)
    monkeypatch.setattr(bench, "OPS", {name: OPS[name] for name in ("mul", "mul_", "sum", longest)})
    monkeypatch.setenv("COLUMNS", "60")
    threads = torch.get_num_threads()
    assert main(["bench", "--all", "--quick"]) == 0
    assert torch.get_num_threads() == threads
    printed = capsys.readouterr().out
    [row] = [line for line in printed.splitlines() if line.startswith(longest)]
    assert row.removeprefix(longest).count("x") == len(grid.SIZES)
    assert "geometric mean" in printed
