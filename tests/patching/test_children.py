"""The processes that a program under `accelerate` starts."""

import subprocess
import sys
import types

import pytest

from smallops.patching.hook import smallops_hook

pytestmark = pytest.mark.native

PROGRAM = """
import multiprocessing, sys

def is_accelerated():
    import torch
    return type(vars(torch.Tensor).get("mul")).__name__ == "Method"

def report(uses_torch, method):
    if not uses_torch:
        return print("torch" in sys.modules, "smallops" in sys.modules, flush=True)
    print(is_accelerated(), sys.modules["smallops.patching.switch"].SWITCH.finder.sampler is not None, flush=True)
    if method:
        start(method, True, None)

def start(method, *args):
    (child := multiprocessing.get_context(method).Process(target=report, args=args)).start()
    child.join()

if __name__ == "__main__":
    start(sys.argv[1], False, None)
    start(sys.argv[1], True, sys.argv[2:] and sys.argv[2])
"""


@pytest.mark.parametrize(
    ("options", "methods", "expected"),
    [([], ["spawn", "spawn"], ["True True"] * 2), (["--no-record"], ["forkserver"], ["True False"])],
)
def test_those_that_use_torch_are_accelerated(options, methods, expected, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "smallops", "run", *options, str(tmp_path / "program.py"), *methods]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.stdout.splitlines(), done.stderr) == (["False False", *expected], "")


def test_torchs_loader_may_first_run_another_module():
    run, other = [], types.ModuleType("other")
    smallops_hook._Finder(())._watch(loader := types.SimpleNamespace(exec_module=run.append), "torch")
    waiting = loader.exec_module
    waiting(other)
    assert (run, loader.exec_module) == ([other], waiting)
