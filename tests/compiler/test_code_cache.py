"""The cache of compiled code never gives the wrong code, and never stops the program."""

import os
import subprocess
import sys

import pytest

from tests.support import run_python

pytestmark = pytest.mark.native

# Prints whether it had to compile, and what the function gives for 10.
PROGRAM = """
import ctypes, os, sys
sys.dont_write_bytecode = True
sys.path.insert(0, os.environ["MODULES"])
from smallops.compiler import code_cache
from smallops.compiler.structs import native_type
import callee

address = code_cache.load(callee.scaled_by(int(os.environ["FACTOR"])), (native_type(int),))
has_compiled = "smallops.compiler.backend" in sys.modules
print("compiled" if has_compiled else "cached", ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)(10))
"""
CALLEE = """
STEP = 0
def shift(x):
    return x + STEP
def scaled_by(factor):
    return lambda x: shift(x) * factor
"""


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "callee.py").write_text(CALLEE)
    return {"MODULES": str(tmp_path), "SMALLOPS_CACHE_DIR": str(tmp_path / "cache"), "FACTOR": "2"}


def run(environment, **changes):
    return run_python(PROGRAM, **{**environment, **changes}).stdout.strip()


def test_closures_of_one_factory_are_told_apart(environment):
    assert [run(environment, FACTOR=factor) for factor in "2323"] == [
        "compiled 20",
        "compiled 30",
        "cached 20",
        "cached 30",
    ]


def test_editing_a_callee_or_its_constant_outdates_the_caller(environment, tmp_path):
    assert run(environment) == "compiled 20"
    (tmp_path / "callee.py").write_text(CALLEE.replace("0", "1"))
    assert run(environment) == "compiled 22"
    (tmp_path / "callee.py").write_text(CALLEE.replace("0", "1").replace("+", "-"))
    assert run(environment) == "compiled 18"


def test_a_file_that_is_edited_after_its_import_is_not_compiled(environment):
    edit = f"import callee; open(callee.__file__, 'w').write({CALLEE.replace('+', '-')!r})"
    program = PROGRAM.replace("import callee", edit)
    failed = subprocess.run([sys.executable, "-c", program], env=os.environ | environment, capture_output=True)
    assert b"the source of shift is missing" in failed.stderr


def test_a_damaged_file_is_replaced(environment, tmp_path):
    run(environment, FACTOR="3")
    [other] = (tmp_path / "cache").iterdir()
    run(environment)
    [file] = set((tmp_path / "cache").iterdir()) - {other}
    for damaged in (b"", file.read_bytes()[:-9], other.read_bytes()):
        file.write_bytes(damaged)
        assert run(environment) == "compiled 20"
    assert run(environment) == "cached 20"


def test_it_works_without_a_writable_folder(environment, tmp_path):
    assert run(environment, SMALLOPS_CACHE_DIR=str(tmp_path / "callee.py" / "cache")) == "compiled 20"


TROUBLES = {
    "read-only": """
def refuse(event, args):
    if event == "open" and str(args[0]).startswith(os.environ["SMALLOPS_CACHE_DIR"]) and args[2] & os.O_CREAT:
        raise OSError(errno.EROFS, "Read-only file system")
sys.addaudithook(refuse)  # permissions would not stop root
""",
    "full": "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))",
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_cache_that_cannot_be_written_is_still_read_and_left_clean(trouble, environment, tmp_path):
    if trouble == "full":
        pytest.importorskip("resource")
    run(environment)
    program = f"import errno, os, sys; sys.dont_write_bytecode = True\n{TROUBLES[trouble]}\n{PROGRAM}"
    outcomes = [run_python(program, **environment | {"FACTOR": factor}).stdout.strip() for factor in "23"]
    assert outcomes == ["cached 20", "compiled 30"]
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_a_killed_writer_leaves_nothing_in_the_way(environment):
    program = f"import os; os.fsync = lambda _: os.kill(os.getpid(), 9)\n{PROGRAM}"
    assert subprocess.run([sys.executable, "-c", program], env=os.environ | environment).returncode in (-9, 9)
    assert [run(environment), run(environment)] == ["compiled 20", "cached 20"]


def test_processes_may_write_at_once(environment):
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM],
            env={**os.environ, **environment, "FACTOR": factor},
            stdout=subprocess.PIPE,
            text=True,
        )
        for factor in "2323"
    ]
    assert [process.communicate()[0].split()[1] for process in processes] == ["20", "30", "20", "30"]
    assert [run(environment, FACTOR=factor) for factor in "23"] == ["cached 20", "cached 30"]


def test_cold_and_warm_give_the_same_bits_and_warm_needs_no_compiler(tmp_path):
    program = """
        import sys, torch, smallops
        x = torch.linspace(-3, 3, 37)
        with smallops.profile() as profile:
            print([smallops.tanh(x).tolist() for _ in range(2)])
        print(dict(profile.routes), "smallops.compiler.backend" in sys.modules)
    """
    cold, warm = (run_python(program, SMALLOPS_CACHE_DIR=str(tmp_path)).stdout.splitlines() for _ in range(2))
    assert cold[0] == warm[0]
    assert (cold[1], warm[1]) == ("{'numba': 2} True", "{'numba': 2} False")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no `pty`")
@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_wait_is_explained_once_and_only_on_a_terminal(is_terminal, tmp_path):
    program = f"""
        import os, pty, sys, torch, smallops
        from smallops.compiler import code_cache
        reader, writer = pty.openpty() if {is_terminal} else os.pipe()
        sys.stderr, code_cache._PATIENCE = open(writer, "w"), 0.01
        smallops.neg(smallops.abs(torch.ones(3)))
        print("end", file=sys.stderr, flush=True)
        text = b""
        while b"end" not in text.split():
            text += os.read(reader, 1000)
        print(text.count(b"smallops: compiling kernels"))
    """
    cold, warm = (int(run_python(program, SMALLOPS_CACHE_DIR=str(tmp_path)).stdout) for _ in range(2))
    assert (cold, warm) == (is_terminal, 0)
