"""Checks what the probe found against torch's public API, before any native code relies on it."""

import contextlib
import ctypes
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from smallops.compiler.primitives import External
from smallops.native.abi import cpython, libtorch, python_api, raw
from smallops.native.abi.cpython import ALIGNED, INLINE_VALUES, WRITEABLE, PyDict, PyList, PyObject, PyTuple, PyType
from smallops.native.abi.libtorch import PyTensor, StorageImpl, ThreadState
from smallops.native.abi.probe import DTYPE_CODES, holds_included_keys
from smallops.native.abi.search import byte_at, expect, is_readable, zeros
from smallops.native.abi.state import STATE


def verify(functions: dict[External, int]) -> None:
    """Raise `ProbeError` unless every finding holds. The thread must be in torch's default state."""
    _verify_python()
    _verify_recursion()
    _verify_numpy()
    for tensor in _varied_tensors():
        _verify_tensor(tensor, functions)
    number = (zeros(1, requires_grad=True) * 2.0).grad_fn._saved_other  # type: ignore[union-attr]
    expect(PyTensor(id(number)).impl.flags & STATE.wrapped_number_bit, "a tensor's wrapped-number flag")
    _verify_signs_of_use()
    _verify_thread(functions)
    _verify_allocation(functions)


def verify_other_thread(functions: dict[External, int]) -> None:
    """Check that the thread-local offsets also hold in a thread other than the probe's."""
    address = _call(functions[libtorch.thread_state], ctypes.c_void_p)
    keys = address + ThreadState.fields["included_keys"].offset
    expect(holds_included_keys(keys), "a second thread's dispatch keys")


def _call(function: int, returns: Any, *words: int) -> Any:
    return ctypes.PYFUNCTYPE(returns, *[ctypes.c_int64] * len(words))(function)(*words)


def _verify_python() -> None:
    items = [object() for _ in range(7)]
    frozen = tuple(items)
    data = (12345).to_bytes(8, "little")
    for view in (PyList(id(items)), PyTuple(id(frozen))):
        expect(view.length == 7 and is_readable(view.items.address), "a sequence")
        expect(view.items[6] == id(items[6]), "a sequence's items")
    mapping = dict.fromkeys(items[:5])
    expect(PyDict(id(mapping)).length == 5, "a dict's length")
    expect(PyList(id(mapping)).length == 5, "the offset of a length, which a dict and a list share")
    number = -0.125
    span = slice(*items[:3])
    expect(cpython.PyFloat(id(number)).value == number, "a float's value")
    expect(cpython.PySlice(id(span)).items.read(3) == [id(item) for item in items[:3]], "a slice's items")
    expect(cpython.PyBytes(id(data)).content[0] == 12345, "the content of bytes")
    expect(PyType(id(torch.Tensor)).flags == torch.Tensor.__flags__, "a type's flags")
    expect(PyObject(id(items)).type == id(list), "an object's type")
    expect(PyObject(id(items)).references == 1 <= sys.getrefcount(items) <= 2, "an object's reference count")


def _verify_recursion() -> None:
    thread = cpython.PyThread(python_api.current_thread_state())

    def levels_left(depth: int) -> int:
        return levels_left(depth - 1) if depth else thread.levels_left

    expect(thread.max_levels == sys.getrecursionlimit(), "a thread's limit of recursion")
    expect(0 < levels_left(5) + 5 == levels_left(0) < thread.max_levels, "a thread's levels of recursion")


def _verify_numpy() -> None:
    for scalar in (np.int64(-7), np.float32(2.5), np.float64(0.1)):
        expect(getattr(cpython.NumpyScalar(id(scalar)), scalar.dtype.name) == scalar, "a NumPy scalar's value")
    for array in (np.zeros((4, 6))[1:, ::2].T, np.broadcast_to(np.int32(1), (2, 3))):
        view = cpython.PyArray(id(array))
        expect((view.data, view.rank, view.descriptor.address) == (array.ctypes.data, 2, id(array.dtype)), "an array")
        expect([*view.sizes.read(2), *view.strides.read(2)] == [*array.shape, *array.strides], "an array's layout")
        expect(view.flags & ALIGNED and bool(view.flags & WRITEABLE) == array.flags.writeable, "an array's flags")
    for dtype in map(np.dtype, ("?", "f4", ">i8")):
        described = cpython.PyDescriptor(id(dtype))
        expect((described.number, chr(described.byte_order)) == (dtype.num, dtype.byteorder), "an array's dtype")


def _varied_tensors() -> Iterator[torch.Tensor]:
    for dtype in DTYPE_CODES:
        yield zeros(dtype=dtype)
        yield zeros(4, 9, dtype=dtype)[1:, 2::3].t()
    weight = torch.nn.Parameter(zeros(3, 2))
    yield from (weight, weight * 2, weight[1], zeros(0, 3), zeros(3).add_(1).expand(2, 3))
    yield zeros(2, 3, 1, 5, 4).permute(4, 0, 3, 1, 2)
    with torch.inference_mode():
        unversioned = zeros(6)
    yield unversioned


def _verify_tensor(tensor: torch.Tensor, functions: dict[External, int]) -> None:
    impl = PyTensor(id(tensor)).impl
    storage = tensor.untyped_storage()
    expect(impl.address == tensor._cdata, "a tensor's TensorImpl")
    expect(impl.storage.address == storage._cdata, "a tensor's storage")
    expect(impl.rank == tensor.dim(), "a tensor's rank")
    expect(bool(impl.counter) != tensor.is_inference(), "a tensor's version counter")
    comparisons = {
        "sizes": (impl.sizes.read(impl.rank), list(tensor.shape)),
        "strides": (impl.strides.read(impl.rank), list(tensor.stride())),
        "offset": (impl.offset, tensor.storage_offset()),
        "numel": (impl.numel, tensor.numel()),
        "dtype": (impl.dtype, DTYPE_CODES[tensor.dtype]),
        "itemsize": (STATE.itemsizes[impl.dtype & 0xFF], tensor.element_size()),
        "keys": (impl.keys, STATE.keys[tensor.is_inference()].tensor),
        "flags": (impl.flags & STATE.wrapped_number_bit, 0),
        "data": (impl.storage.data, storage.data_ptr()),
        "capacity": (impl.storage.capacity, storage.nbytes()),
        "copy-on-write flag": (impl.storage.guarded, False),
        "storage object": (impl.storage.python_object, id(storage)),
        "autograd record": (bool(impl.autograd), tensor.requires_grad or tensor._is_view()),
        "requires_grad": (_call(functions[libtorch.requires_grad], ctypes.c_bool, impl.address), tensor.requires_grad),
    }
    if impl.counter:
        comparisons["version"] = (impl.counter.version, tensor._version)
    for name, (found, public) in comparisons.items():
        expect(found == public, f"a tensor's {name}")


def _verify_signs_of_use() -> None:
    """Check that the pool can see each way in which a result is still in use."""
    tensor = zeros(3)
    view = PyTensor(id(tensor))
    impl = view.impl

    def signs() -> list[object]:
        structs = [raw.read_bytes(struct.address, struct.nbytes) for struct in (impl, impl.storage)]
        return [view.attributes or view.inline_attributes, view.weak_references, impl.counter.references, *structs]

    fresh = signs()
    expect(fresh[:3] == [0, 0, STATE.unshared_counter], "a new tensor's state")
    tensor.mark = 1  # type: ignore[attr-defined]
    if torch.Tensor.__flags__ & INLINE_VALUES:
        expect(view.inline_attributes == 1, "a tensor's inline attributes")
    else:  # the field is then a byte of the `__dict__`'s address, whose value a wrong byte can match by chance
        fields = PyTensor.fields
        expect(fields["inline_attributes"].offset == fields["attributes"].offset, "a tensor's inline attributes")
    expect(not view.weak_references, "a tensor's weak references")  # in Python 3.12 its attributes lie next to them
    _holders = weakref.ref(tensor), tensor[1:]
    expect(all(now != then for now, then in zip(signs(), fresh, strict=True)), "the signs of a tensor in use")
    expect(vars(tensor) == {"mark": 1} and view.attributes, "a tensor's attributes")
    _copy_on_write = torch._lazy_clone(tensor)
    expect(byte_at(impl.storage.address + StorageImpl.fields["guarded"].offset) == 1, "a storage's copy-on-write flag")


def _verify_thread(functions: dict[External, int]) -> None:
    state = ThreadState(_call(functions[libtorch.thread_state], ctypes.c_void_p))
    for context in (contextlib.nullcontext, torch.no_grad, torch.inference_mode):
        with context():
            inference = torch.is_inference_mode_enabled()
            expect(bool(state.modes & STATE.grad_bit) == torch.is_grad_enabled(), "grad mode")
            expect(bool(state.modes & STATE.inference_bit) == inference, "inference mode")
            usual = STATE.keys[inference]
            expect((state.included_keys, state.excluded_keys) == (usual.included, usual.excluded), "the usual keys")
    with torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Python):
        expect(state.included_keys != STATE.keys[0].included, "the included keys")
    with torch.autocast("cpu"):
        expect(state.excluded_keys != STATE.keys[0].excluded, "the excluded keys")

    mode_enabled = functions[libtorch.function_mode_enabled]
    with torch.overrides.BaseTorchFunctionMode():
        inside = _call(mode_enabled, ctypes.c_bool)
    expect(inside and not _call(mode_enabled, ctypes.c_bool), "function modes")
    expect(_call(functions[libtorch.thread_count], ctypes.c_int32) == torch.get_num_threads(), "the thread count")
    is_cpu = _call(functions[libtorch.default_key], ctypes.c_uint16) == STATE.cpu_key
    expect(is_cpu == (torch._C._get_default_device() == "cpu"), "the default tensor type")
    default = torch.empty((), device="cpu")
    default_dtype = _call(functions[libtorch.default_dtype], ctypes.c_uint8)
    expect(default_dtype == PyTensor(id(default)).impl.dtype, "the default dtype")


def _verify_allocation(functions: dict[External, int]) -> None:
    sizes = (ctypes.c_int64 * 2)(2, 3)
    strides = (ctypes.c_int64 * 2)(1, 2)
    handle = ctypes.c_int64()
    for dtype, code in DTYPE_CODES.items():
        layout = (2, ctypes.addressof(sizes), ctypes.addressof(strides), code, libtorch.CPU, 0)
        failed = _call(functions[libtorch.empty_strided], ctypes.c_int32, *layout, ctypes.addressof(handle))
        expect(not failed, "allocation")
        tensor = _call(functions[libtorch.wrap_handle], ctypes.py_object, handle.value)
        _call(functions[libtorch.delete_handle], None, handle.value)
        made = type(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_cpu, tensor._use_count()
        expect(made == (torch.Tensor, dtype, (2, 3), (1, 2), True, 1), "a new tensor")
        expect(tensor.untyped_storage().resizable(), "a new tensor's storage")
        _verify_tensor(tensor, functions)
