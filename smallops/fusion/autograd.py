"""Gives a replay's results their place in autograd's graph: nodes whose backward passes are plans too."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor
from torch.utils._python_dispatch import TorchDispatchMode

from smallops.dispatch import checking, decisions
from smallops.dispatch.decisions import Decision
from smallops.dispatch.function import Dispatcher, Handle, NativeFunction, settings_for_plans
from smallops.dispatch.modes import Unwatched
from smallops.dispatch.packing import Plan, pack
from smallops.dispatch.trees import Args, Kwargs, getter
from smallops.dispatch.values import UnsupportedError
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.python.guards import Guards
from smallops.fusion.graph import interpreter, regions
from smallops.fusion.graph.arithmetic import AT_START
from smallops.fusion.graph.backward import Backward, Differentiation, Script
from smallops.fusion.graph.ir import Graph, Input, Layout, Output, copy_of
from smallops.fusion.graph.passes import optimize
from smallops.fusion.lowering.lower import lower
from smallops.native.abi.plan import FIRST_ARGUMENT, Frame
from smallops.native.compiler.target import CompilerUnavailableError

_MAX_PLANS = 8
_NO_GRAPH = "smallops.{} cannot be differentiated with `create_graph` or in a batch, since {}"
_PATIENCE = 16  # passes with `create_graph`
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_identities = itertools.count()
_detach = torch._C.TensorBase.detach
_version_of = operator.attrgetter("_version")


class Attacher:
    """Is called at the end of a replay, with the objects of a `Differentiation`.

    Attributes:
        surplus: How many more backward passes torch has had to make than plans have.
    """

    def __init__(self, name: str, differentiation: Differentiation, on_slow: Callable[[], None]) -> None:
        self.name, self.differentiation, self.on_slow, self.surplus = name, differentiation, on_slow, 0
        objects, nodes, sources, script = differentiation
        self.nodes = [_Node(self, place, each) for place, each in enumerate(nodes)]
        self.origins: list[int] = []
        if isinstance(script, Script):
            self.origins = sorted({*sources, *script.calls.inputs.values(), *(at for _, at in script.generators)})
        self._origins = getter(self.origins)
        self._counted = getter([at for at in self.origins if _has_a_version(objects[at])])

    def __call__(self, *objects: Any) -> None:
        counted = self._counted(objects)
        origin = [self._origins(objects), counted, sum(map(_version_of, counted)), None]
        for node in self.nodes:
            _apply((node, objects, origin), *node.inputs(objects))

    def regions_in_torch(self, origin: list[Any]) -> list[regions.Region]:
        """Have torch make the function's calls again, and return the regions of the graph that it builds."""
        values, counted, versions, cached = origin
        _, nodes, sources, script = self.differentiation
        if cached and cached[0] == torch._C._current_graph_task_id():
            return cached[1]
        if isinstance(script, str) or sum(map(_version_of, counted)) != versions:
            cause = script if isinstance(script, str) else "a tensor that it read has since been written to"
            raise RuntimeError(_NO_GRAPH.format(self.name, cause))
        given = {
            at: value.clone() if at in script.copies else value for at, value in zip(self.origins, values, strict=True)
        }
        calls = script.calls
        with torch.enable_grad(), _rewound([(each, given[at]) for each, at in script.generators]), _AsRecorded():
            numbers: Any = calls.starter(calls.stages()[0][AT_START], {}, 0)(*map(given.get, calls.inputs.values()))
        results = dict.fromkeys(regions.edge_of(numbers[1][place]) for place in script.results)
        found = regions.partition(results, {regions.edge_of(given[at]) for at in sources})
        if [(len(each.inputs), len(each.outputs)) for each in found] != [
            (len(each.inputs), len(each.outputs)) for each in nodes
        ]:
            raise RuntimeError(_NO_GRAPH.format(self.name, "torch built another graph"))
        origin[-1] = torch._C._current_graph_task_id(), found
        return found


class _Node:
    def __init__(self, attacher: Attacher, place: int, backward: Backward) -> None:
        self.attacher, self.place, self.backward = attacher, place, backward
        self.outputs, self.saved = getter(backward.outputs), getter(backward.saved + backward.checked)
        self.inputs = getter(backward.inputs) if backward.inputs else lambda _: (_unused_leaf(),)
        self.saves, self.saved_count = bool(backward.saved), len(backward.saved)
        self._identity = next(_identities)

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        function = BackwardFunction(f"{self.attacher.name}.backward", self.backward)
        return functools.partial(_with_names, function) if hasattr(torch.Tensor, "rename") else function

    def described(self, ctx: Any) -> tuple[object, ...]:
        """For a pass that does not call `backward`, return a number that stands for the graph, and what that takes."""
        if not (self.backward.graph and self.backward.inputs):
            raise UnsupportedError("the node has no graph")
        self.attacher.surplus -= 1
        return self._identity, *(ctx.saved_tensors[: self.saved_count] if self.saves else ())

    def release(self, ctx: Any) -> None:
        if self.saves:
            ctx.origin = None

    def in_torch(self, origin: list[Any], gradients: Sequence[torch.Tensor]) -> tuple[object, ...]:
        attacher = self.attacher
        region = attacher.regions_in_torch(origin)[self.place]
        decisions.record(f"{attacher.name}.backward", Decision("torch", "it makes a graph, or takes a batch"))
        attacher.surplus += 2
        if attacher.surplus > _PATIENCE * len(attacher.nodes):
            attacher.on_slow()
        return None, *regions.outside_any_pass(lambda: regions.pull_back(region, gradients))


class Fused(torch.autograd.Function):
    """Its forward pass has been made already. It only hands the results to autograd."""

    @staticmethod
    def forward(ctx: Any, call: Any, *_: torch.Tensor) -> Any:
        node, objects, ctx.origin = call
        ctx.node = node
        saved = node.saved(objects)
        if pinned := node.backward.pinned:
            saved = list(saved)
            for place in pinned:
                saved[place] = _detach(saved[place])
        ctx.to_save = tuple(saved)  # as `save_for_backward` does
        return node.outputs(objects)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        node = ctx.node
        if node.backward.error:
            raise RuntimeError(node.backward.error)
        if not node.backward.inputs:
            return None, None
        saved, origin = ctx.saved_tensors[: node.saved_count] if node.saves else (), ctx.origin
        if not _keeps_graph():
            node.release(ctx)
        node.attacher.surplus -= 1
        if not torch.is_grad_enabled():
            return node.function(*gradients, *saved) or node.in_torch(origin, gradients)
        with torch.no_grad():
            expected = node.function(*gradients, *saved)
        result = node.in_torch(origin, gradients)
        if expected and not all(map(_is_close, result, expected)):  # as after a write through `.data`
            raise RuntimeError(_NO_GRAPH.format(node.attacher.name, "its ops no longer give what they did"))
        return result


_apply = super(torch.autograd.Function, Fused).apply  # the rest is for function transforms


class BackwardFunction(NativeFunction):
    """Takes a node's gradients and saved tensors. It returns what `backward` does, or None for a batch."""

    def __init__(self, name: str, backward: Backward) -> None:
        super().__init__(_BackwardDispatcher(self, name, backward))


class _BackwardDispatcher(Dispatcher):
    """A graph is lowered only when it is first needed, and once for each layout of its gradients."""

    def __init__(self, function: NativeFunction, name: str, backward: Backward) -> None:
        super().__init__(function, name, functools.partial(_interpreted, backward))
        self._backward, self._plans = backward, list[Plan]()

    def settings(self) -> dict[str, int]:
        return settings_for_plans(self._plans)

    def checked(self, decision: Decision, args: Args, kwargs: Kwargs) -> tuple[Decision, object]:
        return decision, self.beside_torch(checking.Snapshot, args, kwargs, False)

    def on_miss(self, frame: Frame, caller: Handle) -> object:
        arguments = Arguments(frame)
        self._plans[:] = self._plan(arguments), *self._plans[:_MAX_PLANS]
        return caller(*arguments.call({})[0]) if self._plans[0].signature == arguments.signature else None

    def _plan(self, arguments: Arguments) -> Plan:
        backward, layouts = self._backward, list(map(Layout.of, arguments.tensors.values()))
        count = len(backward.gradients)
        if arguments.obstacle or layouts[count:] != [root.layout for root in _graph_of(backward).inputs]:
            return pack(
                None, arguments.signature, "torch", "a gradient is unusual, or a saved tensor has another layout"
            )
        return plan_for(with_gradients(backward, layouts[:count]), arguments, self)


def plan_for(graph: Graph, arguments: Arguments, dispatcher: Dispatcher) -> Plan:
    """Return the plan of a graph that depends on nothing but its arguments."""
    dispatcher.connect(dispatcher.quiet, {})
    try:
        with (unwatched := Unwatched()):
            graph, guards = optimize(graph), Guards(())
            lowered = lower(graph, guards, arguments.end, dispatcher.quiet, unwatched)
        plan = pack(lowered.program, arguments.signature, "numba", lowered.summary, threads=lowered.threads)
    except (UnsupportedError, CompilerUnavailableError) as error:
        return pack(None, arguments.signature, "torch", str(error))
    plan.objects += graph, guards
    return plan


def with_gradients(backward: Backward, layouts: Sequence[Layout]) -> Graph:
    """Return a node's whole graph, which begins by copying gradients of some layouts to where it expects them."""
    graph = _graph_of(backward)
    given = [Input(layout, f"grad{place}", FIRST_ARGUMENT + place) for place, layout in enumerate(layouts)]
    copies = (copy_of(source.whole, root) for source, root in zip(given, backward.gradients, strict=True))
    return replace(graph, inputs=(*given, *graph.inputs), nodes=(*copies, *graph.nodes))


@torch.no_grad()
def _is_close(found: Any, expected: Any) -> bool:
    if found is None or expected is None or not expected.numel():
        return found is None or expected is not None
    tolerance = torch.finfo(expected.dtype).eps ** 0.4 * max(float(expected.nan_to_num(0, 0, 0).abs().max()), 1e-2)
    return torch.allclose(found, expected, rtol=0, atol=tolerance, equal_nan=True)


def _with_names(function: Callable[..., object], *args: object) -> object:
    """Where torch has named tensors, it turns them off within a node. The entry would take that for a mode."""
    key = torch._C._dispatch_key_parse("Named")
    was_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded(key)
    torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
    try:
        return function(*args)
    finally:
        torch._C._dispatch_tls_set_dispatch_key_excluded(key, was_excluded)


def _has_a_version(value: object) -> bool:
    return (
        type(value) is Output
        and isinstance(value.view.root, Input)
        and not value.view.root.inference
        and not value.view.root.is_array
    )


def _graph_of(backward: Backward) -> Graph:
    assert backward.graph
    return backward.graph


def _interpreted(backward: Backward, *tensors: torch.Tensor) -> object:
    gradients, saved = tensors[: len(backward.gradients)], tensors[len(backward.gradients) :]
    if any(is_batchedtensor(each) or is_legacy_batchedtensor(each) for each in gradients):
        return None
    gradients = tuple(each.to_dense() for each in gradients)
    layouts = [root.layout for root in _graph_of(backward).inputs]
    saved = tuple(
        each if Layout.of(each) == layout else layout.new_tensor().copy_(each)
        for each, layout in zip(saved, layouts, strict=True)
    )
    return interpreter.run(with_gradients(backward, list(map(Layout.of, gradients))), *gradients, *saved)


class _AsRecorded(TorchDispatchMode):
    """Under any mode, some of torch's functions are made of other ops."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _rewound(states: list[tuple[torch.Generator, torch.Tensor]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for generator, state in states:
            stack.callback(generator.set_state, checking.state_of(generator))
            generator.set_state(state)
        yield


@functools.cache
def _unused_leaf() -> torch.Tensor:
    """A node needs some input that needs grad, even if none of the caller's leads to it."""
    return torch.zeros((), requires_grad=True, device="cpu")
