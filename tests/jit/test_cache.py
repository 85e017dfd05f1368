"""A kernel is compiled once on a machine, and again whenever its code could differ."""

import pytest

from tests.support import run_python

pytestmark = pytest.mark.native

HELPERS = """
import numba
OFFSET = 0
@numba.njit
def shifted(x):
    return x + OFFSET
"""

# Each line is a result, and whether getting it took compiling.
PROGRAM = """
import os, sys, numpy as np, torch, smallops
sys.dont_write_bytecode = True
sys.path.insert(0, os.environ["MODULES"])
import helpers, numba
from numba.core import event

def scaled_by(factor):
    return smallops.kernel(lambda x: helpers.shifted(x[0]) * factor)

def run(function):
    with event.install_recorder("numba:compile") as compilations:
        print(function(torch.ones(2, dtype=torch.int64)), bool(compilations.buffer), sep=":")
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "helpers.py").write_text(HELPERS)
    settings = {"MODULES": str(tmp_path), "SMALLOPS_CACHE_DIR": str(tmp_path / "cache")}
    return lambda lines, **more: run_python(PROGRAM + lines, **settings, **more).stdout.split()


def test_closures_helpers_and_settings_are_told_apart(run, tmp_path):
    assert run("run(scaled_by(2))") == ["2:True"]
    changes = "run(scaled_by(3)); run(scaled_by(2)); helpers.OFFSET = 1; run(scaled_by(2))"
    assert run(changes) == ["3:True", "2:False", "4:True"]
    settings = "; numba.config.LOOP_VECTORIZE = 0; run(scaled_by(2))"
    assert run(changes + settings) == ["3:False", "2:False", "4:False", "4:True"]
    (tmp_path / "helpers.py").write_text(HELPERS.replace("+", "-"))
    assert run(changes) == ["3:True", "2:True", "0:True"]


def test_a_cached_kernel_still_counts_its_writes_and_checks_its_bounds(run):
    program = """
sort, x = smallops.kernel(lambda x, y, at: (x.sort(), y[at])[1]), torch.tensor([2.0, 1])
run(lambda y: (sort(x, y, 0), x._version + y._version)[1])
try:
    sort(x, torch.ones(2, dtype=torch.int64), 2)
except IndexError:
    print("raised")
"""
    assert [run(program), run(program)] == [["1:True", "raised"], ["1:False", "raised"]]


def test_what_the_key_cannot_cover_is_not_cached(run):
    program = """
STEP = int(os.environ["STEP"])
@numba.extending.register_jitable
def step():
    return STEP
run(smallops.kernel(lambda x: step()))
numba.extending.overload(np.einsum)(lambda x: lambda x: STEP)
run(smallops.kernel(lambda x: np.einsum(x)))
"""
    assert [run(program, STEP=step) for step in "12"] == [["1:True"] * 2, ["2:True"] * 2]


def test_helpers_of_one_name_are_not_confused_in_a_later_process(run):
    program = """
def sum_of(step):
    return numba.njit("i8(i8)")(lambda n: np.sort(np.arange(n + 2) * step).sum())
first, second = sum_of(1), sum_of(100)
run(smallops.kernel(lambda x: first(x[0]) - second(x[0])))
"""
    assert {run(program, PYTHONHASHSEED=seed)[0].split(":")[0] for seed in "14"} == {"-297"}


def test_a_modules_attribute_that_is_reached_in_another_way(run):
    program = """
import types
lazy, helpers.GAIN = types.ModuleType("lazy"), int(os.environ["GAIN"])
lazy.__getattr__ = lambda name: getattr(helpers, name)
gain_of = numba.njit(lambda module: module.GAIN)
run(smallops.kernel(lambda x: gain_of(helpers)))
run(smallops.kernel(lambda x: lazy.GAIN))
"""
    assert [run(program, GAIN=gain) for gain in "12"] == [["1:True"] * 2, ["2:True"] * 2]


def test_what_numba_could_not_load_works_in_a_later_process(run):
    program = """
@numba.njit
def count_down(x, steps):
    if steps:
        count_down(x, steps - 1)
    else:
        x[0] = 7
run(smallops.kernel(lambda x: (count_down(x, 2), x[0])[1]))
run(smallops.kernel(eval("lambda x: x[0]", {})))
"""
    assert [run(program), run(program)] == [["7:True", "1:True"]] * 2
