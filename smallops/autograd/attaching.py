"""Adds the steps with which a replay attaches its results to autograd's graph."""

import operator
from typing import cast

import torch

from smallops.autograd import cpp, gate
from smallops.autograd.fused_nodes import FusedRegion, Identity, NodeCredit, RegionsBySize
from smallops.autograd.history import FusedStage, History, StageResult, StandIn, ViewStage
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
    history: History, account: NodeCredit, domain: Domain | None, builder: ProgramBuilder, tensors: Attached
) -> None:
    gate.install()
    _Lowering(history, account, domain, builder, tensors).lower()


class _Lowering:
    def __init__(
        self, history: History, account: NodeCredit, domain: Domain | None, builder: ProgramBuilder, tensors: Attached
    ) -> None:
        self._history = history
        self._account = account
        self._domain = domain
        self._builder = builder
        self._tensors = tensors
        self._made: list[Made] = []  # for each stage: a node, a view or a list of views
        self._views: dict[StageResult, Made] = {}
        self._first_number = builder.new_slot()

    def lower(self) -> None:
        builder = self._builder
        for position in self._history.new_leaves:
            builder.call_python(TensorBase.requires_grad_, self._tensors[position])
        builder.run(fused_node.reserve_numbers, FRAME, self._first_number, self._history.sequence_count)
        for stage in self._history.stages:
            if isinstance(stage, FusedStage):
                self._add_node(stage)
            else:
                self._add_views(stage)

    def _add_node(self, stage: FusedStage) -> None:
        builder = self._builder
        regions = RegionsBySize(stage.region, len(stage.kept), self._account, self._domain)
        if self._domain:
            size = builder.boxed(builder.constant(cast(int, self._domain.size), torch.int64))
            region = builder.call_python(regions.__getitem__, size)
        else:
            region = builder.make(replay.put_object, Held(regions[0]))
        edges = [word for source in stage.edges for word in self._edge(source)]
        kept, results = (
            [word for position, detail in pairs for word in (self._tensors[position].slot, detail)]
            for pairs in (stage.kept, stage.results)
        )
        if FACTS.can_make_nodes:
            node = builder.make(fused_node.new_node, region)
        else:
            node = builder.call_python(_have_torch_make_a_node, region)
            builder.run(fused_node.adopt_node, FRAME, node)
        builder.run(fused_node.connect, FRAME, node, region, self._first_number, edges, kept, [*results, 0])
        self._made.append(node)

    def _edge(self, source: int | StageResult | None) -> tuple[int, int]:
        if source is None:
            return self._builder.make(replay.put_object, Held(cpp.unused_leaf())).slot, OF_A_TENSOR
        if isinstance(source, StageResult) and isinstance(self._history.stages[source.stage], FusedStage):
            return self._made[source.stage].slot, source.output_nr
        return self._tensor(source).slot, OF_A_TENSOR

    def _add_views(self, stage: ViewStage) -> None:
        _, op, (source, *args), kwargs, *_ = stage.recipe
        assert isinstance(source, StandIn)
        example = Form(recorded(source.layout)), *recorded(args)
        function = op if op is strided_view else binding_for(op, example, kwargs)  # type: ignore[arg-type]
        index = len(self._made)
        changes = varies(args)

        def make(tensor: torch.Tensor) -> object:
            return function(tensor, *(present(args) if changes else args), **kwargs)

        self._made.append(self._builder.call_python(make, self._tensor(stage.source)))
        first = self._tensor(StageResult(index, 0))
        self._builder.run(fused_node.renumber, FRAME, first, self._first_number, stage.recipe.sequence_offset)
        for position, output_nr in stage.results:
            self._tensors[position] = self._tensor(StageResult(index, output_nr))

    def _tensor(self, source: int | StageResult) -> Made:
        if isinstance(source, int):
            return self._tensors[source]
        made = self._made[source.stage]
        stage = self._history.stages[source.stage]
        assert isinstance(stage, ViewStage)
        if not isinstance(stage.recipe.results, list):
            return made
        if source not in self._views:
            self._views[source] = self._builder.call_python(operator.itemgetter(source.output_nr), made)
        return self._views[source]


def _have_torch_make_a_node(region: FusedRegion) -> torch.Tensor:
    """Return a result of a new fused node, for `adopt_node`. Native code cannot make one in older releases."""
    leaves = [cpp.unused_leaf()] * max(region.template.edge_count, 1)
    return super(torch.autograd.Function, Identity).apply(*leaves, region.results)[0]
