"""How the tests compare a fused function with the same function as written."""

import contextlib
import copy
import re
import warnings

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

import smallops
from smallops.fusion import lifecycle
from smallops.graph import passes
from tests.support import NATIVE, duplicate

CLOSE = {"rtol": 2e-5, "atol": 2e-5, "equal_nan": True}


def observe(function, args, kwargs, seed):
    args, kwargs = tree_map(duplicate, (args, kwargs))
    torch.manual_seed(seed)
    result = function(*args, **kwargs)
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    return result, tensors, torch.get_rng_state()


def placement(tensor):
    """Return where a tensor lies in its storage, and the same of its base."""
    base = None if tensor._base is None else (tensor._base.shape, placement(tensor._base))
    is_a_loss = not tensor.dim() and base is None  # torch leaves `mse_loss` in a storage with room for every term
    size = 0 if is_a_loss else tensor.untyped_storage().nbytes()
    return (tensor.storage_offset(), size, base) if tensor.numel() else None


def form(result, tensors):
    leaves, structure = tree_flatten(result)
    found = [each for each in leaves if isinstance(each, torch.Tensor)]
    memory = [each.untyped_storage()._cdata for each in (*found, *tensors)]
    layouts = [
        (each.shape, [stride for size, stride in zip(each.shape, each.stride(), strict=True) if size > 1])
        for each in found
    ]
    return {
        "structure": (structure, list(map(type, leaves))),
        "layouts": layouts,
        "placements": list(map(placement, found)),
        "autograd": [(each.requires_grad, each.is_inference()) for each in found],
        "aliases": [memory.index(each) for each in memory],
        "is argument": [[each is tensor for tensor in tensors] for each in found],
        "versions": [each.is_inference() or each._version for each in tensors],
    }


def values(result):
    return [each for each in tree_leaves(result) if not isinstance(each, str)]


def check(function, *args, in_torch=(), **kwargs):
    """Assert that fusing changes nothing, that it settles, and that only the ops `in_torch` are torch's, if given."""
    fused, seen = smallops.fuse(function, strict=True), []
    for seed in (1, 0, 0, 0, 1):  # the first may fill a cache, and the next two are recorded
        expected = observe(function, args, kwargs, seed)
        with replayed() if len(seen) > 2 else contextlib.nullcontext():
            actual = observe(fused, args, kwargs, seed)
        assert_close(values(actual), values(expected), **CLOSE)
        assert form(*actual[:2]) == form(*expected[:2])
        seen.append(actual)
    assert_close([values(seen[0]), values(seen[1])], [values(seen[4]), values(seen[3])], rtol=0, atol=0, equal_nan=True)
    if NATIVE and in_torch is not None:
        steps = smallops.explain(fused, *args, **kwargs).steps
        assert {step.op for step in steps if step.route == "torch"} == set(in_torch), steps
    return fused


def agree(make, calls, replays=2, strict=True):
    """Assert that a run of calls goes alike with and without `fuse`, and that the last few are replays.

    `make` gives a function, or one together with another that tells what it has changed. `calls` gives the arguments.
    """

    def history(fuses):
        torch.manual_seed(0), np.random.seed(0)
        function, state = made if type(made := make()) is tuple else (made, tuple)
        function, seen = smallops.fuse(function, strict=strict) if fuses else function, []
        arguments = list(calls())
        for place, args in enumerate(arguments):
            with replayed() if fuses and place >= len(arguments) - replays else contextlib.nullcontext():
                result = function(*args)
            seen.append(tree_map(_frozen, (result, args, state(), torch.get_rng_state())))
        return function, *tree_flatten(seen)

    (fused, actual, structure), (_, expected, expected_structure) = history(True), history(False)
    assert (structure, list(map(type, actual))) == (expected_structure, list(map(type, expected)))
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(ours, torch.Tensor | np.ndarray | float | np.floating):
            assert_close(ours, theirs, **CLOSE)
        else:
            assert ours == theirs
    return fused


def _frozen(value):
    if isinstance(value, torch.Tensor):
        return value.detach().clone(), value.requires_grad
    return value.copy() if isinstance(value, np.ndarray) else value


def randoms(*shapes, count=6):
    """Return `calls` for `agree`."""
    return lambda: [[torch.randn(shape) for shape in shapes] for _ in range(count)]


def settle(fused, *args):
    """Make the two calls after which a function is replayed, and return the second's result."""
    fused(*args)
    return fused(*args)


def recorded(function, *args):
    """Return a function fused, having called it until it was replayed: four times."""
    fused = smallops.fuse(function)
    for _ in range(3):
        fused(*args)
    with replayed():
        fused(*args)
    return fused


def captured(function, *args, earlier=None):
    """Return a function's graph before any pass, changing nothing. After `earlier` arguments, numbers are symbols."""
    fused = smallops.fuse(function)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "PASSES", ())
        for each in (earlier, args) if earlier else [args]:
            decision = smallops.explain(fused, *each)
    assert decision.route == "numba", decision
    return decision.plan.recording.graph


@contextlib.contextmanager
def recordings():
    """Give a list that gains an item for each call in the block that is recorded."""
    made, original = [], lifecycle.capture
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lifecycle, "capture", lambda *args, **kwargs: made.append(1) or original(*args, **kwargs))
        yield made


@contextlib.contextmanager
def replayed():
    """Assert that each call in the block is a replay."""
    with smallops.profile() as profile, recordings() as made:
        yield
    assert not made
    routes = {route for name, route, _ in profile.calls if name.startswith("fuse")}
    assert routes == {"numba" if NATIVE else "torch"}, f"\n{profile}"


def first_code(message):
    return re.search(r"line \d+\) \[([a-z-]+)\]", str(message))[1]


@contextlib.contextmanager
def warns_once(code, words=""):
    """Assert that a fused function says why it runs as written: by a code, and in some words."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
    caught[:] = [each for each in caught if "smallops" in str(each.message)]
    assert len(caught) == NATIVE, [str(each.message) for each in caught]
    for each in caught:
        assert (first_code(each.message), words in str(each.message)) == (code, True), str(each.message)


def assert_refused(code, words, program):
    fused = smallops.fuse(program)
    with warns_once(code, words):
        for _ in range(4):
            fused()


def pair(value):
    return value, copy.deepcopy(value)


def assert_follows(read, change):
    """Assert that a fused function notices a change to what it reads."""
    x = torch.ones(1)
    fused = smallops.fuse(lambda x: x * read(), strict=True)
    before = settle(fused, x)
    with replayed():
        fused(x)
    change()
    assert before != fused(x) == read()
