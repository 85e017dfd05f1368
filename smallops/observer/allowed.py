"""The compiled callables that are known to depend only on their arguments, and to change nothing else.

A call of any other compiled callable is an obstacle, unless `models` has a model of it.
"""

import array
import builtins
import collections
import datetime
import decimal
import functools
import itertools
import json.encoder
import math
import operator
import os
import random
import re
import struct
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable

import numpy as np
import torch

from smallops.compiler.dependencies import nested
from smallops.observer.objects import DICT_VIEWS, NUMPY_DISPATCHER, PLAIN_ATOMS
from smallops.torch_internals import (
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    FunctionBase,
    TensorBase,
    fft_functions,
    linalg_functions,
    make_subclass,
    nn_functions,
    special_functions,
    variable_functions,
)

_NUMPY_CORE = ("numpy.core._multiarray_umath", "numpy._core._multiarray_umath")
_BUILTINS = "abs all any ascii bin chr divmod format hash hex max min oct ord pow repr round sorted sum"
_FUNCTIONS = {getattr(builtins, name) for name in _BUILTINS.split()} | {str.maketrans, os.fspath}
_FUNCTIONS |= {each for name, each in vars(os.path).items() if name.startswith(("_path_", "normpath", "splitroot"))}
_MODULES = {
    *("math", "math.integer", "itertools", "_operator", "_functools", "_collections", "_heapq", "_bisect"),
    *("cmath", "_json", "_struct", "_sre", "_string", "_statistics", "_typing", "_codecs", "unicodedata"),
    *("binascii", "zlib", "_hashlib", "_md5", "_sha1", "_sha2", "_sha256", "_blake2", "_abc"),
    *_NUMPY_CORE,
}
# The names of the few impure members of `_MODULES` and `_CLASSES`.
_EXCEPTIONS = re.compile(
    r"fromfile|tofile|dump|_load_from_filelike|_?set_.*|seterrobj|add_docstring|today|now|utcnow|__subclasses__"
    r"|(may_)?shares?_memory"
)
_CLASSES = {
    *PLAIN_ATOMS,
    *(object, type, bytearray, memoryview, tuple, list, dict, set, frozenset, slice, *DICT_VIEWS),
    *(enumerate, zip, map, filter, reversed, super, property, staticmethod, classmethod),
    *(collections.OrderedDict, collections.defaultdict, collections.deque, functools.partial, weakref.ref),
    *(types.SimpleNamespace, types.MethodType, types.FunctionType, types.GeneratorType, types.GenericAlias),
    *(types.UnionType, typing.TypeVar, typing.Generic, re.Pattern, re.Match, struct.Struct, datetime.timedelta),
    *(datetime.date, datetime.time, datetime.datetime, decimal.Decimal),
    *(array.array, np.ndarray, np.dtype, np.ufunc, np.flatiter, np.broadcast, np.nditer),
    *(torch.finfo, torch.iinfo, DisableTorchFunction, DisableTorchFunctionSubclass),
    *(vars(json.encoder)["c_make_encoder"], operator.itemgetter),
}
_FAMILIES = (BaseException, np.generic, np.dtype)
_MODULES_OF_CLASSES = {"itertools", "_collections", "_json", "_hashlib", "torch.return_types", *_NUMPY_CORE}
# Making an instance is harmless, because each later use of it is observed.
_HARMLESS_TO_CONSTRUCT = (operator.attrgetter, operator.methodcaller, random.Random.__base__, torch.Generator)

# Capture substitutes its own callables for these when their argument changes between calls.
CONVERSIONS = {float, int, torch.from_numpy}
# These call their arguments.
HIGHER_ORDER = {map, filter, sorted, min, max, list.sort, functools.reduce, iter, collections.defaultdict}
HIGHER_ORDER |= {itertools.groupby, itertools.starmap, itertools.accumulate}
HIGHER_ORDER |= {itertools.takewhile, itertools.dropwhile, itertools.filterfalse}
_PASSING_ITEMS_ON = "chain islice zip_longest product permutations combinations repeat cycle pairwise batched count"
# These make iterators that may look at the items that pass through them.
LAZY = {each for name, each in vars(itertools).items() if type(each) is type and name not in _PASSING_ITEMS_ON.split()}
LAZY |= {map, filter}
# These go through an argument's items, but do not look into them.
ITERATING = {iter, next, list, tuple, enumerate, zip, reversed, tuple.__new__}
NOT_LOOKING = {  # these do not look into their arguments at all
    *(slice, super, functools.partial, weakref.ref, types.MethodType),
    *(object.__new__, object.__init__, object.__init_subclass__, types.FunctionType.__get__),
    *(types.MethodDescriptorType.__get__, types.WrapperDescriptorType.__get__, staticmethod.__get__),
    *(sys.intern, builtins.__build_class__),
}

_OF_A_FUNCTION = ("apply", "name", "maybe_clear_saved_tensors")
_QUERIES = {os.getpid, os.cpu_count, threading.get_ident, sys.getrecursionlimit}
_TORCH_NAMESPACES = (nn_functions, linalg_functions, special_functions, fft_functions)
_TORCH_QUERY = re.compile(r"_?(is|get|has|len|are|current|top)_.*|.*_(enabled|active)|_[a-z]+_(get|is)[A-Z].*")
# These torch functions need no guard: the signature covers their answers, or those describe only the call itself.
_COVERED = {
    *("is_grad_enabled", "is_inference_mode_enabled", "get_default_dtype", "_get_tracing_state", "_is_tracing"),
    *("_has_torch_function", "_has_torch_function_unary", "_has_torch_function_variadic"),
    *("_is_torch_function_mode_enabled", "_is_torch_function_enabled", "_is_torch_function_all_disabled"),
    *("_len_torch_dispatch_stack", "_len_torch_function_stack", "_get_function_stack_at", "_get_dispatch_mode"),
    *("_are_functorch_transforms_active", "_current_graph_task_id", "_parse_to", "_infer_size"),
    *("_log_api_usage_once", "_disabled_torch_function_impl", "_group_tensors_by_device_and_dtype", "unwrap_if_dead"),
    *("_make_saved_tensor", "unpack", "_get_privateuse1_backend_name"),
    # `switches` checks that these are put back.
    *("_set_grad_enabled", "_push_on_torch_function_stack", "_pop_torch_function_stack"),
    *(f"_{transform}_{way}crement_nesting" for transform in ("vmap", "grad") for way in ("in", "de")),
    *(f"_saved_tensors_hooks_{name}" for name in ("disable", "enable", "get_disabled_error_message")),
    *("get_inplace_requires_grad_allowed", "set_inplace_requires_grad_allowed"),
    # These put a tensor in a transform's wrapper, or take it out.
    *("_add_batch_dim", "_remove_batch_dim", "_wrap_for_grad", "_unwrap_for_grad"),
}


def owner_of(function: object) -> object:
    """Return the class of a compiled method, or else the name of the module of a compiled function."""
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    return owner if isinstance(owner, type) else owner.__name__ if isinstance(owner, types.ModuleType) else ""


def is_pure_class(kind: type) -> bool:
    if kind.__module__ == "builtins" and "iterator" in kind.__name__:
        return True
    return kind in _CLASSES or issubclass(kind, _FAMILIES) or kind.__module__ in _MODULES_OF_CLASSES


def can_construct(kind: type) -> bool:
    is_tensor = issubclass(kind, TensorBase) or type(kind) is type(torch.FloatTensor)
    return is_tensor or kind in _HARMLESS_TO_CONSTRUCT or is_pure_class(kind)


def is_pure(function: Callable[..., object]) -> bool:
    """Return whether a builtin function, or a method as its class stores it, is pure."""
    owner = owner_of(function)
    if _EXCEPTIONS.fullmatch(function.__name__):
        return False
    return is_pure_class(owner) if isinstance(owner, type) else function in _FUNCTIONS or owner in _MODULES


def is_arithmetic(function: types.FunctionType) -> bool:
    """Return whether a function names nothing but numbers, arrays and pure functions of them."""
    modules = [value for value in function.__globals__.values() if value is math or value is np]
    namespaces = [function.__globals__, *map(vars, modules), vars(np.ndarray), vars(builtins)]
    names = {name for code in nested(function.__code__) for name in code.co_names}
    # `print` stands for a name that is not found, since it is not pure either.
    values = [next((each[name] for each in namespaces if name in each), print) for name in names]
    values += [cell.cell_contents for cell in function.__closure__ or ()]

    def is_known(value: object) -> bool:
        if hasattr(value, "py_func"):
            return value.py_func is function or is_arithmetic(value.py_func)
        is_data = type(value) in (*PLAIN_ATOMS, np.ndarray, np.ufunc, NUMPY_DISPATCHER, types.GetSetDescriptorType)
        is_function = callable(value) and (is_pure_class(value) if isinstance(value, type) else is_pure(value))
        return is_data or is_function or any(value is each for each in (len, math, np))

    return all(map(is_known, values))


def is_torch_op(function: Callable[..., object]) -> bool:
    """Return whether a compiled function is torch's, so that the capture's modes will see a call of it."""
    if owner_of(function) is FunctionBase:
        return function.__name__ in _OF_A_FUNCTION
    if owner_of(function) is TensorBase or function is make_subclass:
        return not gives_values(function)
    is_function = getattr(variable_functions, getattr(function, "__name__", ""), None) is function
    return is_function or any(getattr(function, "__self__", None) is each for each in _TORCH_NAMESPACES)


def gives_values(function: Callable[..., object]) -> bool:
    """Return whether a method gives a tensor's raw values, which only the function mode can record."""
    return owner_of(function) is TensorBase and function.__name__ in ("tolist", "numpy", "data_ptr")


def is_covered(function: Callable[..., object]) -> bool:
    return _is_torchs(function) and function.__name__ in _COVERED


def is_query(function: Callable[..., object]) -> bool:
    """Return whether a function only reports a setting, so that calling it again serves as a guard."""
    return function in _QUERIES or (_is_torchs(function) and bool(_TORCH_QUERY.fullmatch(function.__name__)))


def _is_torchs(function: object) -> bool:
    return type(function) is types.BuiltinFunctionType and str(function.__module__).partition(".")[0] == "torch"
