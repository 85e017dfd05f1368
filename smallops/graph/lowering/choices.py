"""Chooses for each of a graph's nodes whether a kernel or torch runs it."""

import functools
import itertools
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
from smallops.graph.ir import Form, Layout, Node, Symbol, View, assert_true, put_window, take_window
from smallops.graph.kernel_choice import NO_KERNEL, KernelCall, kernel_call
from smallops.native.abi.plan import FIRST_ARGUMENT
from smallops.native.abi.tags import FITS_ANY


class Choice(NamedTuple):
    """How a node is run: by an op's program, by torch, or, if neither is given, by steps that `NodeLowering` adds."""

    program: Program | None = None
    operands: dict[int, object] = {}  # noqa: RUF012 - by the program's slots
    length: int = 0  # of a shape-polymorphic program's tensors
    left_to_torch: str = ""  # the reason
    threads: int = 0  # torch's thread count, if the choice of a program depends on it
    serial_share: float | None = None  # as in `PlanBuilder`
    may_fail_midway: bool = False  # if not, its native steps decline before they have any effect

    @property
    def checks_first(self) -> bool:
        return not (self.left_to_torch or self.may_fail_midway)

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.program.steps if self.program else ()

    def native_numbers(self) -> list[int]:
        """Return the places of the symbolic numbers that the program reads."""
        symbols = ((slot, each) for slot, each in self.operands.items() if type(each) is Symbol)
        return [each.place for slot, each in symbols if not self.program or self.program.reads_number(slot)]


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

    def for_node(node: Node) -> Choice:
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
            return Choice(operands=dict(enumerate(node.operands)), may_fail_midway=True)
        if node.left_to_torch or node.only_allocates or node.op is assert_true or node.tells_python:
            return Choice(left_to_torch=node.left_to_torch)
        if not (call := kernel_call(node.op, node.args, node.kwargs)):
            return Choice(left_to_torch=NO_KERNEL)
        decision = mapped(example, call).ask(call.dispatcher.planning, unwatched)
        if not (decision.plan and decision.plan.program):
            return Choice(left_to_torch=decision.reason)
        operands = by_slot(call.args, call.kwargs)
        plan = decision.plan
        if node.varies:
            return _for_many_sizes(_builder_for(call, decision.plan.program, node), operands)
        length = max((each.layout.extent for each in operands.values() if isinstance(each, View | Form)), default=0)
        op = cast(OpDispatcher, call.dispatcher).op
        share = thresholds.serial_share(op, plan.dtype, plan.work or length) if plan.dtype else None
        return Choice(plan.program, operands, length, threads=plan.layout.threads, serial_share=share)

    return list(map(for_node, nodes))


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
