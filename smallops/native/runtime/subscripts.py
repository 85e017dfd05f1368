"""What `accelerate` puts in the slots of `tensor[index]` and `tensor[index] = value`."""

from smallops.compiler.primitives import call_address, on_stack
from smallops.compiler.structs import Object, Pointer, Struct
from smallops.native.abi import cpython
from smallops.native.abi.cpython import PyObject, PyTuple
from smallops.native.abi.plan import Words
from smallops.native.abi.state import STATE
from smallops.native.runtime import loans


class Subscripts(Struct):
    get: Object  # smallops' `__getitem__` and `__setitem__`
    set: Object
    view: int  # `views.index_view`, or else `torch_get`, which ignores the last argument
    torch_get: int  # the C functions that were in the slots
    torch_set: int


SUBSCRIPTS = Subscripts.singleton()


def get_item(tensor: Object, index: Object) -> Object:
    if not _holds_indices(index):  # the result is then most likely a view
        return call_address(SUBSCRIPTS.view, tensor, index, SUBSCRIPTS.torch_get)
    arguments = on_stack(Words).items
    arguments[0] = tensor
    arguments[1] = index
    return _call(SUBSCRIPTS.get, arguments, 2)


def set_item(tensor: Object, index: Object, value: Object) -> int:
    if not value:  # `del tensor[index]`
        return call_address(SUBSCRIPTS.torch_set, tensor, index, value)
    arguments = on_stack(Words).items
    arguments[0] = tensor
    arguments[1] = index
    arguments[2] = value
    result = _call(SUBSCRIPTS.set, arguments, 3)
    cpython.decref(result)
    return 0 if result else -1


def _call(method: Object, arguments: Pointer[Object], count: int) -> Object:
    loan = loans.lend()  # torch's own slot takes no level of recursion, and a call of its method does
    result = cpython.vectorcall(method, arguments, count, 0)
    loans.take_back(loan)
    return result


def _holds_indices(index: Object) -> bool:
    found = _is_tensor_or_array(index)
    if PyObject(index).type == STATE.tuple_type:
        for at in range(PyTuple(index).length):
            found |= _is_tensor_or_array(PyTuple(index).items[at])
    return found


def _is_tensor_or_array(item: Object) -> bool:
    return PyObject(item).type == STATE.tensor_type or PyObject(item).type == STATE.array_type
