"""The steps that come first, and that find out whether the plan holds for a call. If not, the next is tried."""

from collections.abc import Collection
from typing import Protocol

from smallops.dispatch.program import CHANGED_DURING_CALL, FRAME, Held, Made, Objects, ProgramBuilder
from smallops.fusion.graph.arithmetic import Arithmetic
from smallops.fusion.graph.ir import Input, Layout
from smallops.fusion.lowering.memory import Memory
from smallops.native.abi import tags
from smallops.native.abi.probe import DTYPE_CODES
from smallops.native.compiler.structs import joined
from smallops.native.runtime import guards, replay, steps

_GRAD = "grad"  # it lives as long as this module, so a plan can have its address


class PackedGuards(Protocol):
    """The guards of Python's state, as `native.runtime.guards` reads them."""

    @property
    def has_calls(self) -> bool: ...
    @property
    def location(self) -> tuple[int, int]: ...


def check_guards(builder: ProgramBuilder, packed: PackedGuards) -> None:
    if packed.has_calls:
        builder.run(guards.check_with_calls, FRAME, *packed.location, CHANGED_DURING_CALL)
    else:
        builder.run(guards.check, FRAME, *packed.location)


def work_out_numbers(builder: ProgramBuilder, arithmetic: Arithmetic, memory: Memory) -> None:
    if memory.numbers:
        evaluate, target = Held(arithmetic.evaluator(memory.native_numbers)), Made(memory.numbers)
        inputs = tuple(map(Made, arithmetic.inputs.values()))
        builder.run(steps.call_python, FRAME, target, evaluate, len(inputs), Objects(inputs), CHANGED_DURING_CALL)
        builder.run(replay.use_numbers, FRAME, target)


def bind_inputs(builder: ProgramBuilder, inputs: Collection[Input], function: object) -> None:
    """Find the inputs that are no arguments, and check them as the entry of `function` would."""
    if found := [root for root in inputs if not root.argument]:
        builder.run(replay.bind, FRAME, Held(function), joined(map(_binding_of, found)), len(found))


def check_apart(builder: ProgramBuilder, pairs: Collection[tuple[int, int]]) -> None:
    if pairs:
        builder.run(replay.check_apart, FRAME, [slot for pair in pairs for slot in pair], len(pairs))


def binding(layout: Layout, **fields: int) -> list[int]:
    dtype, shape, strides = layout
    return replay.Binding.pack(dtype=DTYPE_CODES[dtype], rank=len(shape), sizes=shape, strides=strides, **fields)


def _binding_of(root: Input) -> list[int]:
    flags = tags.INFERENCE * root.inference | tags.GRAD * root.requires_grad
    tag = tags.tag(tags.TENSOR, DTYPE_CODES[root.layout.dtype], flags, len(root.layout.shape))
    return binding(root.layout, holder=id(root.holder), attribute=id(_GRAD) * root.is_gradient, tag=tag)
