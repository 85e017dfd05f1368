"""The steps that only a recording has: finding its tensors, and handling them whole."""

from typing import Annotated, Any

from smallops.native.abi import cpython
from smallops.native.abi.cpython import PyBytes, PyObject, PyTuple, hold
from smallops.native.abi.function import Function
from smallops.native.abi.libtorch import MAX_RANK, PyTensor, TensorImpl
from smallops.native.abi.plan import DECLINED, DONE, FAILED, STALE, Frame
from smallops.native.abi.state import STATE
from smallops.native.compiler.structs import Inline, Object, Pointer, Struct
from smallops.native.runtime import steps
from smallops.native.runtime.arguments import locate, read_tensor


class Binding(Struct):
    """A tensor that is not among the arguments, and the form that it must have."""

    holder: Object
    attribute: Object  # null if the holder is the tensor
    tag: int
    dtype: int
    rank: int
    sizes: Annotated[Pointer[int], Inline(MAX_RANK)]
    strides: Annotated[Pointer[int], Inline(MAX_RANK)]


def bind(frame: Frame, function: int, bindings: Pointer[Any], count: int) -> int:
    """Add tensors to the arguments."""
    for index in range(count):
        binding, slot = Binding(bindings.address + index * BINDING_BYTES), frame.slots[frame.argument_end]
        if binding.attribute:
            slot.object = cpython.get_attribute(binding.holder, binding.attribute)
            if not slot.object:
                return FAILED
        else:
            slot.object = binding.holder
            hold(slot.object)
        kind = PyObject(slot.object).type
        if kind != STATE.tensor_type and kind != STATE.parameter_type:
            return STALE
        if read_tensor(Function(function), slot, 0) != binding.tag or not _has_form(slot.impl, binding):
            return STALE
        frame.argument_end += 1
    return DONE


def _has_form(impl: TensorImpl, form: Binding) -> bool:
    same = impl.rank == form.rank and impl.dtype == form.dtype
    for dim in range(form.rank):
        same &= (impl.sizes[dim] == form.sizes[dim]) & (impl.strides[dim] == form.strides[dim])
    return same


def check_apart(frame: Frame, pairs: Pointer[int], count: int) -> int:
    for index in range(count):
        first, second = frame.slots[pairs[2 * index]], frame.slots[pairs[2 * index + 1]]
        if first.data < second.end and second.data < first.end:
            return STALE
    return DONE


def use_numbers(frame: Frame, source: int) -> int:
    """Point a slot at the `NumberForms` that are the first item of its tuple. None means that they will not do."""
    slot = frame.slots[source]
    if slot.object == STATE.none:
        return STALE
    slot.data = PyBytes(PyTuple(slot.object).items[0]).content.address
    return DONE


def adopt(frame: Frame, target: int, source: int, place: int, form: Pointer[Any], addressed: int) -> int:
    """Put one of the tensors that a Python step returned in a slot. Decline if it is not of the recorded form."""
    slot = frame.slots[target]
    slot.object = PyTuple(frame.slots[source].object).items[place]
    hold(slot.object)
    if not addressed:
        return DONE
    if PyObject(slot.object).type != STATE.tensor_type:
        return DECLINED
    slot.impl = PyTensor(slot.object).impl
    return DONE if _has_form(slot.impl, Binding(form.address)) and locate(slot) == 0 else DECLINED


def put_object(frame: Frame, target: int, item: Object) -> None:
    hold(item)
    frame.slots[target].object = item


def set_attribute(frame: Frame, holder: Object, name: Object, source: int) -> int:
    return FAILED if cpython.set_attribute(holder, name, frame.slots[source].object) else DONE


def require_true(flag: Pointer[bool]) -> int:
    return DONE if flag[0] else DECLINED


def decline_if_none(frame: Frame, source: int) -> int:
    return DECLINED if frame.slots[source].object == STATE.none else DONE


def decline() -> int:
    return DECLINED


def fallback(frame: Frame, target: int, function: Object, slots: Pointer[int], errors: Object) -> int:
    """Call a function with the frame's address, through the one slot in `slots`. Decline unless it returns True."""
    status = steps.box_address(frame, slots[0], frame)
    if status == DONE:
        status = steps.call_python(frame, target, function, 1, slots, errors)
    if status == DONE and not cpython.is_true(frame.slots[target].object):
        status = DECLINED
    for slot in (slots[0], target):
        cpython.decref(frame.slots[slot].object)
        frame.slots[slot].object = 0
    return status


BINDING_BYTES = Binding.nbytes
