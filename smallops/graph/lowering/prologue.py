"""A plan's first steps, which check that it holds for a call. If it does not, the entry tries the next plan."""

import types
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from smallops.compiler.structs import WORD, joined
from smallops.dispatch.program import CHANGED_DURING_CALL, FRAME, Held, Made, Objects, ProgramBuilder, Step
from smallops.dispatch.values import UnsupportedError
from smallops.graph.forms import form_of
from smallops.graph.ir import Graph, Input, Layout, Variable
from smallops.graph.lowering.arithmetic import NumberLowering
from smallops.graph.lowering.memory import Memory
from smallops.graph.references import resolved
from smallops.native.abi import tags
from smallops.native.abi.plan import FIRST_ARGUMENT
from smallops.native.abi.probe import DTYPE_CODES
from smallops.native.runtime import guards, replay, steps

GRAD = "grad"  # it lives as long as this module, so a plan can have its address
_CELL_CONTENTS = types.CellType.__basicsize__ - WORD


class Guard(Protocol):
    """A guard on a location in Python's state. Its holder, key and expected value are `Reference`s."""

    @property
    def kind(self) -> int: ...
    @property
    def holder(self) -> Any: ...
    @property
    def key(self) -> Any: ...
    @property
    def position(self) -> int: ...
    @property
    def expected(self) -> Any: ...


class PackedGuards(Protocol):
    """A recording's guards, as `native.runtime.guards` reads them."""

    @property
    def phases(self) -> tuple[tuple[int, int, int], ...]: ...
    def __iter__(self) -> Iterator[Guard]: ...


def hold_arguments(builder: ProgramBuilder) -> Step:
    """Return a step that keeps the arguments alive. An effect or another thread may take one out of its list."""
    slots = Objects(tuple(map(Made, range(FIRST_ARGUMENT, builder.argument_end))))
    return Step.of(steps.pack, (Held(tuple), len(slots.items), slots), builder.new_slot(unused=True))


def check_call(
    builder: ProgramBuilder, graph: Graph, packed: PackedGuards, memory: Memory, numbers: NumberLowering, handle: object
) -> None:
    """Add the steps that check the guards, put the plan's objects in slots, and do the first stage of arithmetic.

    No Python may run until the last object is in its slot. Inputs are checked as arguments of `handle` would be.
    """
    numbers.hold_references(memory)
    of_state, of_arguments, calls = packed.phases
    builder.run(guards.check, FRAME, *of_state)
    _bind(builder, list(map(_binding_of_variable, graph.variables)), handle)
    if of_arguments[-1]:  # variables count as arguments
        builder.run(guards.check, FRAME, *of_arguments)
    _bind(builder, [_binding_of(root, memory) for root in graph.inputs if not root.argument], handle)
    if pairs := [[made.slot, reference.cell] for reference, made in memory.held.items()]:
        builder.run(replay.hold_found, FRAME, joined(pairs), len(pairs))
    if calls[-1]:
        builder.run(guards.check_calls, FRAME, *calls, CHANGED_DURING_CALL)
    numbers.begin()


def _bind(builder: ProgramBuilder, bindings: list[list[int]], handle: object) -> None:
    if bindings:
        builder.run(replay.bind, FRAME, Held(handle), joined(bindings), len(bindings))


def binding(layout: Layout, **fields: int) -> list[int]:
    dtype, shape, strides = layout
    return replay.Binding.pack(dtype=DTYPE_CODES[dtype], rank=len(shape), sizes=shape, strides=strides, **fields)


def _binding_of(root: Input, memory: Memory) -> list[int]:
    cell = root.holder.cell if root.holder else 0
    if root.is_array:
        if (array := resolved(root.holder)) is None:
            raise UnsupportedError("an array that it has used is gone")
        return replay.Binding.pack(kind=replay.HOLDER, holder=cell, type=id(np.ndarray), **form_of(array))
    flags = tags.INFERENCE * root.inference | tags.GRAD * root.requires_grad
    tag = tags.tag(tags.TENSOR, DTYPE_CODES[root.layout.dtype], flags, len(root.layout.shape))
    if root.gradient_of:
        owner = memory.homes[root.gradient_of].slot
        return binding(root.layout, kind=guards.ATTRIBUTE, slot=owner, key=id(GRAD), tag=tag)
    return binding(root.layout, kind=replay.HOLDER, holder=cell, tag=tag)


def _binding_of_variable(variable: Variable) -> list[int]:
    *_, kind, holder, key, python_type, form = variable
    where = {"slot": holder} if kind == replay.TUPLE_ITEM else {"holder": holder.cell}
    return replay.Binding.pack(type=id(python_type), **where, **location_fields(kind, key), **form)


def location_fields(kind: int, key: Any) -> dict[str, int]:
    """Return the fields of a `Binding` that say where in its holder an object is."""
    position = _CELL_CONTENTS if kind == guards.FIELD else key if kind in (guards.ITEM, replay.TUPLE_ITEM) else 0
    return {"kind": kind, "key": id(key), "position": position}
