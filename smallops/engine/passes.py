"""One backward pass: whether it can go by plans, and making it so.

Nothing changes until every gradient has been worked out. So whatever goes wrong before that, torch can start afresh.
"""

import ctypes
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from smallops.dispatch import checking, modes, recording
from smallops.dispatch.decisions import Decision, Reason
from smallops.dispatch.function import unsampled
from smallops.dispatch.values import TENSOR_TYPES, is_plain
from smallops.engine import nodes
from smallops.engine.segments import Segment, Segments
from smallops.native import startup
from smallops.native.abi import autograd
from smallops.native.abi.search import ProbeError
from smallops.native.compiler import code_cache
from smallops.native.compiler.primitives import External
from smallops.native.compiler.structs import keep_forever
from smallops.native.compiler.target import CompilerUnavailableError
from smallops.native.interruptions import raise_if_from_a_signal
from smallops.native.runtime import graph_order, walk
from smallops.native.runtime.walk import WALK
from smallops.ops.registry import FLOATS

_WARM_UP = 4  # passes before anything is loaded
_MAX_PAUSE, _MISSES_PER_PAUSE = 15, 64  # a walk takes a few hundredths of a step, so stop walking when it never pays
_HAS_GRAD_DTYPE = hasattr(Tensor, "grad_dtype")

_BY_PLANS, _PARTLY = Decision("numba", "it runs by plans"), Decision("numba", "some of its nodes are torch's")
_NEW = Decision("torch", "its graph has not come often enough yet")
_WATCHED = Decision.refusal(Reason.WATCHED)
_DEBUGGED = Decision("torch", "anomaly mode or a profiler is on")
_REFUSALS = {
    graph_order.FAILED: Decision("torch", "a node fails, or gives a gradient that is not plain and dense"),
    graph_order.HOOKED: Decision("torch", "a tensor or a node has a hook, or retains its gradient"),
    graph_order.UNKNOWN_NODE: Decision("torch", "a node is not torch's own, as that of an `autograd.Function`"),
    graph_order.UNUSUAL: Decision("torch", "a tensor is not a plain, dense float32 or float64 one on the CPU"),
    graph_order.TOO_LARGE: Decision("torch", "a tensor or the graph is too large to gain"),
    graph_order.STALE: Decision("torch", "a saved tensor has hooks, or has been freed or written to"),
}


class Stretch(NamedTuple):
    """What the walk says of one segment of one graph."""

    key: bytes
    nodes: tuple[Any, ...]
    saved: tuple[Any, ...]
    taken: tuple[int, ...]
    given: tuple[int, ...]


class Engine:
    """Only one thread may use it at a time, and no other pass may be under way."""

    def __init__(self) -> None:
        self._segments = Segments()
        self._pause, self._misses, self._latest = _WARM_UP, 0, _NEW

    def backward(self, root: Tensor, gradient: Tensor, keeps_graph: bool) -> Decision:
        """Make the pass, unless the decision is for torch."""
        if self._pause:
            self._pause -= 1
            return self._latest
        decision = _why_not(root, gradient) or self._attempt(root, gradient, keeps_graph)
        self._misses = self._misses + 1 if decision.route == "torch" else 0
        self._pause, self._latest = self._interval - 1, decision
        return decision

    @property
    def _interval(self) -> int:
        return 1 + min(self._misses // _MISSES_PER_PAUSE, _MAX_PAUSE)

    def _attempt(self, root: Tensor, gradient: Tensor, keeps_graph: bool) -> Decision:
        if isinstance(native := _native(), Decision):
            return native
        stretches: list[Stretch] = []
        leaves: list[tuple[Tensor, Any, int]] = []
        fused, grad_mode = _FusedNodes(), torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            try:
                if verdict := native.walk(root, root.output_nr, stretches, leaves, fused.describe, [], []):
                    return _REFUSALS[verdict]
                if _HAS_GRAD_DTYPE and any(leaf.grad_dtype is not leaf.dtype for leaf, _, _ in leaves):
                    return _REFUSALS[graph_order.UNUSUAL]
                segments = [self._segments[each[0]] for each in stretches]
                if not self._is_worth_running(segments, stretches):
                    return _NEW
                gradients = {root.output_nr: gradient}
                borrowed = self._run(segments, stretches, gradients)
            except Exception as error:
                raise_if_from_a_signal(error)
                return _REFUSALS[graph_order.FAILED]
            if startup.mode().checks:
                _check(root, gradient, [(leaf, gradients[port]) for leaf, _, port in leaves])
            _accumulate(leaves, gradients, borrowed)
            if not keeps_graph:
                native.release()
                fused.release()
        finally:
            torch._C._set_grad_enabled(grad_mode)
        return _PARTLY if borrowed else _BY_PLANS

    def _is_worth_running(self, segments: list[Segment], stretches: list[Stretch]) -> bool:
        """Outside torch's engine, a node without a plan takes a little longer."""
        if all(each.has_plan for each in segments):
            return True
        balance = sum(len(its[1]) * (2 if each.has_plan else -1) for each, its in zip(segments, stretches, strict=True))
        if balance >= 0 or any(each.wait <= 0 for each in segments):
            return True
        for each in segments:
            each.wait -= self._interval
        return False

    def _run(self, segments: list[Segment], stretches: list[Stretch], gradients: dict[int, Any]) -> set[int]:
        """Take the gradients to the leaves' ports. Return the ports to which torch's nodes have given any."""
        take, borrowed = gradients.pop, set[int]()
        for segment, (_, its_nodes, saved, taken, given) in zip(segments, stretches, strict=True):
            args = (*map(take, taken), *saved)
            if (results := segment.replay(*args)) is None:
                results = segment.in_torch(its_nodes, args)
                borrowed.update(given)
                segment.wait -= 1
                if segment.wait < 0:
                    self._segments.plans_made += 1
                    segment.make_plan(its_nodes, args)
            gradients.update(zip(given, results, strict=True))
        return borrowed


class _FusedNodes(list[Any]):
    """Those that one walk has met."""

    def describe(self, context: Any) -> tuple[object, ...]:
        self.append(context)
        return context.node.described(context)

    def release(self) -> None:
        for context in self:
            context.node.release(context)


def _why_not(root: Tensor, gradient: Tensor) -> Decision | None:
    if modes.is_watched() or torch.is_inference_mode_enabled():
        return _WATCHED
    if torch.is_anomaly_enabled() or torch._C._autograd._profiler_enabled():
        return _DEBUGGED
    is_usual = type(root) is Tensor and type(gradient) in TENSOR_TYPES and is_plain(root) and is_plain(gradient)
    if not (is_usual and root.grad_fn and root.dtype is gradient.dtype in FLOATS and root.shape == gradient.shape):
        return _REFUSALS[graph_order.UNUSUAL]
    return None


def _accumulate(leaves: list[tuple[Tensor, Any, int]], gradients: dict[int, Any], borrowed: set[int]) -> None:
    """A plan's result is a dense tensor that nothing else has. torch's own node deals with any other."""
    for leaf, node, port in leaves:
        if (gradient := gradients[port]) is None:
            continue
        if (earlier := leaf.grad) is None and port not in borrowed and leaf.is_contiguous():
            leaf.grad = gradient
        elif type(earlier) is Tensor and not earlier.is_sparse:
            earlier.add_(gradient)
        else:
            node(gradient)


def _check(root: Tensor, gradient: Tensor, found: list[tuple[Tensor, Tensor | None]]) -> None:
    def in_torch() -> object:
        leaves = [leaf for leaf, _ in found]
        return list(torch.autograd.grad(root, leaves, gradient, retain_graph=True, allow_unused=True))

    with checking.in_progress():
        checking.beside_torch("backward", lambda: [each for _, each in found], in_torch, checking.Snapshot(), False)


def _probe() -> dict[External, int]:
    recording.THREAD.is_counted = False
    return autograd.probe()


class _Native:
    def __init__(self) -> None:
        for function, address in unsampled(startup.in_new_thread, _probe).items():
            code_cache.provide(function.name, address)
        WALK.kinds, WALK.classify, WALK.variable = map(keep_forever, (nodes.KINDS, nodes.classify, "variable"))
        word, item = ctypes.c_int64, ctypes.py_object
        self.walk = ctypes.PYFUNCTYPE(word, item, word, *[item] * 5)(startup.load(walk.walk))
        self.release = ctypes.PYFUNCTYPE(word)(startup.load(graph_order.release))


@functools.cache
def _native() -> _Native | Decision:
    try:
        return _Native()
    except (ProbeError, CompilerUnavailableError, AttributeError, RuntimeError) as error:  # torch's engine still works
        return Decision("torch", f"smallops cannot read this torch's graphs: {error}")
