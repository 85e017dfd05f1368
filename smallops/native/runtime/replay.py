"""The steps that only a recording has: finding and checking its inputs, and taking results from Python steps."""

from typing import Annotated, Any

from smallops.compiler.primitives import out_of_line, scalar_loops
from smallops.compiler.structs import Inline, Object, Pointer, Struct, UInt8
from smallops.native.abi import cpython, tags
from smallops.native.abi.cpython import PyList, PyObject, PyTuple, hold
from smallops.native.abi.function import Function
from smallops.native.abi.libtorch import MAX_RANK, PyTensor, TensorImpl
from smallops.native.abi.plan import DECLINED, DONE, STALE, Frame, PackedPlan, Slot
from smallops.native.abi.state import STATE
from smallops.native.runtime import guards, steps
from smallops.native.runtime.arguments import locate, read_other, read_tensor
from smallops.native.runtime.memory import Word, copy_run
from smallops.native.runtime.resizing import resize
from smallops.native.runtime.signature import is_tensor

# Kinds of binding, besides `guards.FIELD`, `LOOKUP`, `ITEM` and `ATTRIBUTE`: the holder itself, or a tuple's item.
HOLDER, TUPLE_ITEM = -1, -2


class Binding(Struct):
    """An object that is not among the arguments: where it is, and the form that it must have."""

    kind: int
    holder: Pointer[Object]  # its word in a `guards.Table`, or null for the object in `slot`
    slot: int
    key: Object
    position: int
    type: Object  # null for a tensor or a parameter
    tag: int
    dtype: int
    rank: int  # or a tuple's length
    resizing_dim: int  # one more than the dimension whose size the plan follows, or zero
    sizes: Annotated[Pointer[int], Inline(MAX_RANK)]
    strides: Annotated[Pointer[int], Inline(MAX_RANK)]  # an array's are in bytes


BINDING_BYTES = Binding.nbytes


@scalar_loops
def bind(frame: Frame, function: int, bindings: Pointer[Any], count: int) -> int:
    """Find each binding's object, check its form, and add it to the arguments."""
    for index in range(count):
        binding = Binding(bindings.address + index * BINDING_BYTES)
        slot = frame.slots[frame.argument_end]
        slot.object = fetch(binding, frame)
        if not slot.object:
            return STALE
        if binding.type and PyObject(slot.object).type != binding.type:
            return STALE
        if is_tensor(slot.object):
            fits = read_tensor(slot, Function(function).max_numel, 0) == binding.tag
            if fits and binding.resizing_dim:
                fits = resize(PackedPlan(frame.plan), slot.impl.sizes[binding.resizing_dim - 1], 1)
            fits = fits and has_form(slot.impl, binding)
        else:
            fits = binding.type != 0 and _is_like(Function(function), frame, slot, binding)
        if not fits:
            return STALE
        frame.argument_end += 1
    return DONE


def hold_found(frame: Frame, pairs: Pointer[int], count: int) -> None:
    """Put objects from a `guards.Table` in slots. Each pair is a slot, and the address of a word of the table."""
    for index in range(count):
        put_object(frame, pairs[2 * index], Word(pairs[2 * index + 1]).value)


def fetch(binding: Binding, frame: Frame) -> Object:
    """Return a new reference to a binding's object, or null if it is missing."""
    kind = binding.kind
    found = binding.holder[0] if binding.holder.address else frame.slots[binding.slot].object
    if kind == guards.ATTRIBUTE:
        found = cpython.get_attribute(found, binding.key)
        if not found:
            cpython.clear_error()
        return found
    if kind == guards.LOOKUP:
        found = cpython.find_in_dict(found, binding.key)
    elif kind == guards.FIELD:
        found = Word(found + binding.position).value
    elif kind == guards.ITEM:
        found = PyList(found).items[binding.position] if binding.position < PyList(found).length else 0
    elif kind == TUPLE_ITEM:
        found = PyTuple(found).items[binding.position]
    if found:
        hold(found)
    return found


@out_of_line
@scalar_loops
def _is_like(function: Function, frame: Frame, slot: Slot, binding: Binding) -> bool:
    """Read a tuple, a list, a number or an array into its slot, and return whether it has the binding's form."""
    slot.impl = TensorImpl(0)
    slot.parameter = 0
    layout = frame.temporary + 1
    if binding.tag == tags.LIST:  # which is only appended to
        return True
    if binding.tag == tags.TUPLE:
        return PyTuple(slot.object).length == binding.rank
    same = read_other(function, frame, slot, True, layout) == binding.tag
    for dim in range(binding.rank):
        same &= (layout[2 * dim] == binding.sizes[dim]) & (layout[2 * dim + 1] == binding.strides[dim])
    return same


@scalar_loops
def has_form(impl: TensorImpl, form: Binding) -> bool:
    same = impl.rank == form.rank and impl.dtype == form.dtype
    for dim in range(form.rank):
        same &= (impl.sizes[dim] == form.sizes[dim]) & (impl.strides[dim] == form.strides[dim])
    return same


def check_apart(frame: Frame, pairs: Pointer[int], count: int) -> int:
    for index in range(count):
        first = frame.slots[pairs[2 * index]]
        second = frame.slots[pairs[2 * index + 1]]
        if first.data < second.end and second.data < first.end:
            return STALE
    return DONE


def check_versions(frame: Frame, triples: Pointer[int], count: int) -> int:
    """Check which tensors share a version counter. Each triple is two slots, and whether they must or must not."""
    for index in range(0, 3 * count, 3):
        first = frame.slots[triples[index]].impl
        second = frame.slots[triples[index + 1]].impl
        if (first.counter.address == second.counter.address) != (triples[index + 2] != 0):
            return STALE
    return DONE


def use_numbers(frame: Frame, source: int) -> int:
    """Point a slot at the `NumberForms` in the first item of its tuple. If it holds None instead, the plan is stale."""
    slot = frame.slots[source]
    if slot.object == STATE.none:
        return STALE
    slot.data = cpython.bytes_in(PyTuple(slot.object).items[0])
    return DONE


def adopt(frame: Frame, target: int, source: int, index: int, form: Pointer[Any], is_addressable: int) -> int:
    """Put one of the tensors that a Python step returned in a slot. Decline if it is not of the recorded form."""
    slot = frame.slots[target]
    slot.object = PyTuple(frame.slots[source].object).items[index]
    hold(slot.object)
    if not is_addressable:
        return DONE
    if PyObject(slot.object).type != STATE.tensor_type:
        return DECLINED
    slot.impl = PyTensor(slot.object).impl
    return DONE if has_form(slot.impl, Binding(form.address)) and locate(slot) == 0 else DECLINED


def copy_window(
    whole: Pointer[UInt8], start: Pointer[float], part: Pointer[UInt8], itemsize: int, size: int, puts: int
) -> None:
    """Copy `size` bytes from `whole[start]` on to `part`, or with `puts` the other way."""
    within = whole + int(start[0]) * itemsize
    copy_run(within if puts else part, part if puts else within, size)


def put_object(frame: Frame, target: int, item: Object) -> None:
    hold(item)
    frame.slots[target].object = item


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
    _empty(frame.slots[slots[0]])
    _empty(frame.slots[target])
    return status


def _empty(slot: Slot) -> None:
    cpython.decref(slot.object)
    slot.object = 0
