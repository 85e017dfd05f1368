"""The steps with which a replay gives its results their place in autograd's graph."""

import operator
from typing import cast

import torch

from smallops.autograd import cpp, gate, history
from smallops.autograd.fused_nodes import FusedRegion, Identity, NodeCredit, Regions
from smallops.autograd.history import FusedStep, History, StandIn, ViewStep
from smallops.dispatch.program import FRAME, Held, Made, ProgramBuilder
from smallops.dispatch.sizes import Domain, present, recorded, varies
from smallops.graph.interpreter import strided_view
from smallops.graph.ir import Form
from smallops.graph.lowering.outputs import Attached
from smallops.graph.lowering.torch_bindings import binding_for
from smallops.native.abi.autograd import FACTS
from smallops.native.runtime import replay
from smallops.native.runtime.autograd import fused_node
from smallops.native.runtime.autograd.fused_node import OF_A_TENSOR
from smallops.torch_internals import TensorBase


def attach(
    described: History, account: NodeCredit, domain: Domain | None, builder: ProgramBuilder, tensors: Attached
) -> None:
    gate.install()
    _Lowering(described, account, domain, builder, tensors).lower()


class _Lowering:
    def __init__(
        self, described: History, account: NodeCredit, domain: Domain | None, builder: ProgramBuilder, tensors: Attached
    ) -> None:
        self._history = described
        self._account = account
        self._domain = domain
        self._builder = builder
        self._tensors = tensors
        self._made: list[Made] = []  # by each step: a node, a view or a list of views
        self._views: dict[history.StepResult, Made] = {}
        self._numbers = builder.new_slot()

    def lower(self) -> None:
        builder = self._builder
        for position in self._history.new_leaves:
            builder.call_python(TensorBase.requires_grad_, self._tensors[position])
        builder.run(fused_node.reserve_numbers, FRAME, self._numbers, self._history.rank_end)
        for step in self._history.steps:
            if isinstance(step, FusedStep):
                self._add_node(step)
            else:
                self._add_views(step)

    def _add_node(self, step: FusedStep) -> None:
        builder = self._builder
        regions = Regions(step.region, len(step.kept), self._account, self._domain)
        if self._domain:
            size = builder.boxed(builder.constant(cast(int, self._domain.size), torch.int64))
            region = builder.call_python(regions.__getitem__, size)
        else:
            region = builder.make(replay.put_object, Held(regions[0]))
        edges = [word for source in step.edges for word in self._edge(source)]
        kept, results = (
            [word for position, detail in pairs for word in (self._tensors[position].slot, detail)]
            for pairs in (step.kept, step.results)
        )
        if FACTS.can_make_nodes:
            node = builder.make(fused_node.new_node, region)
        else:
            node = builder.call_python(_have_torch_make_a_node, region)
            builder.run(fused_node.adopt_node, FRAME, node)
        builder.run(fused_node.connect, FRAME, node, region, self._numbers, edges, kept, [*results, 0])
        self._made.append(node)

    def _edge(self, source: int | history.StepResult | None) -> tuple[int, int]:
        if source is None:
            return self._builder.make(replay.put_object, Held(cpp.unused_leaf())).slot, OF_A_TENSOR
        if isinstance(source, history.StepResult) and isinstance(self._history.steps[source.step], FusedStep):
            return self._made[source.step].slot, source.output_nr
        return self._tensor(source).slot, OF_A_TENSOR

    def _add_views(self, step: ViewStep) -> None:
        _, op, (source, *args), kwargs, *_ = step.recipe
        assert isinstance(source, StandIn)
        example = Form(recorded(source.layout)), *recorded(args)
        function = op if op is strided_view else binding_for(op, example, kwargs)  # type: ignore[arg-type]
        place = len(self._made)
        changes = varies(args)

        def make(tensor: torch.Tensor) -> object:
            return function(tensor, *(present(args) if changes else args), **kwargs)

        self._made.append(self._builder.call_python(make, self._tensor(step.source)))
        first = self._tensor(history.StepResult(place, 0))
        self._builder.run(fused_node.renumber, FRAME, first, self._numbers, step.recipe.rank)
        for position, output_nr in step.results:
            self._tensors[position] = self._tensor(history.StepResult(place, output_nr))

    def _tensor(self, source: int | history.StepResult) -> Made:
        if isinstance(source, int):
            return self._tensors[source]
        made = self._made[source.step]
        step = self._history.steps[source.step]
        assert isinstance(step, ViewStep)
        if not isinstance(step.recipe.results, list):
            return made
        if source not in self._views:
            self._views[source] = self._builder.call_python(operator.itemgetter(source.output_nr), made)
        return self._views[source]


def _have_torch_make_a_node(region: FusedRegion) -> torch.Tensor:
    """Return a result of one for `adopt_node`, where native code cannot make it."""
    leaves = [cpp.unused_leaf()] * max(region.outline.edge_count, 1)
    return super(torch.autograd.Function, Identity).apply(*leaves, region.results)[0]
