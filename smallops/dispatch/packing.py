"""Lays out a program as the words that the entry reads."""

import array
import functools
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from smallops.compiler.structs import WORD, joined
from smallops.dispatch.long_steps import wrap_long_steps
from smallops.dispatch.obstacles import Code
from smallops.dispatch.program import FRAME, Held, Made, NewTensor, Objects, Operand, Program, RunTime, Step
from smallops.dispatch.sizes import Domain, Size, recorded
from smallops.dispatch.values import Buffer
from smallops.native.abi import plan as native
from smallops.native.abi.cpython import PyBytes
from smallops.native.abi.probe import DTYPE_CODES

_SLOT_BYTES = native.Slot.nbytes
_SLOT_DATA = native.Slot.fields["data"].offset


class Plan(bytes):
    """The bytes of a `PackedPlan`, and what Python needs to know about it."""

    route: str
    reason: str
    objects: list[object]  # kept alive here, since the words hold their addresses
    stands_in = False  # whether it is for one of torch's own functions
    domain: Domain | None = None  # the sizes that it serves, if more than one
    work = 0  # the amount of work, or 0 if the plan serves many shapes
    dtype: torch.dtype | None = None  # the dtype by which its threshold was looked up
    program: Program | None = None  # kept only if it is to be inlined into a recording
    recording: object = None  # the recording behind it, if it is a fused function's
    code: Code | None = None  # why a fused function runs as written

    @property
    def layout(self) -> native.PackedPlan:
        return native.PackedPlan(PyBytes(id(self)).content.address)

    @functools.cached_property
    def signature(self) -> list[int]:
        return self.layout.signature.read(self.layout.signature_length)


class PackedOperands:
    """The words of some steps' operands, and of the constants that those point to.

    Attributes:
        starts: Each step, with the index of its first argument.
    """

    def __init__(self, steps: Iterable[Step], constants: Iterable[int]) -> None:
        self.arguments: list[int] = []
        self.constants = list(constants)
        self.objects: list[object] = []
        self._tables: dict[tuple[int, ...], int] = {}
        self.starts = [(step, self.add(step)) for step in steps]

    def add(self, step: Step) -> int:
        """Add a step's operands, and return the index of its first argument."""
        first = len(self.arguments) * WORD // native.StepArgument.nbytes
        self._add_arguments((FRAME, step.target, *step.operands) if step.target else step.operands)
        return first

    def _add_arguments(self, operands: tuple[Operand, ...]) -> None:
        for each in operands:
            if isinstance(each, tuple):
                self._add_arguments(each)
            else:
                slot, offset = (native.ZERO_SLOT, each) if type(each) is int else self._word(each)
                self.arguments += slot * _SLOT_BYTES + _SLOT_DATA, offset  # `StepArgument.pack` is too slow

    def _word(self, operand: Operand) -> tuple[int, int]:
        """Return a slot, and what to add to its data."""
        match operand:
            case Buffer():
                return operand.slot, operand.offset
            case list():
                return self._table(operand)
            case RunTime():
                return operand.slot, 0
            case Made():
                return native.ZERO_SLOT, operand.slot
            case Held():
                self.objects.append(operand.item)
                return native.ZERO_SLOT, id(operand.item)
            case Objects():
                return self._table([each.slot for each in operand.items])
            case NewTensor():
                return self._table(_result(operand))
            case float():
                return native.ZERO_SLOT, struct.unpack("q", struct.pack("d", operand))[0]
        assert not isinstance(operand, tuple)
        return native.ZERO_SLOT, operand

    def _table(self, words: list[int]) -> tuple[int, int]:
        if (key := tuple(words)) not in self._tables:
            self._tables[key] = len(self.constants) * WORD
            self.constants += words
        return native.PLAN_SLOT, self._tables[key]


def pack(
    program: Program | None,
    signature: list[int],
    route: str,
    reason: str,
    domain: Domain | None = None,
    /,
    **scope: int,
) -> Plan:
    """Return a plan. Without a program, it sends the calls to torch. With a `domain`, it may have `Size`s.

    `scope` has the fields of `PackedPlan` that say which calls of the signature it serves, and what it saves them.
    """
    fields: dict[str, int | list[int]] = {"signature_length": len(signature), "signature": signature, **scope}
    objects = []
    if program:
        packed = PackedOperands(filter(None, (*program.steps, program.fallback)), program.constants)
        objects = packed.objects
        steps = [[step.load(), first] for step, first in packed.starts]
        wrap_long_steps(program, steps, lambda step: [step.load(), packed.add(step)])
        fields |= {
            "returned_slot": program.returned_slot,
            "object_count": program.slot_end - program.argument_end,
            "result_count": len(program.results),
            "results": joined(map(_result, program.results)),
            "scratch_size": program.scratch_size,
            "step_count": len(program.steps),
            "has_fallback": program.fallback is not None,
            "harmless_step_count": program.harmless,
            "steps": joined(steps),
            "arguments": packed.arguments,
            "separation_count": len(program.separations),
            "separations": joined(native.PackedSeparation.pack(**each._asdict()) for each in program.separations),
            "write_count": len(program.writes),
            "writes": joined(native.Write.pack(slot=slot, version_bumps=bumps) for slot, bumps in program.writes),
            "constants": packed.constants,
        }
    plan = _for_many_sizes(fields, domain) if domain else Plan(array.array("q", native.PackedPlan.pack(**fields)))
    plan.route = route
    plan.reason = reason
    plan.objects = objects
    return plan


def _for_many_sizes(fields: dict[str, Any], domain: Domain) -> Plan:
    """Pack a plan for many sizes, with a table from which the entry fills in the words that follow the size."""
    words: list[Any] = native.PackedPlan.pack(**fields)
    rows = {each: row for row, each in enumerate(dict.fromkeys(each for each in words if type(each) is Size))}
    fields = fields | {
        "size_index": next((at for at, each in enumerate(fields["signature"]) if hash(each) == hash(domain.size)), 0),
        "least_size": domain.values[0],
        "size_count": len(domain.values),
        "column": domain.example,
        "blank_count": sum(type(each) is Size for each in words),
        "blanks": joined([index, rows[each]] for index, each in enumerate(words) if type(each) is Size),
        "serves": domain.serves.astype(int).tolist(),
        "table": np.stack([each.table for each in rows], 1).ravel().tolist(),
        "row_count": len(rows),
    }
    assert fields["size_index"] or not fields.get("result_count"), "results are made before a variable's size is known"
    plan = Plan(array.array("q", recorded(native.PackedPlan.pack(**fields))))
    plan.domain = domain
    layout = plan.layout
    domain.current = lambda: layout.column  # only while the plan runs
    plan.signature = recorded(fields["signature"])
    return plan


def _result(new: NewTensor) -> list[int]:
    buffer = new.buffer
    layout = {"rank": buffer.rank, "numel": buffer.numel, "sizes": buffer.shape, "strides": buffer.strides}
    return native.Result.pack(
        polymorphic=new.polymorphic,
        is_pooled=new.is_pooled,
        version=new.version,
        dtype=DTYPE_CODES[buffer.dtype],
        **layout,
    )
