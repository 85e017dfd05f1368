"""Finds the fields and functions of CPython and torch by looking for known values.

Offsets move between releases, so there is no table of them. A pointer is followed only once it
has been identified, and `verify` then checks all the findings against torch's public API.
"""

import ctypes
import importlib
import struct
import sys
import sysconfig
import weakref
from collections.abc import Callable
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad, profiler

from smallops.compiler.primitives import External
from smallops.compiler.structs import WORD
from smallops.native.abi import cpython, libtorch, python_api, raw, search, vectorcalls
from smallops.native.abi.cpython import NumpyScalar, PyArray, PyBytes, PyDescriptor, PyDict, PyFloat, PyList, PyTuple
from smallops.native.abi.libtorch import MAX_RANK, PyTensor, StorageImpl, TensorImpl, ThreadState, VersionCounter
from smallops.native.abi.search import ProbeError, byte_at, expect, first, is_readable, offset_of, word_at, zeros
from smallops.native.abi.state import ARRAY_DTYPES, STATE

# The dtypes that have kernels, with the NumPy dtypes by which native code knows them.
DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
    torch.int64: np.dtype(np.int64),
    torch.int32: np.dtype(np.int32),
    torch.uint8: np.dtype(np.uint8),
    torch.bool: np.dtype(np.bool_),
}
TORCH_DTYPES = {native: dtype for dtype, native in DTYPES.items()}
DTYPE_CODES: dict[torch.dtype, int] = {}  # torch's own numbers, once probed

_FORWARD_AD_LEVEL = "_current_level"
_PROFILER_FLAG = "_is_profiler_enabled"
_THREAD_DATA = 1 << 14  # bytes of torch's thread-local data that are searched in each direction
_THREAD_STATE = 128  # bytes of CPython's thread state that are searched
_NO_ARGUMENTS, _ONE_ARGUMENT = 4, 8  # a builtin's flags
_OUT_OF_MEMORY = "not enough memory for the result or for scratch space"


def probe() -> dict[External, int]:
    """Find the offsets of every struct's fields, fill in `STATE` and return the functions' addresses.

    The thread must be in torch's default state.
    """
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise ProbeError("it needs CPython with the GIL")
    if sys.byteorder != "little" or ctypes.sizeof(ctypes.c_void_p) != WORD:
        raise ProbeError("it needs a 64-bit little-endian machine")
    functions = _find_functions()
    _probe_python()
    _probe_recursion()
    _probe_debuggers()
    _probe_numpy()
    _probe_tensor()
    _probe_tensor_object()
    _probe_storage()
    _probe_autograd()
    _probe_thread(functions[libtorch.thread_state])
    return functions


def symbol_address(library: str, *symbols: str) -> int:
    """Return the address of the first of the symbols that one of torch's libraries, or Windows' C library, has."""
    folder = Path(torch.__file__).parent / "lib"
    files = [folder / name for name in (f"lib{library}.so", f"lib{library}.dylib", f"{library}.dll")]
    names = [library] if library == "ucrtbase" else [str(file) for file in files if file.exists()]
    for loaded in map(ctypes.CDLL, names):
        for symbol in symbols:
            if hasattr(loaded, symbol):
                return raw.address_of_routine(loaded[symbol])
    raise ProbeError(f"{symbols[0]} was not found in {library}")


def _find_functions() -> dict[External, int]:
    functions = {function: symbol_address(*names) for function, names in libtorch.SYMBOLS.items()}
    for function in vars(cpython).values():
        if isinstance(function, External) and function not in cpython.NUMPY_API:
            functions[function] = search.python_symbol(function.name)
    table = python_api.capsule_pointer(importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API, None)
    return functions | {function: word_at(table + WORD * index) for function, index in cpython.NUMPY_API.items()}


def _probe_python() -> None:
    number = 1234.5678
    text = b"a marker"
    marker = object()
    in_tuple = (marker, None, None)
    in_list = [marker, None, None]
    in_list.append(None)  # its length and its capacity now differ
    [number_bits] = struct.unpack("q", struct.pack("d", number))
    [text_bits] = struct.unpack("q", text)

    kind = offset_of("an object's type", id(object), id(marker), object.__basicsize__)
    cpython.PyObject.place(references=0, type=kind)
    PyFloat.place(value=offset_of("a float's value", number_bits, id(number), float.__basicsize__))
    PyBytes.place(content=offset_of("the content of bytes", text_bits, id(text), text.__sizeof__()))
    length = offset_of("a list's length", len(in_list), id(in_list), list.__basicsize__)
    PyTuple.place(length=length, items=offset_of("a tuple's items", id(marker), id(in_tuple), in_tuple.__sizeof__()))
    after_length = range(length + WORD, list.__basicsize__, WORD)
    items = first("a list's items", after_length, lambda offset: is_readable(word_at(id(in_list) + offset)))
    PyList.place(length=length, items=items)
    in_dict = dict.fromkeys(range(7))
    PyDict.place(length=offset_of("a dict's length", len(in_dict), id(in_dict), dict.__basicsize__))
    in_slice = slice(marker, None, None)
    cpython.PySlice.place(items=offset_of("a slice's items", id(marker), id(in_slice), slice.__basicsize__))
    cpython.PyType.place(flags=offset_of("a type's flags", dict.__flags__, id(dict), type.__basicsize__))

    objects = {
        "tensor_type": torch.Tensor,
        "parameter_type": torch.nn.Parameter,
        "float_type": float,
        "int_type": int,
        "bool_type": bool,
        "str_type": str,
        "bytes_type": bytes,
        "tuple_type": tuple,
        "list_type": list,
        "dict_type": dict,
        "slice_type": slice,
        "size_type": torch.Size,
        "device_type": torch.device,
        "generator_type": torch.Generator,
        "array_type": np.ndarray,
        "numpy_int64_type": np.int64,
        "numpy_float32_type": np.float32,
        "numpy_float64_type": np.float64,
        "none": None,
        "exception": Exception,
        "runtime_error": RuntimeError,
        "out_of_memory": _OUT_OF_MEMORY,
        "forward_ad_globals": vars(forward_ad),
        "forward_ad_level": _FORWARD_AD_LEVEL,
        "profiler_globals": vars(profiler),
        "profiler_flag": _PROFILER_FLAG,
        "true": True,
        "no_forward_ad": -1,  # CPython has only one of each small integer
    }
    for name, value in objects.items():
        setattr(STATE, name, id(value))
    STATE.usual_vectorcall = vectorcalls.usual_routine()
    STATE.cpu_key = torch._C.DispatchKey.CPU.value
    expect(isinstance(vars(forward_ad).get(_FORWARD_AD_LEVEL), int), "the forward AD level")
    expect(isinstance(vars(profiler).get(_PROFILER_FLAG), bool), "the profiler's flag")


def _probe_recursion() -> None:
    numbers = (ctypes.c_int32 * (_THREAD_STATE // 4)).from_address(python_api.current_thread_state())
    here = numbers[:]
    deeper = (lambda: numbers[:])()

    def counts_down_from_the_limit(offset: int) -> bool:
        return bool(deeper[offset // 4] == here[offset // 4] - 1 and here[offset // 4 + 1] == sys.getrecursionlimit())

    left = first("a thread's levels of recursion", range(0, _THREAD_STATE - 4, 4), counts_down_from_the_limit)
    cpython.PyThread.place(levels_left=left, max_levels=left + 4)


def _probe_debuggers() -> None:
    STATE.get_trace = _code_of(sys.gettrace, _NO_ARGUMENTS)
    if monitoring := getattr(sys, "monitoring", None):
        STATE.get_tool = _code_of(monitoring.get_tool, _ONE_ARGUMENT)
        STATE.debugger_tool = id(monitoring.DEBUGGER_ID)


def _code_of(builtin: object, flags: int) -> int:
    """Return the address of a builtin's C function, which must take its arguments as the flags say."""
    expect(type(builtin) is BuiltinFunctionType and python_api.flags_of_builtin(builtin) == flags, repr(builtin))
    return python_api.routine_of_builtin(builtin)


def _probe_numpy() -> None:
    scalar = np.int64(123456)
    array = np.zeros((2, 3, 5), np.float32)[:, :, 1:]
    value = offset_of("a NumPy scalar's value", 123456, id(scalar), np.int64.__basicsize__)
    NumpyScalar.place(int64=value, float32=value, float64=value)

    def find(subject: str, matches: Callable[[int], object]) -> int:
        offsets = range(object.__basicsize__, np.ndarray.__basicsize__, WORD)
        return first(f"an array's {subject}", offsets, lambda offset: matches(word_at(id(array) + offset)))

    PyArray.place(
        data=find("data", lambda word: word == array.ctypes.data),
        rank=find("rank", lambda word: word & 0xFFFFFFFF == array.ndim),
        sizes=find("sizes", lambda word: is_readable(word) and word_at(word + WORD) == array.shape[1]),
        strides=find("strides", lambda word: is_readable(word) and word_at(word) == array.strides[0]),
        descriptor=find("dtype", lambda word: word == id(array.dtype)),
        flags=find("flags", lambda word: word & 0xFFFFFFFF == array.flags.num),
    )
    swapped = np.dtype(">f8")
    fields = range(object.__basicsize__ + WORD, object.__basicsize__ + 2 * WORD)
    PyDescriptor.place(
        byte_order=first("a dtype's byte order", fields, lambda at: byte_at(id(swapped) + at) == cpython.BIG_ENDIAN),
        number=first("a dtype's number", fields[::4], lambda at: search.uint32_at(id(swapped) + at) == swapped.num),
    )


def _probe_tensor() -> None:
    view = zeros(999).as_strided((7, 11, 2), (13, 5, 19), 17)
    known = {
        "storage": view.untyped_storage()._cdata,
        "sizes": 7,
        "strides": 13,
        "offset": 17,
        "numel": 154,
        "keys": torch._C._dispatch_keys(view).raw_repr(),
    }
    limit = libtorch.MAX_IMPL_BYTES
    found = {name: offset_of(f"a tensor's {name}", value, view._cdata, limit) for name, value in known.items()}
    expect(found["strides"] - found["sizes"] == MAX_RANK * WORD, "the room for a tensor's sizes")
    TensorImpl.place(**found, rank=found["sizes"] - WORD, dtype=found["numel"] + WORD)
    for dtype, native in DTYPES.items():
        sample = zeros(1, dtype=dtype)
        DTYPE_CODES[dtype] = byte_at(sample._cdata + found["numel"] + WORD)
        STATE.itemsizes[DTYPE_CODES[dtype]] = native.itemsize
        STATE.descriptors[DTYPE_CODES[dtype]] = id(native)
    codes = {int(np.dtype(char).num): TORCH_DTYPES.get(np.dtype(char)) for char in np.typecodes["All"]}
    for number in range(ARRAY_DTYPES):
        STATE.array_codes[number] = DTYPE_CODES[ours] if (ours := codes.get(number)) else -1


def _probe_tensor_object() -> None:
    tensor = zeros(1)
    size = torch.Tensor.__basicsize__
    before = [-4 * WORD, -3 * WORD] if torch.Tensor.__dictoffset__ < 0 else []  # CPython keeps some fields there
    around = [*before, *range(0, size, WORD)]
    attributes = inline = search.offset_set_by("a tensor's attributes", lambda: vars(tensor), id(tensor), around)
    if torch.Tensor.__flags__ & cpython.INLINE_VALUES:
        marked = zeros(1)
        clear = [offset for offset in range(size, size + WORD) if byte_at(id(marked) + offset) == 0]
        marked.mark = 1  # type: ignore[attr-defined]
        inline = first("a tensor's inline attributes", clear, lambda offset: byte_at(id(marked) + offset) == 1)
    impl = offset_of("a tensor's TensorImpl", tensor._cdata, id(tensor), size)
    weak = search.offset_set_by("a tensor's weak references", lambda: weakref.ref(tensor), id(tensor), around)
    PyTensor.place(impl=impl, attributes=attributes, inline_attributes=inline, weak_references=weak)


def _probe_storage() -> None:
    tensor = zeros(999, dtype=torch.uint8)
    storage = tensor.untyped_storage()
    known = {"data": storage.data_ptr(), "capacity": 999, "python_object": id(storage)}
    limit = libtorch.MAX_STORAGE_BYTES
    found = {name: offset_of(f"a storage's {name}", value, storage._cdata, limit) for name, value in known.items()}
    flags = range(found["capacity"] + WORD, found["capacity"] + 2 * WORD)
    clear = [offset for offset in flags if byte_at(storage._cdata + offset) == 0]
    _copy_on_write = torch._lazy_clone(tensor)
    guarded = first("a storage's copy-on-write flag", clear, lambda offset: byte_at(storage._cdata + offset) == 1)
    StorageImpl.place(**found, guarded=guarded)


def _probe_autograd() -> None:
    pointers = range(TensorImpl.fields["storage"].offset + WORD, TensorImpl.fields["rank"].offset, WORD)
    leaf, tensor = zeros(1), zeros(1)
    autograd = search.offset_set_by("a tensor's autograd record", leaf.requires_grad_, leaf._cdata, pointers)

    with torch.inference_mode():
        unversioned = zeros(1)
    alias = tensor.detach()

    def is_counter(offset: int) -> bool:
        own, shared, other, none = (word_at(each._cdata + offset) for each in (tensor, alias, leaf, unversioned))
        return own == shared != other and none == 0 and is_readable(own) and is_readable(other)

    counter = first("a tensor's version counter", pointers, is_counter)
    for _ in range(5):
        tensor.zero_()
    address = word_at(tensor._cdata + counter)
    version = first("a tensor's version", range(WORD, 3 * WORD, 4), lambda at: search.uint32_at(address + at) == 5)
    VersionCounter.place(references=WORD, version=version)  # the counts follow the virtual table
    STATE.unshared_counter = VersionCounter(word_at(leaf._cdata + counter)).references

    # A Python number saved for backward comes back as a tensor that still promotes like a number.
    wrapped = (leaf * 2.0).grad_fn._saved_other  # type: ignore[union-attr]
    ordinary = zeros(dtype=torch.float64)
    after_dtype = range(TensorImpl.fields["dtype"].offset + 2, TensorImpl.fields["keys"].offset)

    def extra_bits(offset: int) -> int:
        return byte_at(wrapped._cdata + offset) & ~byte_at(ordinary._cdata + offset)

    flags = first("a tensor's wrapped-number flag", after_dtype, extra_bits)
    STATE.wrapped_number_bit = extra_bits(flags)
    TensorImpl.place(autograd=autograd, counter=counter, flags=flags)


def holds_included_keys(address: int) -> bool:
    """Return whether the word at an address is the set of dispatch keys that this thread includes."""
    if not is_readable(address):
        return False
    key = torch._C.DispatchKey.Conjugate
    before = word_at(address)
    with torch._C._IncludeDispatchKeyGuard(key):
        during = word_at(address)
    return before ^ during == torch._C.DispatchKeySet(key).raw_repr() and word_at(address) == before


def _probe_thread(get_state: int) -> None:
    # One library's thread-local variables lie at the same distances from each other in every thread.
    address = raw.routine_at(get_state, 0)()
    nearby = sorted(range(-_THREAD_DATA, _THREAD_DATA, WORD), key=abs)
    aligned = (offset - address % WORD for offset in nearby)
    keys = first("the thread's dispatch keys", aligned, lambda offset: holds_included_keys(address + offset))

    def with_grad_off(offset: int) -> int:
        with torch.no_grad():
            return byte_at(address + offset)

    def grad_bit(offset: int) -> bool:
        return bool(byte_at(address + offset) & ~with_grad_off(offset))

    ThreadState.place(modes=first("grad mode", range(64), grad_bit), included_keys=keys, excluded_keys=keys + WORD)
    state = ThreadState(address)
    without_grad = with_grad_off(ThreadState.fields["modes"].offset)
    STATE.grad_bit = state.modes & ~without_grad
    for inference in (False, True):
        with torch.inference_mode(inference):
            usual = STATE.keys[inference]
            usual.tensor = torch._C._dispatch_keys(zeros(1)).raw_repr()
            usual.included = state.included_keys
            usual.excluded = state.excluded_keys
            gained = state.modes & ~without_grad
    STATE.inference_bit = gained & -gained  # higher bits may be padding
