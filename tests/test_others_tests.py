import pytest

from tools import others_tests

SUITE = """
import os, sys, warnings
import torch

def is_accelerated():
    if smallops := sys.modules.get("smallops"):
        with smallops.profile() as profile:
            torch.ones(2) * 2
        return "numba" in profile.routes

def test_passes(): assert torch.rand(()).item() == torch.rand((), generator=torch.Generator().manual_seed(0)).item()
def test_fails(): assert False
def test_notices(): assert not is_accelerated()
def test_warns(): [warnings.warn("again") for _ in range(1 if is_accelerated() else 2)]
def test_crashes(): is_accelerated() and os._exit(0)
"""


@pytest.mark.native
def test_only_the_tests_that_differ_are_printed(tmp_path, capsys):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "__init__.py").touch()
    (tmp_path / "tests" / "test_theirs.py").write_text(SUITE)
    arguments = ["--sb3", str(tmp_path), "--results", str(tmp_path / "results")]
    assert others_tests.main(arguments) == 1
    assert capsys.readouterr().out.splitlines() == [
        "sb3: without smallops, {'passed': 4, 'failed': 1}",
        "test_theirs.py::test_notices",
        "    passed without smallops, failed with it",
        "test_theirs.py::test_warns",
        "    2 without smallops, 1 with it: UserWarning: again",
        "test_theirs.py::test_crashes",
        "    passed without smallops, crashed with it",
        "sb3: 3 of 5 differ",
    ]
    assert others_tests.main([*arguments, "-k", "passes or fails"]) == 0
    assert capsys.readouterr().out.endswith("sb3: 0 of 2 differ\n")
