"""Records the graph of a segment, by calling torch's own nodes under capture's dispatch mode."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from smallops.autograd import rehearsing
from smallops.autograd.aliasing import Alias, Held, aliases_among
from smallops.autograd.cpp import Node
from smallops.autograd.functions import Contents, Context
from smallops.autograd.history import Region, StandIn
from smallops.autograd.rebuilding import Kept
from smallops.autograd.watching import Watcher
from smallops.autograd.wiring import Gradients, Wiring, call_node
from smallops.capture import running
from smallops.capture.arguments import Arguments
from smallops.capture.generalizing import Generalizer
from smallops.capture.node_builder import MAX_NODES
from smallops.capture.outputs import Outputs
from smallops.capture.recorder import Recorder, Settings
from smallops.capture.transcript import Transcript, transcribe
from smallops.dispatch.active_recording import THREAD
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.trees import leaves, tensors_in
from smallops.graph.ir import Container, Form, Graph, Layout, Output, Root, View, copy_of
from smallops.observer.checker import Checker
from smallops.observer.mode_stacks import DISPATCH_MODES
from smallops.observer.variables import ValueHistory
from smallops.torch_internals import cpp_address_of, version_of


class CoincidenceError(UnrecordableError):
    """A size that changes could not be told from another that happens to equal it."""


class Recorded(NamedTuple):
    """A segment's graph. Unless its wiring `is_returned`, each result is dense and has memory of its own.

    Attributes:
        transcript: The graph's transcript, if it has `Size`s.
        guards: What the Python of the segment's `Function`s relies on, if it has any.
        aliases: Those among the gradients that torch's nodes gave.
    """

    graph: Graph
    transcript: Transcript | None = None
    guards: Checker | None = None
    aliases: Sequence[Alias] = ()


@torch.no_grad()
def record(
    wiring: Wiring,
    nodes: Sequence[Node],
    arguments: Arguments,
    sizes: Sequence[Any] = (),
    skipped: int = 0,
    history: ValueHistory | None = None,
) -> Recorded:
    """Record a segment. Call it `in_clean_thread`.

    If the arguments' signature has `Size`s, `sizes` are those in the segment's key. The nodes do not get the first
    `skipped` arguments. `history` is that of the numbers that the segment's Python has read.
    """
    if arguments.obstacle:
        raise UnrecordableError(arguments.obstacle.code, arguments.obstacle.reason)
    calls_python = any(map(rehearsing.calls_python, nodes))
    # Work on copies, since tensors that share memory now may not at the next call.
    originals = arguments.tensors
    copies = {slot: Layout.of(each).copied_from(each.data_ptr()) for slot, each in originals.items()}
    if calls_python:
        copies = {slot: rehearsing.disguised(copies[slot], each) for slot, each in originals.items()}
    arguments.tensors = copies
    arguments.replaceable = copies if calls_python else {}
    settings = Settings(MAX_NODES, is_asked=not calls_python, is_strict=True, is_rehearsal=calls_python)
    recorder = Recorder(arguments, history or ValueHistory(), settings, Watcher)
    with running.undisturbed(recorder), rehearsing.taken_back(recorder):
        numbers = {slot: recorder.tape.input(slot, each) for slot, each in arguments.numbers.items()}
        caller = _Caller(recorder, {id(copies[slot]): each for slot, each in originals.items()})
        recorder.nodes.sizes.expect(sizes)
        if calls_python:
            rehearsing.begin(recorder, arguments)
        args: list[Any] = arguments.call(copies | numbers)[0][skipped:]
        try:
            THREAD.recorder = recorder.splicer
            DISPATCH_MODES.push(recorder.dispatch_mode)
            gradients = wiring.pull_back(nodes, args, caller.call)
        finally:
            DISPATCH_MODES.remove(recorder.dispatch_mode)
            THREAD.recorder = None
        if obstacle := recorder.status.obstacle:
            raise UnrecordableError(obstacle.code, obstacle.reason)
        if any(node.has_effects or node.tells_python for node in recorder.nodes.listed):
            raise UnrecordableError(Code.GRADIENT, "it depends on values or has effects")
        count = len(wiring.taken)
        with recorder.nodes.unwatched:
            aliases = aliases_among(args[:count], gradients, caller.held, tensors_in(args[count:]))
            result = _described(recorder, arguments, gradients, wiring.is_returned)
        recorded = _graph(recorder, result, (lambda graph: graph) if wiring.is_returned else _with_own_memory)
        recorded = recorded._replace(aliases=aliases)
        return recorded._replace(guards=rehearsing.guards_of(recorder, arguments)) if calls_python else recorded


def _described(recorder: Recorder, arguments: Arguments, gradients: Gradients, is_returned: bool) -> object:
    """Return the result of a segment's graph: the gradients as torch has them, or else only their elements."""
    if is_returned:
        return Outputs(recorder.tracker, recorder.state, arguments).describe(tuple(gradients), "its gradients")
    return tuple(None if each is None else recorder.tracker.view(each) for each in gradients)


def _graph(recorder: Recorder, result: object, finish: Callable[[Graph], Graph]) -> Recorded:
    arithmetic = recorder.tape.finish(recorder.state.referring)
    graph = Graph(tuple(recorder.tracker.inputs), arithmetic, tuple(recorder.nodes.listed), result)
    graph = replace(graph, variables=recorder.state.listed_variables())
    if not (sizes := recorder.nodes.sizes).domain:
        return Recorded(finish(graph))
    try:
        graph = finish(Generalizer(sizes, graph.arithmetic).graph(graph))
    except UnrecordableError as error:
        raise CoincidenceError(*error.obstacle[:2]) if sizes.has_coincidence else error from None
    return Recorded(graph, transcribe(graph, recorder.state))


def _with_own_memory(graph: Graph) -> Graph:
    """Make each result dense, in memory of its own."""
    nodes = list(graph.nodes)
    unused = {root for node in nodes for root in node.makes}
    by_torch = {root for node in nodes if node.left_to_torch for root in node.makes}

    def own(view: View) -> Output:
        root = view.root
        layout = Layout.dense(view.dtype, view.layout.shape)
        has_all = view.layout.is_dense and layout.extent == root.layout.extent
        if not has_all or root not in unused or (root in by_torch and root.layout != layout):
            nodes.append(copy_of(view, root := Root(layout)))
        unused.discard(root)
        return replace(Output.whole(root), view=View(root, layout, 0))

    outputs = tuple(each and own(each) for each in cast(tuple[View | None, ...], graph.result))
    return replace(graph, nodes=tuple(nodes), result=Container((None,) * len(outputs), outputs))


class _Caller:
    """Calls torch's nodes for a recording. A node unpacks its own saved tensors, but its ops are given the copies."""

    def __init__(self, recorder: Recorder, originals: dict[int, Tensor]) -> None:
        self._recorder = recorder
        self._nodes = recorder.nodes
        self._mode = recorder.dispatch_mode
        self._autograd = recorder.autograd
        self._originals = originals
        self._functions: set[type] = set()  # the classes of the rebuilt nodes whose Python is the program's
        self._saved: list[tuple[Tensor, Tensor]] = []
        self.held = Held()

    def call(self, node: Node, gradients: Gradients, saved: list[Any]) -> Gradients:
        if hasattr(type(node), "torch_nodes"):  # a fused node
            with self._nodes.unwatched, torch.enable_grad():
                kept = list(map(self._needing_grad_likewise, saved))
                wiring, nodes = node.torch_nodes([Kept(each, version_of(each)) for each in kept])
            self._declare_sizes(node.region, saved)
            self._functions |= {each.kind for each in node.region.template.nodes if type(each.op) is Context}
            return wiring.pull_back(nodes, gradients, self.call)
        return self.held.noting(gradients, self._call_torchs(node, gradients, saved))

    def _call_torchs(self, node: Node, gradients: Gradients, saved: list[Any]) -> Gradients:
        mode = self._mode
        tape = self._nodes.tape
        if type(node) in self._functions or (saved and type(saved[0]) is Contents):
            return rehearsing.call(self._recorder, node, gradients, *saved)
        self._saved = [(self._originals[id(each)], each) for each in tensors_in(saved)]
        mode.operand_for = self._copy_for if self._saved else None
        mode.numbers = list(filter(tape.is_symbolic, saved))
        mode.matches = []
        self._autograd.calling = self._nodes.sizes.calling = node
        try:
            return call_node(node, gradients)
        finally:
            tape.pin(mode.numbers if not mode.matches else ())
            mode.operand_for = None
            mode.numbers = []
            self._autograd.calling = self._nodes.sizes.calling = None

    def _needing_grad_likewise(self, copy: Tensor) -> Tensor:
        """Return a copy that needs grad if its original does, since some formulas ask."""
        needs_grad = self._originals[id(copy)].requires_grad
        return copy if copy.requires_grad == needs_grad else copy.detach().requires_grad_()

    def _declare_sizes(self, region: Any, kept: list[Tensor]) -> None:
        """Tell the size tracker how a fused node's sizes follow the changing one, if its recording had that domain."""
        sizes = self._nodes.sizes
        domain = sizes.domain
        if not domain or region.size != domain.recorded_size or region.many_sizes.values != domain.values:
            return
        template: Region = region.template.with_sizes(lambda each: domain.tabulated(each.table))
        roots = dict(zip(template.kept, map(self._nodes.tracker.root, kept), strict=True))
        for recipe in template.nodes[: template.length]:
            forms = (each for each in leaves((recipe.args, recipe.results)) if type(each) in (StandIn, Form))
            shapes = [cast(Form, each).layout.shape for each in forms]
            sizes.expect(size for shape in shapes for size in (*shape, math.prod(shape)))
            for view in (each.view for each in recipe.saved if each and each.view):
                sizes.declare(view, roots[view.root])

    def _copy_for(self, value: object) -> object:
        """Return a saved tensor's copy. A node unpacks an input as itself, but a result as an alias."""
        if not isinstance(value, Tensor):
            return value
        found = [copy for original, copy in self._saved if cpp_address_of(original) == cpp_address_of(value)]
        found = found or [copy for original, copy in self._saved if _memory_of(original) == _memory_of(value)]
        if len(found) > 1:
            raise UnrecordableError(Code.GRADIENT, "a node has saved one piece of memory twice")
        return found[0] if found else value


def _memory_of(tensor: Tensor) -> object:
    return cpp_address_of(tensor.untyped_storage()), tensor.storage_offset(), Layout.of(tensor)
