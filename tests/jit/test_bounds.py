"""An index that is far out of range raises an error, by whatever way a kernel gets to use it."""

import operator
import sys
from textwrap import dedent

import numba
import numpy as np
import pytest
import torch
from numba.extending import register_jitable
from numpy.lib.stride_tricks import as_strided

import smallops
from tests.support import run_python

FAR = 10**11
here = sys.modules[__name__]


@numba.njit
def put(x, at):
    x[at] = 1


@numba.njit("void(float32[::1], int64)", fastmath=True)
def put_typed(x, at):
    x[at] = 1


@register_jitable
def put_flat(x, at):
    x.flat[at] = 1


@numba.njit
def put_after(x, at, steps):
    if steps:
        put_after(x, at, steps - 1)
    else:
        x[at] = 1


@numba.njit(parallel=True)
def total_from(x, at):
    total = 0.0
    for step in numba.prange(2):
        total += x[at + step]
    return total


def by_flat(x, at):
    x.flat[at] = 1


def by_a_constant(x, at):
    if at:
        x.flat[10**11] = 1


def by_indices(x, at):
    x[np.array([at])] = 1


def by_strides(x, at):
    as_strided(x, (2,), (4 * at,))[1] = 1


def in_a_closure(helper):
    return lambda x, at: helper(x, at)


WAYS = {
    "flat": by_flat,
    "flat, with a constant": by_a_constant,
    "reading flat": lambda x, at: x[::2].flat[at],
    "flat, by a function": lambda x, at: operator.getitem(x.flat, at),
    "a parallel helper": lambda x, at: total_from(x, at),
    "indices": by_indices,
    "as_strided": by_strides,
    "take": lambda x, at: np.take(x, at),
    "a helper": lambda x, at: put(x, at),
    "a helper with a signature": lambda x, at: put_typed(x, at),
    "a helper in a module": lambda x, at: here.put(x, at),
    "a helper in a closure": in_a_closure(put),
    "a recursive helper": lambda x, at: put_after(x, at, 2),
    "an overload": lambda x, at: put_flat(x, at),
}


@pytest.fixture(autouse=True, scope="module")
def _compiled_without_checks():
    put(np.zeros(3, np.float32), 0)


@pytest.mark.parametrize("way", WAYS)
def test_an_index_out_of_range(way):
    function, x = smallops.kernel(WAYS[way]), torch.zeros(3)
    function(x, 0)
    for index in (FAR, -FAR, 3):
        with pytest.raises(IndexError):
            function(x, index)


def test_a_helper_that_is_an_argument():
    with pytest.raises(IndexError):
        smallops.kernel(lambda helper, x: helper(x, FAR))(put, torch.zeros(3))


def test_the_programs_own_functions_are_compiled_as_before():
    smallops.kernel(by_flat)(torch.zeros(3), 0)
    assert numba.njit(lambda x: x[:1][1])(np.arange(2)) == 1


def add_in_place(a, b):
    a += b


def add_a_product(a, b):
    a += b * 2


def add_into(a, b):
    np.add(b, b, a)


def add_through_a_helper(a, b):
    add_helper(a, b)


add_helper = numba.njit(add_in_place)


@pytest.mark.parametrize("function", [add_in_place, add_a_product, add_into, add_through_a_helper])
def test_an_operand_must_fit_the_output(function):
    kernel = smallops.kernel(function)
    for shapes in [((6,), (2,)), ((2,), (6,)), ((1,), (0,)), ((1,), (3,)), ((2, 3), (2,))]:
        a, b = map(torch.ones, shapes)
        with pytest.raises(ValueError, match="broadcast"):
            kernel(a, b)
        assert a.eq(1).all()
    for shapes in [((6,), (6,)), ((6,), (1,)), ((0,), (1,)), ((2, 3), (3,))]:
        a, b = map(torch.ones, shapes)
        function(expected := a.numpy().copy(), b.numpy())
        kernel(a, b)
        assert a.tolist() == expected.tolist()


def test_two_outputs_must_have_one_shape():
    kernel = smallops.kernel(lambda x, whole, rest: np.divmod(x, x, whole, rest))
    with pytest.raises(ValueError, match="broadcast"):
        kernel(torch.ones(6), torch.ones(6), torch.ones(1))


def test_deep_recursion_raises_an_error_in_any_thread(tmp_path):
    (tmp_path / "filling.py").write_text(
        dedent("""
        import smallops

        @smallops.kernel
        def fill(cells, at):
            if not 0 <= at < len(cells) or cells[at]:
                return 0
            cells[at] = 1
            return 1 + fill(cells, at + 1) + fill(cells, at - 1)
        """)
    )
    program = """
        import threading, pytest, torch
        from filling import fill
        done = []
        def work(depth):
            for _ in range(2):
                assert fill(torch.zeros(depth), 0) == depth
                pytest.raises(RecursionError, fill, torch.zeros(30_000_000, dtype=torch.uint8), 0)
            done.append(depth)
        work(5000)
        threading.stack_size(1 << 19)
        (thread := threading.Thread(target=work, args=[300])).start()
        thread.join()
        assert done == [5000, 300]
    """
    for _cached in (False, True):
        run_python(program, PYTHONPATH=str(tmp_path))
