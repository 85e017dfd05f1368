"""How tests compare smallops with torch."""

import contextlib
import os
import platform
import subprocess
import sys
import textwrap
import warnings

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import smallops
from smallops.dispatch.op import OPS, Accuracy

# From what was asked for, not from what started: a silent fallback must fail the tests.
MODE = os.environ.get("SMALLOPS_MODE", "native")
NATIVE = MODE == "native"
FAST = "numba" if NATIVE else "torch"
# Older releases take exponentials and masks from MKL, and only x86 has the approximations behind long normals.
NATIVE_DRAWS = torch.__version__ >= "2.10" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
NATIVE_NORMALS = NATIVE_DRAWS and sys.platform == "linux"  # another C library rounds otherwise

# The sets of routes that the calls of a program may take.
UNSEEN = [set()]  # none reaches smallops
MIXED = [{"numba", "torch"}]
EITHER = [{"numba"}, {"torch"}, *MIXED]  # but some call reaches smallops


@contextlib.contextmanager
def routed(route):
    """Assert that smallops is called in the block, and that every call takes the route, where the mode has it."""
    with smallops.profile() as profile:
        yield
    assert profile.routes
    for name, taken, _ in profile.calls:
        has_routes = NATIVE or (MODE == "portable" and name in OPS and OPS[name].portable)
        assert taken == (route if has_routes else "torch"), f"\n{profile}"


def duplicate(value):
    """Return a copy of a tensor with the same layout and autograd state, in memory of its own."""
    if isinstance(value, torch.Generator):
        return torch.Generator().set_state(value.get_state())
    if not isinstance(value, torch.Tensor):
        return value
    with torch.inference_mode(value.is_inference()), torch.no_grad():
        copy = torch.empty(0, dtype=value.dtype)
        copy.set_(value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride())
        if isinstance(value, torch.nn.Parameter):
            return torch.nn.Parameter(copy, value.requires_grad)
        return copy.requires_grad_(value.requires_grad)


class Observation:
    """A call on copies of the arguments, and all that it did."""

    def __init__(self, function, args, kwargs, context=None):
        args, kwargs = tree_map(duplicate, (args, kwargs))
        self.tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        before = [_version(tensor) for tensor in self.tensors]
        self.result = self.error = None
        self.has_out = "out" in kwargs
        torch.default_generator.manual_seed(0)
        with warnings.catch_warnings(), context or contextlib.nullcontext():
            warnings.simplefilter("ignore", UserWarning)
            try:
                self.result = function(*args, **kwargs)
            except Exception as error:
                self.error = error
        self.random_state = torch.get_rng_state()
        self.gradients = _gradients(self.result, self.tensors)
        self.bumps = [_version(tensor) - version for tensor, version in zip(self.tensors, before, strict=True)]

    def assert_same(self, expected, tolerance):
        """Without a tolerance, values are not compared."""
        assert type(self.error) is type(expected.error), self.error or expected.error
        assert self.bumps == expected.bumps
        assert type(self.result) is type(expected.result)
        for ours, theirs in zip(tree_leaves(self.result), tree_leaves(expected.result), strict=True):
            assert self.form(ours) == expected.form(theirs)
            if tolerance and isinstance(theirs, torch.Tensor | np.ndarray | int | float):
                assert_values(ours, theirs, **tolerance)
        if tolerance and not (expected.error and self.has_out):  # an `out=` that torch has resized holds anything
            for ours, theirs in zip(self.tensors, expected.tensors, strict=True):
                assert_values(_memory(ours), _memory(theirs), **tolerance)
        for ours, theirs in zip(self.gradients, expected.gradients, strict=True):
            assert type(ours) is type(theirs)
            if tolerance and isinstance(theirs, torch.Tensor):
                assert_values(ours, theirs, **tolerance)
        assert self.random_state.equal(expected.random_state)

    def form(self, result):
        """Return everything about a result but its values."""
        if not isinstance(result, torch.Tensor):
            return type(result)
        storage = result.untyped_storage()
        return {
            "type": type(result),
            "layout": (result.dtype, result.shape, result.stride(), result.storage_offset(), result.device),
            "autograd": (result.requires_grad, type(result.grad_fn).__name__, result.is_inference(), _version(result)),
            "is argument": [result is tensor for tensor in self.tensors],
            "aliases": [storage._cdata == tensor.untyped_storage()._cdata for tensor in self.tensors],
            "resizable": storage.resizable(),
        }


def _gradients(result, tensors):
    """Return the arguments' `.grad`, and then the gradients of a weighted sum of the results, or else its error."""
    outputs = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.requires_grad]
    inputs = [each for each in tensors if each.requires_grad and each.is_leaf]
    found = [each.grad for each in inputs]
    if not (outputs and inputs):
        return found
    weights = [torch.linspace(0.5, 1, each.numel()).view(each.shape).to(each.dtype) for each in outputs]
    try:
        return [*found, *torch.autograd.grad(outputs, inputs, weights, retain_graph=True, allow_unused=True)]
    except RuntimeError as error:
        return [*found, error]


def _version(tensor):
    return 0 if tensor.is_inference() else tensor._version


def _memory(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())


def assert_values(actual, expected, accuracy=Accuracy.EXACT, scale=0.0, single=False):
    """Compare by accuracy class. `scale` is the size of the terms that rounding errors arise from."""
    actual, expected = (torch.as_tensor(value).detach() for value in (actual, expected))
    if accuracy is Accuracy.EXACT or not expected.dtype.is_floating_point:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        return
    # 4 ulp are promised, and torch's own error comes on top.
    info = torch.finfo(torch.float32 if single else expected.dtype)
    slack = info.tiny + (8 * info.eps * scale if accuracy is Accuracy.ROUNDING else 0)
    torch.testing.assert_close(actual, expected, rtol=8 * info.eps, atol=slack, equal_nan=True)


def check(function, *args, route="numba", accuracy=None, **kwargs):
    """Assert that a call does just what torch's does, by the given route, and return its result.

    It is made three times, so that a cached plan runs and a result is reused. If torch raises an
    error, so must smallops, and that is returned. With `route=None`, any route will do.
    """
    op = function.__smallops__.op
    is_rough = op.name.startswith("erf") and platform.machine() in ("aarch64", "arm64")  # torch's own, near zero
    accuracy = accuracy or (Accuracy.ROUNDING if "alpha" in kwargs or is_rough else op.accuracy)
    tolerance = {"accuracy": accuracy, "scale": _scale(args, kwargs), "single": _rounds_to_float32(op, args, kwargs)}
    expected = Observation(op.reference, args, kwargs)
    for _ in range(3):
        actual = None  # drop the last result
        with routed("torch" if expected.error else route) if route else contextlib.nullcontext():
            actual = Observation(function, args, kwargs)
        actual.assert_same(expected, None if op.uninitialised else tolerance)
    return actual.error or actual.result


def check_accelerated(program, *args, route, **kwargs):
    """Like `check`, for torch code with and without `accelerate`.

    `route` is that of every call. Or else it is `UNSEEN`, `MIXED` or `EITHER`.
    """
    expected = Observation(program, args, kwargs)
    route = EITHER + UNSEEN if route is EITHER and expected.error else route  # it may not get that far
    with smallops.accelerate():
        runs = [Observation(program, args, kwargs, _accelerated(route)) for _ in range(2)]
    for actual in runs:
        actual.assert_same(expected, {"accuracy": Accuracy.ROUNDING, "scale": _scale(args, kwargs)})
    return actual.error or actual.result


@contextlib.contextmanager
def _accelerated(route):
    with smallops.profile() as profile:
        yield
    allowed = route if isinstance(route, list) else [{route}]
    assert set(profile.routes) in (allowed if NATIVE else UNSEEN), f"\n{profile}"


# The only reasons for which a small call that torch accepts may miss the fast path.
EXCUSES = ("outside the range", "no elements", "fit in 64 bits", "result's shape", "threshold of", "torch must handle")
EXCUSES += ("the condition is not of bools",)  # which older releases of torch accept


def check_any_route(function, *args, excuses=(), **kwargs):
    """Like `check`, for a call that may have a good reason to go to torch."""
    decision = smallops.explain(function, *args, **kwargs)
    outcome = check(function, *args, **kwargs, route=decision.route)
    if NATIVE and decision.route == "torch" and not isinstance(outcome, Exception):
        assert any(excuse in decision.reason for excuse in (*EXCUSES, *excuses)), decision.reason


def _rounds_to_float32(op, args, kwargs):
    """A float64 `out=` may be given a float32 result."""
    if not isinstance(kwargs.get("out"), torch.Tensor):
        return False
    result = Observation(op.reference, args, {**kwargs, "out": None}).result
    return getattr(result, "dtype", None) == torch.float32


def _scale(args, kwargs):
    sizes = [1.0]
    for leaf in tree_leaves((args, kwargs)):
        if isinstance(leaf, torch.Tensor) and leaf.numel() and leaf.dtype.is_floating_point:
            sizes.append(leaf.detach().double().nan_to_num(0, 0, 0).abs().max().item())
    return min(max(sizes), 10.0) ** 2


def jit():
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript on this Python")
    return torch.jit


def run_python(program, timeout=300, **environment):
    """Run a program in a new process, which must succeed. Return what it printed."""
    command = [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(program)]
    done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stderr
    return done


def is_taken_as_dense(name, tensor):
    """torch never calls some of its kernels with other layouts, and they would give garbage."""
    return "flash" in name or ("layer_norm_backward" in name and tensor.shape[-1:] == (1,))
