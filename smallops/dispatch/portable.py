"""Runs a routine's programs from Python, through torch's public addresses, where the entry cannot be used.

That costs some microseconds for each tensor: too much for one op, but far less than a routine's definition.
"""

import functools
from typing import Any

import numpy as np
import torch

from smallops.compiler.structs import WORD
from smallops.dispatch import thresholds
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.decisions import Decision, Reason
from smallops.dispatch.description import Description
from smallops.dispatch.freezing import is_frozen
from smallops.dispatch.op import Op
from smallops.dispatch.packing import PackedOperands
from smallops.dispatch.planner import make_program
from smallops.dispatch.program import Held, NewTensor, Objects, Program, Step
from smallops.dispatch.trees import Args, Kwargs
from smallops.dispatch.values import Buffer, UnsupportedError
from smallops.native.abi import plan as native
from smallops.native.abi import raw
from smallops.native.abi.probe import DTYPES
from smallops.native.runtime import steps

_MAX_PLANS = 512
_SLOT_WORDS = native.Slot.nbytes // WORD
_DATA = native.Slot.fields["data"].offset // WORD


class _Runner:
    """Calls a program's kernels as the entry would, except those that make Python objects."""

    def __init__(self, program: Program) -> None:
        packed = PackedOperands((step for step in program.steps if not step.target), program.constants)
        self._program = program
        self._memory = [np.array(each, np.int64) for each in (packed.arguments, packed.constants)]
        arguments, self._constants = (each.ctypes.data for each in self._memory)
        kernels = (
            functools.partial(raw.routine_at(step.load(), 2), arguments + first * native.StepArgument.nbytes)
            for step, first in packed.starts
        )
        self._steps = [(step, None if step.target else next(kernels)) for step in program.steps]

    def run(self, call: Description, dry: bool) -> tuple[Reason | None, object]:
        """Return the reason why torch must get the call after all, or None and the result."""
        program = self._program
        objects = dict(call.objects)
        for first, second, may_coincide in program.separations:
            (start, end), (other_start, other_end) = (call.spans.get(each, (0, 0)) for each in (first, second))
            if start < other_end and other_start < end and not (may_coincide and start == other_start):
                return Reason.OVERLAP, None
        slots = (raw.Word * (program.slot_end * _SLOT_WORDS))()
        scratch = torch.empty(program.scratch_size, dtype=torch.uint8, device="cpu")
        slots[native.SCRATCH_SLOT * _SLOT_WORDS + _DATA] = scratch.data_ptr()
        slots[native.PLAN_SLOT * _SLOT_WORDS + _DATA] = self._constants
        for slot, (start, _) in call.spans.items():
            slots[slot * _SLOT_WORDS + _DATA] = start
        for step, kernel in self._steps[: program.harmless if dry else None]:
            if kernel is None:
                objects[step.target] = _make(step, objects, slots)
            elif kernel(slots) != native.DONE:
                return Reason.DECLINED, None
        for slot, bumps in () if dry else program.writes:
            torch.autograd.graph.increment_version([objects[slot]] * bumps)
        return None, objects.get(program.returned_slot)


def _make(step: Step, objects: dict[int, object], slots: Any) -> object:
    """Make the Python object that a step's kernel would make in native mode."""
    match step.kernel, *step.operands:
        case steps.new_tensor, NewTensor(buffer):
            tensor = torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu")
            slots[step.target * _SLOT_WORDS + _DATA] = tensor.data_ptr()
            return tensor
        case steps.new_array, Held(empty), Held(tuple(layout)) if callable(empty):
            array = empty(*layout)
            slots[step.target * _SLOT_WORDS + _DATA] = array.__array_interface__["data"][0]
            return array
        case steps.call_python, Held(function), _, Objects(given), _ if callable(function):
            return function(*(objects[each.slot] for each in given))
        case steps.pack, _, _, Objects(given):
            return tuple(objects[each.slot] for each in given)
        case steps.box_bool | steps.box_integer | steps.box_float, Buffer() as element:
            address = slots[element.slot * _SLOT_WORDS + _DATA] + element.offset
            return np.frombuffer(raw.read_bytes(address, element.dtype.itemsize), DTYPES[element.dtype]).item()
    assert step.kernel is steps.none
    return None


_plans: dict[tuple[object, ...], tuple[Decision, _Runner | None]] = {}
thresholds.listeners.append(_plans.clear)


def attempt(op: Op, args: Args, kwargs: Kwargs, dry: bool) -> tuple[Decision, object]:
    """Make a call natively if that can be done. If the route is torch, nothing has happened."""
    try:
        call = Description(op, args, kwargs)
    except UnsupportedError as reason:
        return Decision("torch", str(reason)), None
    found = _plans.get(call.key)
    if found is None and is_frozen():
        return Decision.refusal(Reason.FROZEN), None
    if found is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        runner = make_program(builder := PlanBuilder(call.call()), _Runner)
        found = _plans[call.key] = Decision(builder.route, builder.reason), runner
    decision, runner = found
    refusal, result = runner.run(call, dry) if runner else (None, None)
    return (Decision.refusal(refusal) if refusal else decision), result
