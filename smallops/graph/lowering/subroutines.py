"""Lowers a subgraph once, as a subroutine, and each call of it as one step.

A subroutine has memory and slots of its own. It uses its callers' fixed operands where they lie. The others are copied
in, and what it writes or returns is copied out.
"""

from collections.abc import Hashable
from typing import NamedTuple, cast

import torch

from smallops.compiler.structs import joined
from smallops.dispatch.program import FRAME, Address, ProgramBuilder
from smallops.graph.ir import Input, Layout, Node, Root, Symbol
from smallops.graph.lowering.arithmetic import NumberLowering
from smallops.graph.lowering.choices import Body, Choice
from smallops.graph.lowering.journal import runs_of
from smallops.graph.lowering.memory import Memory
from smallops.graph.lowering.nodes import NodeLowering
from smallops.graph.lowering.torch_steps import Span
from smallops.graph.lowering.transaction import Transaction
from smallops.graph.subgraphs import Subgraph
from smallops.native.abi.plan import SCRATCH_SLOT, NumberForms
from smallops.native.runtime import subroutines

_NUMBER = Layout.dense(torch.uint8, [NumberForms.nbytes])


class _Subroutine(NamedTuple):
    """A subroutine's steps, and the scratch memory for each of its moving inputs, its results and its numbers."""

    first: int
    length: int
    homes: dict[Root | int, Address]


class Subroutines:
    """Adds the steps of a graph's call nodes.

    Attributes:
        spans: The nodes of the subroutines.
    """

    def __init__(self, builder: ProgramBuilder, memory: Memory, numbers: NumberLowering, whole: Transaction) -> None:
        self._builder = builder
        self._memory = memory
        self._numbers = numbers
        self._transaction = whole
        self._lowered: dict[Hashable, _Subroutine] = {}
        self.spans: list[Span] = []

    def call(self, node: Node, choice: Choice) -> None:
        subgraph = cast(Subgraph, node.op)
        body = cast(Body, choice.body)
        views = subgraph.views_in(node)
        fixed = {root: self._memory.address_of(view) for root, view in views.items() if root not in subgraph.moving}
        if (key := (body, *fixed.values())) not in self._lowered:
            self._lowered[key] = self._define(subgraph, body, fixed)
        first, count, homes = self._lowered[key]
        moving = [(root, self._memory.address_of(view)) for root, view in views.items() if root in subgraph.moving]
        symbols = cast(tuple[Symbol, ...], node.args[len(views) :])
        results = zip(subgraph.results, node.makes, strict=True)
        before = [_transfer(homes[root], given, root.layout) for root, given in moving]
        before += (_transfer(homes[at], self._numbers.forms_of(each), _NUMBER) for at, each in enumerate(symbols))
        after = [_transfer(given, homes[root], root.layout) for root, given in moving if root in body.written]
        after += (_transfer(self._memory.homes[made], homes[root], root.layout) for root, made in results)
        back = len(self._builder.steps) - first
        self._builder.run(subroutines.call, FRAME, back, count, joined(before + after), len(before), len(after))

    def _define(self, subgraph: Subgraph, body: Body, fixed: dict[Root, Address]) -> _Subroutine:
        """Add a subroutine's steps, after one that skips them."""
        builder = self._builder
        memory = self._memory.for_subroutine(fixed)
        moving = [root for root in body.graph.inputs if root in subgraph.moving]
        sizes: dict[Root | int, int] = {root: root.layout.nbytes for root in (*moving, *subgraph.results)}
        sizes |= dict.fromkeys(range(len(body.graph.arithmetic.values)), _NUMBER.nbytes)
        homes = {key: Address(SCRATCH_SLOT, memory.scratch.take(size)) for key, size in sizes.items()}
        memory.homes |= {root: homes[root] for root in (*moving, *subgraph.results) if root not in body.tensors}
        numbers = _Parameters(homes)
        nodes = NodeLowering(builder, memory, numbers, body.graph, body.pairs, self._transaction.within_call(body))

        builder.run(subroutines.skip, FRAME, 0)
        first = len(builder.steps)
        with builder.slots_apart():
            staged: list[Root] = [root for root in moving if root in body.tensors]
            for root in staged:
                memory.allocate(root, as_tensor=True, outputs=[], over=None)
            self._copy([_transfer(memory.homes[root], homes[root], root.layout) for root in staged])
            nodes.lower(body.tensors)
            staged += (root for root in subgraph.results if root in body.tensors)
            changed = (root for root in staged if root in body.written or not isinstance(root, Input))
            self._copy([_transfer(homes[root], memory.homes[root], root.layout) for root in changed])
            for root in staged:
                memory.release(root)
        count = len(builder.steps) - first
        builder.steps[first - 1] = builder.steps[first - 1]._replace(operands=(FRAME, count))
        self._memory.scratch.reserve_up_to(memory.scratch.size)
        self.spans += nodes.spans
        return _Subroutine(first, count, homes)

    def _copy(self, transfers: list[list[int]]) -> None:
        if transfers:
            self._builder.run(subroutines.transfer, FRAME, joined(transfers), len(transfers))


class _Parameters(NumberLowering):
    """A subroutine's numbers, which its caller has copied in."""

    def __init__(self, homes: dict[Root | int, Address]) -> None:
        self._homes = homes

    def forms_of(self, symbol: Symbol) -> Address:
        return self._homes[symbol.place]


def _transfer(target: Address, source: Address, layout: Layout) -> list[int]:
    run, dims = runs_of(layout) if layout.extent else (0, [])
    return [*target, *source, run, len(dims) // 2, *dims]
