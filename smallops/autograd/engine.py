"""One backward pass: whether it can go by plans, and making it so.

Nothing changes until every gradient has been worked out. So whatever goes wrong before that, torch can start afresh.
"""

import _thread
import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from smallops.autograd import cpp, node_classes
from smallops.autograd.cpp import Node
from smallops.autograd.fused_nodes import FusedBackward, register_class
from smallops.autograd.outlines import Outline, Sizes, split_key
from smallops.autograd.segments import Segment
from smallops.autograd.wiring import Gradients, Wiring, call_torchs, is_opaque
from smallops.compiler.structs import keep_forever
from smallops.compiler.target import CompilerUnavailableError
from smallops.dispatch import allowance, checking, modes
from smallops.dispatch.allowance import Work
from smallops.dispatch.decisions import Decision, Reason
from smallops.dispatch.function import UNLIMITED
from smallops.dispatch.values import TENSOR_TYPES, is_plain
from smallops.native import startup
from smallops.native.abi.search import ProbeError
from smallops.native.runtime.autograd import graph_order, survey, walk
from smallops.native.runtime.autograd.walk import WALK
from smallops.ops.functions import FUNCTIONS
from smallops.ops.registry import FLOATS
from smallops.system.interruptions import collector_paused, raise_if_from_a_signal
from smallops.torch_internals import set_grad_enabled

_WARM_UP = 4  # passes before anything is loaded
_MAX_PAUSE, _MISSES_PER_PAUSE = 31, 6  # a walk takes up to a third of a pass, so walk less while it does not pay
_MAX_SEGMENTS = 4096
_MIN_PATIENCE, _MAX_PATIENCE = 12, 200  # a plan costs about as much as a hundred passes save
_SPENT_PER_PATIENCE = 8_000_000  # nanoseconds
_WAIT_FOR_KIN = 200  # if a plan that it can share is on its way
_RESERVE = allowance.START // 3  # for recordings of modules, which replace the nodes that plans would be for
_OPS_PER_NODE = 2
_SAVED_BY_NODE, _SAVED_BY_FUSED, _LOST_BY_NODE, _LOST_BY_STRETCH = 2, 12, 4, 3  # in microseconds
_FORGETTING = 1 / 32
_ELEMENTS_PER_MICROSECOND = 4000  # torch's engine adds gradients in place, where this makes new tensors
_HAS_GRAD_DTYPE = hasattr(Tensor, "grad_dtype")

_add = FUNCTIONS["add_"].__smallops__.quiet

_BY_PLANS = Decision("numba", "it runs by plans")
_PARTLY = Decision("numba", "some of its nodes are torch's")
_NEW = Decision("torch", "its graph has not come often enough yet")
_WATCHED = Decision.refusal(Reason.WATCHED)
_DEBUGGED = Decision("torch", "anomaly mode or a profiler is on")
_REFUSALS = {
    survey.FAILED: Decision("torch", "a node fails, or gives a gradient that is not plain and dense"),
    survey.HOOKED: Decision("torch", "a tensor or a node has a hook, or retains its gradient"),
    survey.UNKNOWN_NODE: Decision("torch", "a node is not torch's own, as that of an `autograd.Function`"),
    survey.UNUSUAL: Decision("torch", "a tensor is not a plain, dense float32 or float64 one on the CPU"),
    survey.TOO_LARGE: Decision("torch", "a tensor or the graph is too large to gain"),
    survey.STALE: Decision("torch", "a saved tensor has hooks, or has been freed or written to"),
    survey.ALIASED: Decision("torch", "it needs a tensor that shares memory with a `.grad` which it adds to"),
}


Leaf = tuple[Tensor, Node, int]  # with its node and its port


class Stretch(NamedTuple):
    """What the walk says of one segment of one graph."""

    key: bytes
    nodes: tuple[Any, ...]
    saved: tuple[Any, ...]
    taken: tuple[int, ...]
    given: tuple[int, ...]


class _Recurrence:
    """What is known of the stretches of one key.

    Attributes:
        replay: Takes a segment's arguments, and returns its gradients, or None if no plan fits.
        reliability: About what share of the latest calls a plan has fitted.
        wait: How many more times torch's nodes are to run before a plan is made, besides the engine's patience.
    """

    __slots__ = (
        *("_is_unbound", "_key", "_outline", "_sizes", "_stakes", "_wiring"),
        *("has_plan", "reliability", "replay", "segment", "wait"),
    )

    def __init__(self, key: bytes, segment: Segment | None, outline: Outline, sizes: Sizes) -> None:
        self._key = key
        self._outline = outline
        self._sizes = sizes
        self._wiring = segment.wiring if segment else None
        self.segment = segment
        self._stakes: tuple[int, int] | None = None  # what a plan saves, and what is lost without one
        self.has_plan = False
        self.reliability = 0.0
        self.replay: Callable[..., Gradients | None] = lambda *_: None
        kin = outline.kin_of(sizes)
        self.wait = UNLIMITED if is_opaque(key) else _WAIT_FOR_KIN if kin and not kin.segment.is_hopeless else 0
        self._is_unbound = True  # whether it has no plan, and may yet get its kin's
        if not is_opaque(key):
            outline.meet(sizes)
        self.look_for_kins_plan()

    def is_due(self, patience: int) -> bool:
        return self.wait + patience <= 0 or (self._outline.is_due(self._sizes) and self.reliability < 1)

    def count(self, times: int) -> None:
        """Note that it has come without a plan."""
        self.wait -= times
        self._outline.wait -= times

    def look_for_kins_plan(self) -> None:
        if self._is_unbound and self._outline.has_plans and (kin := self._outline.kin_of(self._sizes)):
            self._is_unbound = not kin.segment.plans
            if kin.segment.plans:
                self.replay = kin.segment.replay_at(self._sizes[kin.place])
                self.reliability = 1.0

    def gain(self, its_nodes: Sequence[Node]) -> float:
        """Return roughly how many microseconds are saved by not leaving these to torch's engine."""
        if self._stakes is None:
            fused = sum(type(each) is FusedBackward for each in its_nodes)
            forms = (cpp.form_at(edge) for node in its_nodes for edge in cpp.edges_of(node) if edge[0] is not None)
            adding = sum(math.prod(each.shape) for each in forms) // _ELEMENTS_PER_MICROSECOND
            others = len(its_nodes) - fused
            self._stakes = _SAVED_BY_FUSED * fused + _SAVED_BY_NODE * others, _LOST_BY_NODE * others + adding
        saving, loss = self._stakes
        return saving * self.reliability - loss * (1 - self.reliability) - _LOST_BY_STRETCH

    def node_by_node(self, its_nodes: Sequence[Node], args: Sequence[Any]) -> Gradients:
        wiring = self._wiring = self._wiring or Wiring.of_key(self._key, its_nodes)
        results = wiring.pull_back(its_nodes, args, _call)
        if not all(each is None or is_plain(each) for each in results):
            raise _UnusualGradientError
        return results

    def learn(self, its_nodes: Sequence[Node], args: Sequence[Any]) -> bool:
        """Make a plan, or take a step towards its kin's. Return whether that took a recording.

        Call it after `node_by_node`, which has shown that the nodes raise no error.
        """
        assert self._wiring
        if not self._outline.is_due(self._sizes):
            self._make_plan(its_nodes, args)
            return True
        has_recorded = self._outline.learn(self._sizes, self._wiring, its_nodes, args)
        self.look_for_kins_plan()
        return has_recorded

    def _make_plan(self, its_nodes: Sequence[Node], args: Sequence[Any]) -> None:
        assert self._wiring
        self._is_unbound = False
        segment = self.segment = self.segment or Segment(self._wiring)
        self.wait = UNLIMITED
        segment.learn(its_nodes, args)
        self.has_plan = bool(segment.reason)
        self.reliability = float(self.has_plan)
        self.replay = segment.quiet
        self.wait = _MIN_PATIENCE << 2 * len(segment.plans)


class _Recurrences(dict[bytes, _Recurrence]):
    """The more its plans have cost, the more often a segment must come to get one."""

    def __init__(self, dormant: dict[bytes, Segment]) -> None:
        self.patience = _MIN_PATIENCE
        self._spent = 0
        self._dormant = dormant
        self._outlines: dict[bytes, Outline] = {}

    def note_recording(self, price: int) -> None:
        self._spent += price
        self.patience = min(_MIN_PATIENCE + self._spent // _SPENT_PER_PATIENCE, _MAX_PATIENCE)

    def segments(self) -> dict[bytes, Segment]:
        """Return the latest of those that it has had."""
        found = self._dormant | {key: each.segment for key, each in self.items() if each.segment}
        return dict(list(found.items())[-_MAX_SEGMENTS // 2 :])

    def __missing__(self, key: bytes) -> _Recurrence:
        if len(self) >= _MAX_SEGMENTS:  # keep the latest of those that have plans
            kept = [item for item in self.items() if item[1].has_plan][-_MAX_SEGMENTS // 2 :]
            self.clear()
            self.update(kept)
            outlines = [item for item in self._outlines.items() if item[1].has_plans]
            self._outlines = dict(outlines[-_MAX_SEGMENTS // 2 :])
        words, sizes = split_key(key)
        outline = self._outlines.get(words) or self._outlines.setdefault(words, Outline(self.patience))
        return self.setdefault(key, _Recurrence(key, self._dormant.pop(key, None), outline, sizes))


class _UnusualGradientError(Exception):
    """One that is sparse, say. The pass starts again in torch."""


class Engine:
    """Only one thread may use it at a time, and no other pass may be under way."""

    def __init__(self, after: "Engine | None" = None, is_asked: bool = False) -> None:
        """It takes over the segments of one that it comes `after`. Unless it `is_asked` for, it needs the allowance."""
        dormant = after.segments() if after else {}
        for each in dormant.values():
            each.restart()
        self._segments: _Recurrences = _Recurrences(dormant)
        self._is_asked = is_asked
        self._pause = _WARM_UP
        self._misses = 0
        self._latest = _NEW

    def segments(self) -> dict[bytes, Segment]:
        return self._segments.segments()

    def backward(self, root: Tensor, gradient: Tensor, keeps_graph: bool) -> Decision:
        """Make the pass, unless the decision is for torch."""
        if self._pause:
            self._pause -= 1
            return self._latest
        # A walk's many objects all die with the pass, but would count towards a full collection.
        with contextlib.nullcontext() if _thread._count() else collector_paused():
            decision = _why_not(root, gradient) or self._attempt(root, gradient, keeps_graph)
        self._misses = self._misses + 1 if decision.route == "torch" else 0
        self._pause = self._interval - 1
        self._latest = decision
        return decision

    @property
    def _interval(self) -> int:
        return 1 + min(self._misses // _MISSES_PER_PAUSE, _MAX_PAUSE)

    def _attempt(self, root: Tensor, gradient: Tensor, keeps_graph: bool) -> Decision:
        if isinstance(native := _native(), Decision):
            return native
        grad_mode = torch.is_grad_enabled()
        set_grad_enabled(False)
        try:
            try:
                verdict, stretches, leaves = _walk(native, root, gradient)
                if verdict:
                    return _REFUSALS[verdict]
                if _HAS_GRAD_DTYPE and any(leaf.grad_dtype is not leaf.dtype for leaf, _, _ in leaves):
                    return _REFUSALS[survey.UNUSUAL]
                segments = [self._segments[each[0]] for each in stretches]
                if not self._is_worth_running(segments, stretches):
                    return _NEW
                gradients = {root.output_nr: gradient}
                borrowed = self._run(segments, stretches, gradients)
            except Exception as error:
                raise_if_from_a_signal(error)
                return _REFUSALS[survey.FAILED]
            if startup.mode().checks:
                _check(root, gradient, [(leaf, gradients[port]) for leaf, _, port in leaves])
            _accumulate(leaves, gradients, borrowed)
            if not keeps_graph:
                cpp.callable_of(graph_order.release)()
        finally:
            set_grad_enabled(grad_mode)
        return _PARTLY if borrowed else _BY_PLANS

    def _is_worth_running(self, segments: list[_Recurrence], stretches: list[Stretch]) -> bool:
        """Outside torch's engine, a node without a plan takes longer, the more so if its tensors are large."""
        if all(each.reliability == 1 for each in segments):
            return True
        for each in segments:
            each.look_for_kins_plan()
        balance = sum(each.gain(its[1]) for each, its in zip(segments, stretches, strict=True))
        if balance >= 0 or (self._may_plan() and any(each.is_due(self._segments.patience) for each in segments)):
            return True
        for each in segments:
            each.count(self._interval if each.reliability < 1 else 0)
        return False

    def _may_plan(self) -> bool:
        return self._is_asked or allowance.balance() >= _RESERVE

    def _run(self, segments: list[_Recurrence], stretches: list[Stretch], gradients: dict[int, Any]) -> set[int]:
        """Take the gradients to the leaves' ports. Return the ports to which torch's nodes have given any."""
        take = gradients.pop
        borrowed = set[int]()
        for segment, (_, its_nodes, saved, taken, given) in zip(segments, stretches, strict=True):
            args = (*map(take, taken), *saved)
            if (results := segment.replay(*args)) is None:
                results = segment.node_by_node(its_nodes, args)
                borrowed.update(given)
                segment.reliability *= 1 - _FORGETTING
                if not (segment.is_due(self._segments.patience) and self._may_plan()):
                    segment.count(1)
                elif segment.learn(its_nodes, args):
                    self._segments.note_recording(price := _price_of(its_nodes))
                    allowance.spend(0 if self._is_asked else price)
            elif segment.reliability < 1:
                segment.reliability = min(segment.reliability * (1 - _FORGETTING) + 1.01 * _FORGETTING, 1)
            gradients.update(zip(given, results, strict=True))
        return borrowed


def _walk(native: Callable[..., int], root: Tensor, gradient: Tensor) -> tuple[int, list[Stretch], list[Leaf]]:
    """Return zero or one of `_REFUSALS`, and what the pass is made of."""
    strangers: list[Node] = []
    verdict = native(root, (gradient,), [], strangers, stretches := [], leaves := [], [], [])  # type: ignore[var-annotated]
    if strangers:
        node_classes.classify(strangers)
        verdict = native(root, (gradient,), [], [], stretches, leaves, [], [])
    return verdict, stretches, leaves


def _price_of(its_nodes: Sequence[Node]) -> int:
    count = sum(len(each.region.outline.nodes) if type(each) is FusedBackward else 1 for each in its_nodes)
    work = Work(_OPS_PER_NODE * count)
    return work.price_of_capture + work.price_of_lowering


def _call(node: Node, gradients: Gradients, saved: list[Any]) -> Gradients:
    return node.pull_back(gradients, saved) if type(node) is FusedBackward else call_torchs(node, gradients)


def _why_not(root: Tensor, gradient: Tensor) -> Decision | None:
    if modes.is_watched() or torch.is_inference_mode_enabled():
        return _WATCHED
    if modes.is_autograd_inspected():
        return _DEBUGGED
    is_usual = type(root) is Tensor and type(gradient) in TENSOR_TYPES and is_plain(root) and is_plain(gradient)
    if not (is_usual and root.grad_fn and root.dtype is gradient.dtype in FLOATS and root.shape == gradient.shape):
        return _REFUSALS[survey.UNUSUAL]
    return None


def _accumulate(leaves: list[Leaf], gradients: dict[int, Any], borrowed: set[int]) -> None:
    """A plan's result is a dense tensor that nothing else has. torch's own node deals with any other."""
    for leaf, node, port in leaves:
        if (gradient := gradients[port]) is None:
            continue
        if (earlier := leaf.grad) is None and port not in borrowed and leaf.is_contiguous():
            leaf.grad = gradient
        elif type(earlier) is Tensor and not earlier.is_sparse:
            _add(earlier, gradient)
        else:
            node(gradient)


def _check(root: Tensor, gradient: Tensor, found: list[tuple[Tensor, Tensor | None]]) -> None:
    def in_torch() -> Gradients:
        leaves = [leaf for leaf, _ in found]
        return list(torch.autograd.grad(root, leaves, gradient, retain_graph=True, allow_unused=True))

    checking.compare_gradients("backward", [each for _, each in found], in_torch)


@functools.cache
def _native() -> Callable[..., int] | Decision:
    try:
        cpp.load()
        register_class()
        WALK.variable = keep_forever("variable")
        cpp.callable_of(graph_order.release)
        return startup.builtin(walk.walk, None)
    except (ProbeError, CompilerUnavailableError) as error:  # torch's engine still works
        return Decision("torch", str(error))
