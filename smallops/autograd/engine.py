"""The engine, which makes a backward pass by plans in place of torch's.

Nothing changes until every gradient has been worked out. So whatever goes wrong before that, torch can start afresh.
"""

import _thread
import functools
import gc
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from smallops.autograd import aliasing, cpp, node_classes
from smallops.autograd.cpp import Node
from smallops.autograd.fused_nodes import register_class
from smallops.autograd.planning import Planner, SegmentState, Walked
from smallops.autograd.wiring import Gradients
from smallops.compiler.target import CompilerUnavailableError
from smallops.dispatch import checking, modes
from smallops.dispatch.decisions import Decision, Reason
from smallops.dispatch.freezing import is_frozen
from smallops.dispatch.values import TENSOR_TYPES, is_plain
from smallops.native import startup
from smallops.native.abi.search import ProbeError
from smallops.native.runtime.autograd import graph_order, survey, walk
from smallops.ops.functions import FUNCTIONS
from smallops.ops.registry import FLOATS
from smallops.system.interruptions import raise_if_from_a_signal
from smallops.torch_internals import enforces_grad_layout, sequence_number_of, set_grad_enabled

_WARM_UP = 4  # passes before anything is loaded
_MISSES_PER_PAUSE = 6  # a walk takes up to a third of a pass, so skip one more pass after this many that did not pay
_MAX_PAUSE = 31
_MIN_PATIENCE, _MAX_PATIENCE = 12, 200  # see `Planner`; a plan costs about as much as a hundred passes save
_HAS_GRAD_DTYPE = hasattr(Tensor, "grad_dtype")

_add = FUNCTIONS["add_"].__smallops__.quiet

_BY_PLANS = Decision("numba", "it runs by plans")
_PARTLY = Decision("numba", "some of its nodes are torch's")
_NEW = Decision("torch", "its graph has not come often enough yet")
_WATCHED = Decision.refusal(Reason.WATCHED)
_NOT_LEAVES = Decision("torch", "its `inputs` are not all leaves that get a gradient")
_DEBUGGED = Decision("torch", "anomaly mode or a profiler is on")
_ANY_LAYOUT = Decision("torch", "`enforce_grad_layout_policy` is off")
_AS_WRITTEN = Decision("torch", "it has a `Function`, and a debugger is on or recording is off")
_SHARED = Decision("torch", "a `.grad` may share memory with another tensor")
_REFUSALS = {
    survey.FAILED: Decision("torch", "a node fails, or gives a gradient that is not plain and dense"),
    survey.HOOKED: Decision("torch", "a tensor or a node has a hook, or retains its gradient"),
    survey.UNKNOWN_NODE: Decision(
        "torch", "a node is from an extension, has expanded, or is a `Function` that wrote to a view"
    ),
    survey.UNUSUAL: Decision("torch", "a tensor is not a plain, dense float32 or float64 one on the CPU"),
    survey.TOO_LARGE: Decision("torch", "a tensor or the graph is too large to gain"),
    survey.STALE: Decision("torch", "a saved tensor has hooks, or has been freed or written to"),
    survey.PARTIAL: Decision("torch", "it needs only a part of a fused node"),
    survey.ALIASED: Decision("torch", "it needs a tensor that shares memory with a `.grad` which it adds to"),
}

Leaf = tuple[Tensor, Node, int]  # a leaf, its node and its port


class Request(NamedTuple):
    """A backward pass from one tensor.

    Attributes:
        inputs: The tensors whose gradients are wanted, or none for all leaves.
        returned: A list that gets the gradients of the inputs, or None if they are to be added to `.grad`.
        allows_unused: Whether an input may go without a gradient.
    """

    output: Tensor
    gradient: Tensor
    keeps_graph: bool
    inputs: tuple[Any, ...]
    returned: list[Tensor | None] | None
    allows_unused: bool


class Engine:
    """Makes backward passes by plans. Only one thread may use it at a time, and no other pass may be under way."""

    def __init__(
        self, after: "Engine | None" = None, is_asked: bool = False, observes: Callable[[], bool] = lambda: True
    ) -> None:
        """It takes over the plans of the engine `after`, dormant. Unless it `is_asked` for, it spends the allowance.

        `observes` says whether a plan may stand for the Python of a `Function`.
        """
        self._observes: Callable[[], bool] = after._observes if after else observes  # noqa: SLF001 - of this class
        dormant = after.planner.segments() if after else {}
        self.planner: Planner = Planner(dormant, is_asked, _MIN_PATIENCE, _MAX_PATIENCE)
        self._pause = _WARM_UP  # how many more passes go to torch without a walk
        self._interval = 1  # how many passes the next walk stands for
        self._misses = 0  # how many walks in a row have ended in torch
        self._latest = _NEW
        self._kept: tuple[object, Decision] = None, _NEW  # the latest pass that kept its graph, and how it went

    def backward(self, request: Request) -> Decision:
        """Make a pass, or return a decision whose route is `torch` and leave the graph as it is."""
        if is_frozen() and not self.planner:  # its native code may have yet to be loaded
            return Decision.refusal(Reason.FROZEN)
        if not request.keeps_graph or _why_not(request):
            return self._new_pass(request)
        # A pass that is repeated must give the same bits, as `gradcheck` demands. So it takes the same route.
        identity = sequence_number_of(request.output.grad_fn), request.gradient.stride(), *map(id, request.inputs)
        if identity != self._kept[0]:
            self._kept = identity, self._new_pass(request)
        elif self._kept[1].route != "torch":
            return self._attempt(request, is_repeated=True)
        else:
            self._interval += 1
        return self._kept[1]

    def _new_pass(self, request: Request) -> Decision:
        if self._pause:
            self._pause -= 1
            return self._latest
        decision = _why_not(request) or self._attempt(request)
        self._misses = self._misses + 1 if decision.route == "torch" else 0
        self._pause = min(self._misses // _MISSES_PER_PAUSE, _MAX_PAUSE)
        self._interval = self._pause + 1
        self._latest = decision
        return decision

    def _attempt(self, request: Request, is_repeated: bool = False) -> Decision:
        output, gradient, keeps_graph, inputs, returned, allows_unused = request
        if isinstance(native := _native(), Decision):
            return native
        grad_mode = torch.is_grad_enabled()
        states: list[SegmentState] = []
        # A walk's many objects all die with the pass, but would count towards a full collection.
        pauses_collector = gc.isenabled() and not _thread._count()  # another thread could tell
        try:  # not a `with`, in whose Python Ctrl-C could strike
            set_grad_enabled(False)
            if pauses_collector:
                gc.disable()
            try:
                status, segments, leaves = _walk(native, request)
                if status and not (status == survey.PARTIAL and keeps_graph):
                    return _REFUSALS[status]
                if _HAS_GRAD_DTYPE and any(leaf.grad_dtype is not leaf.dtype for leaf, _, _ in leaves):
                    return _REFUSALS[survey.UNUSUAL]
                states = [self.planner[each[0]] for each in segments]
                if (modes.is_debugged() or not self._observes()) and any(each.calls_python for each in states):
                    return _AS_WRITTEN
                if not (is_repeated or self.planner.is_worth_running(states, segments, self._interval)):
                    return _obstacle_among(states) or _NEW
                if returned is None and _would_share(output, states, segments, leaves):
                    return _SHARED
                gradients = {output.output_nr: gradient}
                spent = self.planner.spent
                from_torch = self._run(states, segments, gradients, may_plan=not is_repeated)
                if keeps_graph and from_torch and self.planner.spent > spent:  # a repeat would use the new plan
                    return _NEW
                if from_torch and returned is None and _would_share(output, states, segments, leaves):
                    return _SHARED  # torch's nodes have just shown that
            except Exception as error:
                raise_if_from_a_signal(error)
                return _obstacle_among(states) or _REFUSALS[survey.FAILED]
            if startup.mode().checks:
                _check(output, gradient, [(leaf, gradients[port]) for leaf, _, port in leaves])
            if returned is None:
                calls = [*_accumulations(leaves, gradients, from_torch), (segments.clear,)]
            else:
                found = {id(leaf): gradients[port] for leaf, _, port in leaves if gradients[port] is not None}
                if not (allows_unused or found.keys() >= set(map(id, inputs))):
                    return _NOT_LEAVES
                calls = [(returned.extend, map(found.get, map(id, inputs))), (segments.clear,)]
            calls += [(gc.enable,)] * pauses_collector  # before any of the program's finalizers runs
            calls += [(cpp.callable_of(graph_order.release),)] * (not keeps_graph)
            list(itertools.starmap(operator.call, calls))  # without a line of Python, so Ctrl-C waits as in torch
        finally:
            try:
                set_grad_enabled(grad_mode)
            finally:
                if pauses_collector:
                    gc.enable()
        return _PARTLY if from_torch else _BY_PLANS

    def _run(
        self, states: list[SegmentState], segments: list[Walked], gradients: dict[int, Any], may_plan: bool
    ) -> set[int]:
        """Take the gradients to the leaves' ports. Return the ports to which torch's nodes have given any."""
        take = gradients.pop
        from_torch = set[int]()
        for state, (_, nodes, saved, taken, given) in zip(states, segments, strict=True):
            args = (*map(take, taken), *saved)
            if (results := state.replay(*args)) is None:
                results = self.planner.on_miss(state, nodes, args, may_plan)
                from_torch.update(given)
            elif state.hit_rate < 1:
                state.note_hit()
            gradients.update(zip(given, results, strict=True))
        return from_torch


def _walk(native: Callable[..., int], request: Request) -> tuple[int, list[Walked], list[Leaf]]:
    """Return zero or a key of `_REFUSALS`, and the segments and leaves of a pass."""
    unclassified: list[Node] = []
    segments: list[Walked] = []
    leaves: list[Leaf] = []
    start = request.output, (request.gradient,)
    options = request.inputs, 0 if request.returned is None else walk.IS_RETURNED
    status = native(*start, [], unclassified, segments, leaves, [], [], *options)
    if unclassified:
        node_classes.classify(unclassified)
        status = native(*start, [], [], segments, leaves, [], [], *options)
    return status, segments, leaves


def _would_share(output: Tensor, states: list[SegmentState], segments: list[Walked], leaves: list[Leaf]) -> bool:
    """Return whether torch could leave a `.grad` sharing memory, where plans have given it its own."""
    if not any(each.aliases.has_views for each in states):
        return False
    connected = ((state.aliases, *walked[3:]) for state, walked in zip(states, segments, strict=True))
    ends = (port for leaf, _, port in leaves if leaf.grad is None)
    return aliasing.would_share(output.output_nr, connected, ends)


def _obstacle_among(states: list[SegmentState]) -> Decision | None:
    obstacle = next((each.obstacle for each in states if each.obstacle), "")
    return Decision("torch", f"the `backward` of a `Function` has no plan, since {obstacle}") if obstacle else None


def _why_not(request: Request) -> Decision | None:
    output, gradient = request[:2]
    if modes.is_watched() or torch.is_inference_mode_enabled():
        return _WATCHED
    if modes.is_autograd_inspected():
        return _DEBUGGED
    if not enforces_grad_layout():
        return _ANY_LAYOUT
    for each in request.inputs:
        if not (type(each) in TENSOR_TYPES and each.is_leaf and each.requires_grad):
            return _NOT_LEAVES
    is_usual = type(output) is Tensor and type(gradient) in TENSOR_TYPES and is_plain(output) and is_plain(gradient)
    is_usual = is_usual and output.grad_fn is not None and output.dtype is gradient.dtype in FLOATS
    return None if is_usual and output.shape == gradient.shape else _REFUSALS[survey.UNUSUAL]


def _accumulations(leaves: list[Leaf], gradients: dict[int, Any], from_torch: set[int]) -> Iterator[tuple[Any, ...]]:
    """Yield the calls that add the gradients to the leaves, each as a compiled function and its arguments."""
    assigned = set[int]()
    for leaf, node, port in leaves:
        if (gradient := gradients[port]) is None:
            continue
        # Only a plan's result, which is dense and unshared, can become a `.grad`.
        if (
            (earlier := leaf.grad) is None
            and port not in from_torch
            and leaf.is_contiguous()
            and id(leaf) not in assigned
        ):
            yield setattr, leaf, "grad", gradient
        elif type(earlier) is Tensor and not earlier.is_sparse:
            yield _add, earlier, gradient
        else:
            yield node, gradient
        assigned.add(id(leaf))


def _check(output: Tensor, gradient: Tensor, found: list[tuple[Tensor, Tensor | None]]) -> None:
    def in_torch() -> Gradients:
        leaves = [leaf for leaf, _ in found]
        return list(torch.autograd.grad(output, leaves, gradient, retain_graph=True, allow_unused=True))

    checking.compare_gradients("backward", [each for _, each in found], in_torch)


@functools.cache
def _native() -> Callable[..., int] | Decision:
    try:
        cpp.load()
        register_class()
        cpp.callable_of(graph_order.release)
        return startup.builtin(walk.walk, None)
    except (ProbeError, CompilerUnavailableError) as error:  # torch's engine still works
        return Decision("torch", str(error))
