import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.native

PROGRAM = """
import atexit, pickle, sys, torch, neighbour
class Own: pass
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))).__module__))
print(sys.argv[1:], __file__.endswith("program.py"), (2 * torch.ones(1)).item())
torch.ones(1, requires_grad=True) * 2
exec(sys.argv[1])
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").write_text("")
    command = [sys.executable, "-m", "smallops", "run"]
    return lambda *args: subprocess.run([*command, *args], cwd=tmp_path, capture_output=True, text=True)


@pytest.mark.parametrize("target", [["program.py"], ["-m", "program"]])
def test_the_arguments_and_the_exit_status_are_the_programs(run, target):
    arguments = ["sys.exit(7)", "--profile", "-m", "x", "--", "-h"]
    done = run(*target, *arguments)
    assert (done.returncode, done.stdout, done.stderr) == (7, f"{arguments} True 2.0\n__main__\n", "")


def test_an_error_is_shown_as_python_would_and_the_profile_follows(run):
    done = run("--profile", "program.py", "open('absent')")
    traceback, table = done.stderr.split("\nsmallops: ")
    assert done.returncode == 1
    assert "FileNotFoundError" in traceback
    assert "smallops" not in traceback.replace("test_an_error", "")
    assert table.startswith("3 of the 5 calls")
    assert ". 1 x Tensor.__mul__, in <module> (program.py, line 6)" in table
    assert "use `torch.no_grad()`" in table
    assert "a tensor requires grad" in table


@pytest.mark.parametrize(
    ("args", "message"), [([], "name a program"), (["absent.py"], "absent.py"), (["-m", "absent"], "absent")]
)
def test_a_missing_program(run, args, message):
    done = run(*args)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("command", [[sys.executable, "-m", "smallops"], [Path(sys.executable).with_name("smallops")]])
def test_the_program_is_the_first_to_import_torch(command, tmp_path):
    (tmp_path / "program.py").write_text("import os; os.environ['OMP_NUM_THREADS'] = '1'; import work")
    (tmp_path / "work.py").write_text("import torch; torch.ones(1) * 2; print(torch.get_num_threads())")
    done = subprocess.run([*command, "run", "--profile", "program.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "1\n"
    assert "smallops: 2 of the 2 calls" in done.stderr


@pytest.mark.parametrize("line", ["import smallops", "from smallops import *", "from smallops.rl import gae"])
def test_a_program_that_imports_smallops_first(run, line, tmp_path):
    (tmp_path / "own.py").write_text(f"{line}\nimport smallops\nprint(smallops.ones(1) * 2)")
    done = run("--profile", "own.py")
    assert done.stdout == "tensor([2.])\n"
    assert "Tensor.__mul__" in done.stderr


LAZILY = """
spec = importlib.util.find_spec("torch")
spec.loader = importlib.util.LazyLoader(spec.loader)
torch = sys.modules["torch"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(torch)
import json
torch.Tensor
import csv
"""


@pytest.mark.parametrize("lines", ["torch = importlib.import_module('torch')", LAZILY])
def test_other_ways_to_import_torch(run, lines, tmp_path):
    (tmp_path / "own.py").write_text(f"import importlib.util, sys\n{lines}\ntorch.ones(1) * 2")
    assert "smallops: 2 of the 2 calls" in run("--profile", "own.py").stderr
