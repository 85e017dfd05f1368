"""Chooses for each of a graph's nodes whether a kernel or torch runs it."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple, cast

import torch

from smallops.dispatch import thresholds
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.function import OpDispatcher
from smallops.dispatch.jit_calls import JitCall
from smallops.dispatch.modes import Unwatched
from smallops.dispatch.op import Op
from smallops.dispatch.program import Program, Returned, Step
from smallops.dispatch.signature import Call, by_slot
from smallops.dispatch.sizes import Size, recorded
from smallops.dispatch.trees import leaves, mapped
from smallops.dispatch.values import Buffer, NumberArgument, UnsupportedError
from smallops.graph.arithmetic import class_of
from smallops.graph.ir import (
    Constant,
    Form,
    Graph,
    Input,
    Layout,
    Node,
    Root,
    Symbol,
    View,
    assert_true,
    put_window,
    take_window,
)
from smallops.graph.kernel_choice import NO_KERNEL, KernelCall, kernel_call
from smallops.graph.passes import optimize
from smallops.graph.subgraphs import Subgraph
from smallops.graph.uses import may_write
from smallops.native.abi.plan import FIRST_ARGUMENT
from smallops.native.abi.tags import FITS_ANY
from smallops.native.runtime.steps import call_python

_MAX_MOVING_BYTES = 1 << 24  # of one operand's extent
_MAX_COPIED_BYTES = 1 << 20  # for one call, which could take longer than the body


class MustInlineError(Exception):
    """A graph's calls cannot be made as subroutines."""


@dataclass(frozen=True, eq=False)
class Body:
    """How a subgraph is run for numbers of some magnitudes. `graph` is its body, after the passes."""

    graph: Graph
    choices: list["Choice"]

    @functools.cached_property
    def pairs(self) -> list[tuple[Node, "Choice"]]:
        return list(zip(self.graph.nodes, self.choices, strict=True))

    @functools.cached_property
    def tensors(self) -> set[Root]:
        return needing_tensors(self.pairs)

    @functools.cached_property
    def written(self) -> set[Root]:
        """The inputs that it changes."""
        return {root for node in self.graph.nodes for root in node.writes if isinstance(root, Input)}


class Choice(NamedTuple):
    """How a node is run: by an op's program, by torch, or, if neither is given, by steps that `NodeLowering` adds."""

    program: Program | None = None
    operands: dict[int, object] = {}  # noqa: RUF012 - by the program's slots
    length: int = 0  # of a shape-polymorphic program's tensors
    left_to_torch: str = ""  # the reason
    threads: int = 0  # torch's thread count, if the choice of a program depends on it
    serial_share: float | None = None  # as in `PlanBuilder`
    may_fail_midway: bool = False  # if not, its native steps decline before they have any effect
    body: Body | None = None  # of a call node

    @property
    def checks_first(self) -> bool:
        return not (self.left_to_torch or self.may_fail_midway)

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.program.steps if self.program else ()

    def native_numbers(self, node: Node) -> list[int]:
        """Return the places of the symbolic numbers that a node's native steps read."""
        if self.program:
            symbols = ((slot, each) for slot, each in self.operands.items() if type(each) is Symbol)
            return [each.place for slot, each in symbols if self.program.reads_number(slot)]
        return [] if self.left_to_torch else [each.place for each in node.operands if type(each) is Symbol]


def needing_tensors(pairs: Iterable[tuple[Node, Choice]]) -> set[Root]:
    """Return the roots that torch makes or is given."""
    roots = set[Root]()
    for node, choice in pairs:
        if choice.left_to_torch:
            roots.update(node.reads, node.makes)
        elif choice.body and choice.body.tensors and type(node.op) is Subgraph:
            given = node.op.views_in(node).items()
            roots.update(view.root for root, view in given if root in choice.body.tensors - node.op.moving)
    return roots


def choose(nodes: tuple[Node, ...], unwatched: Unwatched) -> list[Choice]:
    """Ask the planner about each node, as a call on tensors of the same form would."""

    @functools.cache
    def tensor(layout: Layout, requires_grad: bool) -> torch.Tensor:
        return recorded(layout).new_tensor().requires_grad_(requires_grad)

    def example(leaf: object) -> object:
        if isinstance(leaf, View | Form):
            return tensor(leaf.layout, isinstance(leaf, View) and leaf.requires_grad)
        return leaf.example if isinstance(leaf, Symbol) else recorded(leaf)

    program_of = functools.cache(_group_program)
    bodies: dict[object, Body] = {}

    def for_call(node: Node, subgraph: Subgraph) -> Choice:
        numbers = [each.example for each in node.args if type(each) is Symbol]
        if (key := (subgraph, *map(class_of, numbers))) not in bodies:
            bodies[key] = _body_for(subgraph, numbers, unwatched)
        body = bodies[key]
        fixed = (view for root, view in subgraph.views_in(node).items() if root in body.tensors - subgraph.moving)
        if body.tensors and not all(view.is_whole and type(view.root) is not Constant for view in fixed):
            raise MustInlineError
        return Choice(threads=max((each.threads for each in body.choices), default=0), may_fail_midway=True, body=body)

    def for_node(node: Node) -> Choice:
        if type(node.op) is Subgraph:
            return for_call(node, node.op)
        if node.parts is not None:
            operands = by_slot(node.args, node.kwargs)
            described = tuple(_described(each, slot) for slot, each in operands.items())
            parts = list(map(for_node, node.parts))
            share = min((each.serial_share for each in parts if each.serial_share is not None), default=None)
            program = program_of(node.op, node.makes[0].layout, described, tuple(node.kwargs), share)
            return Choice(program, operands, threads=max((each.threads for each in parts), default=0))
        if node.op is take_window or node.op is put_window:
            return Choice()
        if type(node.op) is JitCall and not node.left_to_torch:
            if node.varies:
                return Choice(left_to_torch="it is a kernel whose sizes change")
            return Choice(may_fail_midway=True)
        if node.left_to_torch or node.only_allocates or node.op is assert_true or node.tells_python:
            return Choice(left_to_torch=node.left_to_torch)
        if not (call := kernel_call(node.op, node.args, node.kwargs)):
            return Choice(left_to_torch=NO_KERNEL)
        decision = mapped(example, call).ask(call.dispatcher.planning, unwatched)
        plan = decision.plan
        if not (plan and plan.program):
            return Choice(left_to_torch=decision.reason)
        operands = by_slot(call.args, call.kwargs)
        if node.varies:
            return _for_many_sizes(_builder_for(call, plan.program, node), operands)
        length = max((each.layout.extent for each in operands.values() if isinstance(each, View | Form)), default=0)
        op = cast(OpDispatcher, call.dispatcher).op
        share = thresholds.serial_share(op, plan.dtype, plan.work or length) if plan.dtype else None
        return Choice(plan.program, operands, length, threads=plan.layout.threads, serial_share=share)

    return list(map(for_node, nodes))


def _body_for(subgraph: Subgraph, numbers: list[object], unwatched: Unwatched) -> Body:
    def with_example(leaf: object) -> object:
        return Symbol(leaf.place, numbers[leaf.place]) if type(leaf) is Symbol else leaf

    nodes = []
    for node in subgraph.body.nodes:
        args, kwargs, formula = mapped(with_example, (node.args, node.kwargs, node.formula))
        nodes.append(replace(node, args=args, kwargs=kwargs, formula=formula))
    graph = optimize(replace(subgraph.body, nodes=tuple(nodes)))
    body = Body(graph, choose(graph.nodes, unwatched))
    if not _suits_a_subroutine(subgraph, body):
        raise MustInlineError
    return body


def _suits_a_subroutine(subgraph: Subgraph, body: Body) -> bool:
    copied = [*subgraph.moving, *subgraph.results]
    in_python = [node for node, choice in body.pairs if choice.left_to_torch]
    runs_python = in_python or any(step.kernel is call_python for each in body.choices for step in each.steps)
    return (
        sum(math.prod(root.layout.shape) * root.layout.dtype.itemsize for root in copied) <= _MAX_COPIED_BYTES
        and all(root.layout.nbytes <= _MAX_MOVING_BYTES and root.layout.is_addressable for root in copied)
        and all(root.layout.is_compact for root in subgraph.moving & body.tensors)
        and not any(Symbol in map(type, node.operands) for node in in_python)
        and all(subgraph.moving.isdisjoint(set(may_write(node)) - body.written) for node in in_python)
        and not (runs_python and subgraph.moving & body.written)  # copying back would undo another thread's write
        and not any(type(node.op) is JitCall and node.op.savers for node in body.graph.nodes)
    )


def _for_many_sizes(plan: PlanBuilder, operands: dict[int, Any]) -> Choice:
    try:
        program = plan.build(cast(Returned, plan.call.op.lower(plan)))
    except UnsupportedError as error:
        return Choice(left_to_torch=str(error))
    return Choice(program, operands, threads=plan.threads * plan.depends_on_threads, serial_share=plan.serial_share)


def _builder_for(call: KernelCall, program: Program, node: Node) -> PlanBuilder:
    """Return a builder for a call that has `Size`s, given its program for the sizes that were recorded."""

    def described(operand: Any, known: Any) -> object:
        if isinstance(operand, View | Form):
            return known.view(operand.layout.shape, operand.layout.strides)
        if isinstance(operand, tuple | list):
            return type(known)(map(described, operand, known))
        return operand if type(operand) is Size and type(known) is int else known

    given = map(described, (*call.args, *call.kwargs.values()), program.arguments.values())
    args = tuple(itertools.islice(given, len(call.args)))
    kwargs = dict(zip(call.kwargs, given, strict=False))
    tensors = tuple(each for each in leaves((args, kwargs)) if isinstance(each, Buffer))
    op = cast(OpDispatcher, call.dispatcher).op
    layouts = (each.layout for each in node.results if each)
    return PlanBuilder(Call(op, args, kwargs, tensors, program.argument_end, 0), layouts)


def _described(operand: object, slot: int) -> object:
    if type(operand) is View:
        return Buffer(*operand.layout, slot)
    value = operand.example if type(operand) is Symbol else operand
    # The planner has seen to it that a part's numbers fit.
    return NumberArgument(type(value), FITS_ANY, slot) if isinstance(value, Real) else value


def _group_program(
    rule: Any, result: Layout, operands: tuple[object, ...], names: tuple[str, ...], serial_share: float | None
) -> Program:
    args = operands[: len(operands) - len(names)]
    kwargs = dict(zip(names[::-1], operands[::-1], strict=False))
    plan = PlanBuilder(Call(cast(Op, rule), operands, {}, (), FIRST_ARGUMENT + len(operands), 0), [result])
    plan.serial_share = serial_share
    rule(plan, out := plan.result(recorded(result).new_tensor()), *args, **kwargs)
    return plan.build(out)
