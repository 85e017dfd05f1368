import os
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from textwrap import dedent

import pytest

pytestmark = pytest.mark.native

POSIX = pytest.mark.skipif(sys.platform == "win32", reason="it needs a shell, signals or a venv's `bin`")
COMMAND = shutil.which("smallops", path=sysconfig.get_path("scripts"))
INSTALLED = pytest.mark.skipif(not COMMAND, reason="the `smallops` command is not installed")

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
    return lambda *args, **variables: outcome([*command, *args], tmp_path, **variables)


def outcome(command, folder, **variables):
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=300)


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
    assert "calls ran natively" in table


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ([], 1, "name a program"),
        (["absent.py"], 2, "absent.py"),
        (["-m", "absent"], 1, "absent"),
        (["-uI", "program.py"], 1, "with -uI"),
    ],
)
def test_a_program_that_cannot_run(run, args, status, message):
    done = run(*args)
    assert done.returncode == status
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("command", [[sys.executable, "-m", "smallops"], pytest.param([COMMAND], marks=INSTALLED)])
def test_the_program_is_the_first_to_import_torch(command, tmp_path):
    (tmp_path / "program.py").write_text("import os; os.environ['OMP_NUM_THREADS'] = '1'; import work")
    (tmp_path / "work.py").write_text("import torch; torch.ones(1) * 2; print(torch.get_num_threads())")
    done = subprocess.run([*command, "run", "--profile", "program.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "1\n"
    assert "2 calls ran natively" in done.stderr


@pytest.mark.parametrize("line", ["import smallops", "from smallops import *", "from smallops.rl import gae"])
def test_a_program_that_imports_smallops_first(run, line, tmp_path):
    (tmp_path / "own.py").write_text(f"{line}\nimport smallops\nprint(smallops.ones(1) * 2)")
    done = run("--profile", "own.py")
    assert done.stdout == "tensor([2.])\n"
    assert "2 calls ran natively" in done.stderr


LAZILY = """
spec = importlib.util.find_spec("torch")
spec.loader = importlib.util.LazyLoader(spec.loader)
torch = sys.modules["torch"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(torch)
import json
torch.Tensor
import csv
"""
CAN_BE_LAZY = pytest.mark.skipif(
    sys.version_info >= (3, 12, 3) or sys.platform == "win32", reason="torch itself cannot be imported so"
)


@pytest.mark.parametrize("lines", ["torch = importlib.import_module('torch')", pytest.param(LAZILY, marks=CAN_BE_LAZY)])
def test_other_ways_to_import_torch(run, lines, tmp_path):
    (tmp_path / "own.py").write_text(f"import importlib.util, sys\n{lines}\ntorch.ones(1) * 2")
    assert "2 calls ran natively" in run("--profile", "own.py").stderr


SELF_PORTRAIT = """
import sys, warnings
print(sys.flags, sys.argv, sys.path, sorted(sys.modules))
print(sorted(vars()), type(__builtins__), sys._getframe().f_back is None)
import deprecated, absent
"""


@pytest.mark.parametrize(
    "args",
    [["own.py", "-h"], ["-u", "-O", "-m", "own"], ["-W", "always", "-c", SELF_PORTRAIT, "--profile"], ["--", "own.py"]],
)
def test_a_program_without_torch_finds_nothing_else_than_under_python(run, args, tmp_path):
    (tmp_path / "own.py").write_text(SELF_PORTRAIT)
    (tmp_path / "deprecated.py").write_text("import warnings; warnings.warn('old', stacklevel=2)")
    ours, pythons = run(*args), outcome([sys.executable, *args], tmp_path)
    assert "No module named 'absent'" in ours.stderr
    assert (ours.returncode, ours.stdout, ours.stderr) == (pythons.returncode, pythons.stdout, pythons.stderr)


@pytest.mark.parametrize("options", [["-O", "-m"], ["-Om"], ["-X", "utf8", "-Om"], ["-Wdefault", "-Xutf8", "-Om"]])
def test_the_options_of_the_python_that_runs_smallops_hold(options, tmp_path):
    done = outcome([sys.executable, *options, "smallops", "run", "-c", "print(__debug__)"], tmp_path)
    assert done.stdout == "False\n"


@POSIX
def test_ctrl_c_ends_it_by_the_signal(run):
    heeding = "signal.signal(signal.SIGINT, signal.default_int_handler)"  # a shell's background job ignores it
    done = run("-c", f"import torch, signal; {heeding}; signal.raise_signal(signal.SIGINT)")
    assert done.returncode == -signal.SIGINT


COUNTING_INTERRUPTS = """
import os, signal, time
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: os.write(1, b"interrupted\\n"))
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"no more\\n"))
time.sleep(0.5)  # for the launcher to set its handlers
os.write(1, b"ready\\n")
os.read(0, 1)
"""


@POSIX
@pytest.mark.parametrize(
    ("number", "inherited"),
    [(signal.SIGINT, signal.SIG_DFL), (signal.SIGINT, signal.SIG_IGN), (signal.SIGTERM, signal.SIG_DFL)],
)
def test_a_profiled_program_gets_each_signal_once(number, inherited):
    with subprocess.Popen(
        [sys.executable, "-m", "smallops", "run", "--profile", "-c", COUNTING_INTERRUPTS],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, inherited),
    ) as launcher:

        def next_line():
            assert select.select([launcher.stdout], [], [], 30)[0]
            return launcher.stdout.readline()

        assert next_line() == b"ready\n"
        for send in (os.kill, os.killpg, os.killpg, os.kill, os.kill):
            send(launcher.pid, number)
            assert next_line() == b"interrupted\n"
            time.sleep(0.2)  # for a second one to come
            launcher.send_signal(signal.SIGUSR1)
            assert next_line() == b"no more\n"
        launcher.stdin.close()
    assert launcher.returncode == 0


@pytest.mark.parametrize("body", ["print('own')", "import absent"])
def test_the_users_sitecustomize_runs(run, body, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(body)
    args = ["-c", "import sys; print(sys.modules.get('sitecustomize'))"]
    ours, pythons = (
        run(*args, PYTHONPATH=str(tmp_path)),
        outcome([sys.executable, *args], tmp_path, PYTHONPATH=str(tmp_path)),
    )
    launchers = outcome([sys.executable, "-c", ""], tmp_path, PYTHONPATH=str(tmp_path))  # which is a Python too
    assert (ours.stdout, ours.stderr) == (launchers.stdout + pythons.stdout, launchers.stderr + pythons.stderr)


REPORT = "import torch; print(type(vars(torch.Tensor).get('mul')).__name__)"


@pytest.mark.parametrize(
    "args",
    [
        ["python", "-c", REPORT],
        ["-c", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {REPORT!r}])"],
        pytest.param(["./start.sh"], marks=POSIX),
        pytest.param(["smallops", "run", "own.py"], marks=INSTALLED),
    ],
    ids=["a command", "a child", "a shell script", "itself"],
)
def test_every_python_below_it_is_accelerated(run, args, tmp_path):
    (tmp_path / "own.py").write_text(REPORT)
    (tmp_path / "start.sh").write_text(f"#!/bin/sh\n'{sys.executable}' own.py")
    (tmp_path / "start.sh").chmod(0o755)
    done = run(*args)
    assert (done.stdout, done.stderr) == ("Method\n", "")


@POSIX
def test_a_python_that_lacks_smallops_is_left_alone(run, tmp_path):
    venv.create(tmp_path / "other")
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("from . import _C")
    (tmp_path / "torch" / "_C.py").write_text("")
    done = run("other/bin/python", "-c", "import torch; print('imported')", PYTHONPATH="")
    assert (done.stdout, done.stderr) == ("imported\n", "")


def test_a_spawned_child_sends_back_an_object_of_the_scripts(run, tmp_path):
    (tmp_path / "own.py").write_text(
        dedent("""
        import dataclasses, multiprocessing, torch
        @dataclasses.dataclass
        class Score:
            value: float
        def work(x):
            return Score((torch.ones(1) * x).item())
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(work, [2]))
        """)
    )
    done = run("--profile", "own.py")
    assert (done.stdout, done.stderr.count("calls ran natively")) == ("[Score(value=2.0)]\n", 1)


def test_another_thread_imports_while_torch_is_being_imported(run, tmp_path):
    (tmp_path / "own.py").write_text(
        dedent(f"""
        import sys, threading, time
        def other():
            while "torch._C" not in sys.modules:
                time.sleep(0.001)
            import asyncio
        (thread := threading.Thread(target=other)).start()
        {REPORT}
        thread.join()
        """)
    )
    done = run("own.py")
    assert (done.stdout, done.stderr) == ("Method\n", "")
