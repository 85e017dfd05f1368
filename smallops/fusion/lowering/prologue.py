"""The steps that come first, and that find out whether the plan holds for a call. If not, the next is tried."""

import types
from collections.abc import Collection
from typing import Protocol

import numpy as np

from smallops.dispatch.program import CHANGED_DURING_CALL, FRAME, Held, ProgramBuilder
from smallops.fusion.graph.forms import form_of
from smallops.fusion.graph.ir import Input, Layout, Variable
from smallops.fusion.lowering.memory import Memory
from smallops.native.abi import tags
from smallops.native.abi.probe import DTYPE_CODES
from smallops.native.compiler.structs import WORD, joined
from smallops.native.runtime import guards, replay

_GRAD = "grad"  # it lives as long as this module, so a plan can have its address
_CELL_CONTENTS = types.CellType.__basicsize__ - WORD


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


def bind_variables(builder: ProgramBuilder, variables: Collection[Variable], function: object) -> None:
    """They come before the guards, which treat them as arguments."""
    _bind(builder, list(map(_binding_of_variable, variables)), function)


def bind_inputs(builder: ProgramBuilder, inputs: Collection[Input], memory: Memory, function: object) -> None:
    """Find the inputs that have no slot yet, and check them as the entry of `function` would."""
    _bind(builder, [_binding_of(root, memory) for root in inputs if not root.argument], function)


def _bind(builder: ProgramBuilder, bindings: list[list[int]], function: object) -> None:
    if bindings:
        builder.run(replay.bind, FRAME, Held(function), joined(bindings), len(bindings))


def check_apart(builder: ProgramBuilder, pairs: Collection[tuple[int, int]]) -> None:
    if pairs:
        builder.run(replay.check_apart, FRAME, [slot for pair in pairs for slot in pair], len(pairs))


def check_versions(builder: ProgramBuilder, pairs: Collection[tuple[Input, Input, bool]], memory: Memory) -> None:
    if pairs:
        words = [
            word for a, b, are_shared in pairs for word in (memory.homes[a].slot, memory.homes[b].slot, are_shared)
        ]
        builder.run(replay.check_versions, FRAME, words, len(pairs))


def binding(layout: Layout, **fields: int) -> list[int]:
    dtype, shape, strides = layout
    return replay.Binding.pack(dtype=DTYPE_CODES[dtype], rank=len(shape), sizes=shape, strides=strides, **fields)


def _binding_of(root: Input, memory: Memory) -> list[int]:
    if root.is_array:
        return replay.Binding.pack(
            kind=replay.HOLDER, holder=id(root.holder), type=id(np.ndarray), **form_of(root.holder)
        )
    flags = tags.INFERENCE * root.inference | tags.GRAD * root.requires_grad
    tag = tags.tag(tags.TENSOR, DTYPE_CODES[root.layout.dtype], flags, len(root.layout.shape))
    if root.gradient_of:
        owner = memory.homes[root.gradient_of].slot
        return binding(root.layout, kind=guards.ATTRIBUTE, slot=owner, key=id(_GRAD), tag=tag)
    return binding(root.layout, kind=replay.HOLDER, holder=id(root.holder), tag=tag)


def _binding_of_variable(variable: Variable) -> list[int]:
    *_, kind, holder, key, python_type, form = variable
    where = {"slot": holder} if kind == replay.TUPLE_ITEM else {"holder": id(holder), "key": id(key)}
    position = _CELL_CONTENTS if kind == guards.FIELD else key if kind in (guards.ITEM, replay.TUPLE_ITEM) else 0
    return replay.Binding.pack(kind=kind, position=position, type=id(python_type), **where, **form)
