"""Runs a routine's plans from Python, through torch's public addresses, where the entry cannot be used.

That costs some microseconds for each tensor: too much for one op, but far less than a routine's torch version.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from smallops.dispatch import decisions, thresholds
from smallops.dispatch.assembler import Made, Plan
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.decisions import Decision
from smallops.dispatch.description import Description
from smallops.dispatch.op import Op
from smallops.dispatch.planner import make_plan
from smallops.dispatch.signature import Call
from smallops.dispatch.values import Buffer, GeneratorArgument, UnsupportedError
from smallops.native.abi import plan as native
from smallops.native.abi import tags
from smallops.native.abi.probe import DTYPES
from smallops.native.compiler.structs import WORD, joined

_MAX_PLANS = 512
_SLOT_WORDS, _DATA = native.Slot.nbytes // WORD, native.Slot.fields["data"].offset // WORD
_Step = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)

_plans: dict[tuple[object, ...], tuple[Plan, "_Program"]] = {}
thresholds.listeners.append(_plans.clear)


class _Frame:
    def __init__(self, description: Description, slot_count: int) -> None:
        self.objects: dict[int, Any] = dict(description.objects)
        self.slots = (ctypes.c_int64 * (slot_count * _SLOT_WORDS))()
        for slot, (start, _) in description.spans.items():
            self.point(slot, start)

    def point(self, slot: int, address: int) -> None:
        self.slots[slot * _SLOT_WORDS + _DATA] = address

    def read(self, element: Buffer) -> Any:
        address = self.slots[element.slot * _SLOT_WORDS + _DATA] + element.offset
        return np.frombuffer(ctypes.string_at(address, element.dtype.itemsize), DTYPES[element.dtype]).item()


class _Program(PlanBuilder):
    """A plan whose kernels are the usual ones, and whose objects are made by Python."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._makers: dict[int, tuple[int, Callable[[_Frame], Any]]] = {}  # by step

    def _made_by(self, maker: Callable[[_Frame], Any]) -> Made:
        made = Made(self.new_slot())
        self._makers[len(self._steps)] = made.slot, maker
        self._steps.append(native.PackedStep.pack())
        return made

    def _allocate(self, layout: Buffer, array: bool) -> Made:
        def allocate(frame: _Frame) -> Any:
            tensor = torch.empty(layout.shape, dtype=layout.dtype)
            frame.point(made.slot, tensor.data_ptr())
            return tensor.numpy() if array else tensor

        made = self._made_by(allocate)
        return made

    def boxed(self, element: Buffer) -> Made:
        return self._made_by(lambda frame: frame.read(element))

    def call_python(self, function: Callable[..., Any], *values: Buffer | GeneratorArgument | Made) -> Made:
        return self._made_by(lambda frame: function(*(frame.objects[value.slot] for value in values)))

    def _slot_of(self, returned: Any) -> int:
        if isinstance(returned, tuple):
            return self.call_python(lambda *items: items, *returned).slot
        return (returned or self._made_by(lambda _: None)).slot

    @functools.cached_property
    def _memory(self) -> list[Any]:
        return [(ctypes.c_int64 * len(words))(*words) for words in (joined(self._arguments), self._constants)]

    def execute(self, description: Description, returned_slot: int, dry: bool) -> tuple[int, Any]:
        """Return a verdict as the entry would, and the result."""
        for first, second, may_coincide in self._separations:
            (start, end), (other_start, other_end) = (description.spans.get(each, (0, 0)) for each in (first, second))
            if start < other_end and other_start < end and not (may_coincide and start == other_start):
                return tags.OVERLAP, None
        frame, scratch = _Frame(description, self._next_slot()), torch.empty(self._scratch_size, dtype=torch.uint8)
        arguments, constants = map(ctypes.addressof, self._memory)
        frame.point(native.SCRATCH_SLOT, scratch.data_ptr())
        frame.point(native.PLAN_SLOT, constants)
        for place, (kernel, first) in enumerate(self._steps[: self._harmless_steps if dry else None]):
            if place in self._makers:
                slot, maker = self._makers[place]
                frame.objects[slot] = maker(frame)
            elif _Step(kernel)(arguments + first * native.Argument.nbytes, frame.slots) != native.DONE:
                return native.DECLINED, None
        for slot, bumps in () if dry else self._writes:
            torch.autograd.graph.increment_version([frame.objects[slot]] * bumps)
        return native.DONE, frame.objects.get(returned_slot)


def attempt(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], dry: bool = False) -> tuple[Decision, Any]:
    """Make a call natively if that can be done. If the route is torch, nothing has happened."""
    try:
        description = Description(op, args, kwargs)
    except UnsupportedError as reason:
        return Decision("torch", str(reason)), None
    found = _plans.get(description.key)
    if found is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        program = _Program(description.call())
        found = _plans[description.key] = make_plan(program, []), program
    plan, program = found
    if plan.route == "torch":
        return decisions.decide(plan, tags.PLANNED_FOR_TORCH), None
    verdict, result = program.execute(description, plan.returned_slot, dry)
    return decisions.decide(plan, verdict), result
