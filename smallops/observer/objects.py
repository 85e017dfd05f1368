"""Where a Python object keeps its state. Nothing here runs any of the object's own code."""

import abc
import collections
import functools
import gc
import json
import operator
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from smallops.native.abi import python_api
from smallops.native.abi.cpython import object_at
from smallops.native.abi.function import NativeCallable
from smallops.observer.guards import ABSENT
from smallops.torch_internals import ScriptFunction, TensorBase

ATOMS = (type(None), type(...), int, float, complex, str, bytes, range, np.generic, torch.dtype, torch.device)
PLAIN_ATOMS = frozenset({*ATOMS, bool, torch.Size, torch.layout, torch.memory_format, *np.sctypeDict.values()})
PLAIN_ATOMS -= {np.void, np.object_}
MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
SEQUENCES = (list, set, collections.deque)  # besides dicts, the containers that can change
DICT_VIEWS: Any = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
DICT_VIEWS += tuple(type(getattr(collections.OrderedDict(), name)()) for name in ("keys", "values", "items"))
PROXIES: Any = weakref.ProxyTypes
NUMPY_DISPATCHER = type(np.sum)  # of the functions that `__array_function__` can override
CACHED_FUNCTION = type(functools.cache(len))
CACHE_ENTRY = next(each for each in object.__subclasses__() if each.__name__ == "_lru_list_elem")  # of a bounded cache

_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8
_namespace, bases, _flags, _dict_offset, weak_list_offset = (  # `type`'s own, since a metaclass may lie
    vars(type)[name].__get__ for name in ("__dict__", "__mro__", "__flags__", "__dictoffset__", "__weakrefoffset__")
)

# The compiled types that hide no state, besides descriptors and those that are hashed by value.
_TRANSPARENT = {
    *(object, types.ModuleType, dict, collections.OrderedDict, collections.defaultdict, *SEQUENCES, *DICT_VIEWS),
    *(types.SimpleNamespace, types.NotImplementedType, types.CellType, typing.TypeVar, slice),
    *(functools.partial, operator.itemgetter, operator.attrgetter, operator.methodcaller, super),
    *(np.ufunc, torch.finfo, torch.iinfo, torch.layout, torch.memory_format, ScriptFunction),
    *(TensorBase, torch.Generator, NativeCallable, type(vars(abc.ABC)["_abc_impl"])),
    type(vars(json.JSONDecoder())["scan_once"]),
}


def class_attribute(kind: type, name: str) -> object:
    """Return what a class or a base stores under a name, or `ABSENT`."""
    address = issubclass(type(name), str) and python_api.find_in_class(id(kind), id(name))
    return object_at(address) if address else ABSENT


def class_dict(kind: type) -> dict[str, object]:
    [members] = gc.get_referents(_namespace(kind))
    return members


def can_change(kind: type) -> bool:
    return _flags(kind) & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def has_instance_dict(kind: type) -> bool:
    return bool(_dict_offset(kind))


def instance_dict(item: object) -> dict[object, object] | None:
    return python_api.instance_dict(item, None) if has_instance_dict(type(item)) else None


def instance_dict_offset(item: object) -> int:
    """Return where the pointer to an object's dict lies. It may be negative, and the dict must exist already."""
    return python_api.instance_dict_address(item) - id(item)


def is_instance_dict(item: object, offset: int) -> bool:
    """Return whether the pointer to an object's dict is what lies at an offset."""
    return has_instance_dict(type(item)) and offset == instance_dict_offset(item)


def stored_attribute(holder: object, name: str) -> object:
    """Return an attribute that C code stores, or `ABSENT`."""
    try:
        return object.__getattribute__(holder, name)
    except (AttributeError, ValueError):  # the second is an empty cell's
        return ABSENT


def contents_of(variable: object) -> object:
    """Return what one of a frame's variables holds. One that a closure uses lies in a cell."""
    return stored_attribute(variable, "cell_contents") if type(variable) is types.CellType else variable


def attributes_of(item: object) -> dict[Any, object]:
    """Return what an object has in its dict and its `__slots__`."""
    members: Any = (each for base in bases(type(item)) if can_change(base) for each in class_dict(base).values())
    slots = {each.__name__: stored_attribute(item, each.__name__) for each in members if is_slot(each)}
    return {name: value for name, value in slots.items() if value is not ABSENT} | (instance_dict(item) or {})


def has_only_attributes(kind: type) -> bool:
    """Return whether an object of a class can be made again from its attributes alone."""
    if not can_change(kind):
        return kind is types.SimpleNamespace
    is_python_class = all(can_change(base) and not is_compiled(base) for base in bases(kind)[:-1])
    return is_python_class and class_attribute(kind, "__del__") is ABSENT


def is_slot(member: object) -> bool:
    """Return whether a class's attribute is one of its `__slots__`."""
    if type(member) is not types.MemberDescriptorType:
        return False
    return can_change(member.__objclass__) and not is_compiled(member.__objclass__)


def is_data_descriptor(member: object) -> bool:
    return any(class_attribute(type(member), name) is not ABSENT for name in ("__set__", "__delete__"))


def length_of(container: Any) -> int:
    return dict.__len__(container) if issubclass(type(container), dict) else list.__len__(container)


def items_of(container: Any) -> list[object]:
    """Return what a container holds, a dict's keys included."""
    kind = type(container)
    if issubclass(kind, dict):
        return [*dict.keys(container), *dict.values(container)]
    base: Any = next((base for base in (*SEQUENCES, tuple, frozenset) if issubclass(kind, base)), None)
    return list(base.__iter__(container)) if base else []


def parts(item: Any) -> list[object]:
    """Return what a compiled wrapper holds."""
    kind = type(item)
    if kind is types.MethodType:
        return [item.__func__, item.__self__]
    if issubclass(kind, types.BuiltinMethodType | types.MethodWrapperType):
        return [] if issubclass(type(item.__self__), types.ModuleType) else [item.__self__]
    if issubclass(kind, functools.partial):
        return [stored_attribute(item, name) for name in ("func", "args", "keywords")]
    if issubclass(kind, staticmethod | classmethod):
        return [stored_attribute(item, "__func__")]
    if issubclass(kind, property):
        return [each for name in ("fget", "fset", "fdel") if (each := stored_attribute(item, name)) is not None]
    is_wrapper = issubclass(kind, (*DICT_VIEWS, slice, super, operator.itemgetter, operator.methodcaller))
    return gc.get_referents(item) if is_wrapper else []


@functools.lru_cache(maxsize=1024)
def _hides_state(kind: type) -> bool:
    """Return whether an object of a class may have state that only compiled code can reach."""
    if issubclass(kind, np.void):  # a row of an array, which is a view although it is a scalar
        return True
    compiled = [base for base in bases(kind) if is_compiled(base)]
    return bool(compiled) and not (
        compiled[0] in _TRANSPARENT or issubclass(kind, BaseException | type) or _is_constant(compiled[0])
    )


hides_state: Callable[[type], bool] = _hides_state  # mypy does not take a class for `Hashable`


def has_content(kind: type) -> bool:
    """Return whether an operator or a loop could get anything out of an object of a class."""
    names = ("__iter__", "__getitem__", "__len__", "__bool__", "__float__", "__index__")
    return any(class_attribute(kind, name) is not ABSENT for name in names)


def is_compiled(kind: type) -> bool:
    is_made_in_c = not can_change(kind) or isinstance(class_dict(kind).get("__new__"), types.BuiltinFunctionType)
    is_pybind = (
        type(kind).__name__ == "pybind11_type" and type(class_dict(kind).get("__init__")) is not types.FunctionType
    )
    return (is_made_in_c or is_pybind) and kind.__basicsize__ > object.__basicsize__


def _is_constant(kind: type) -> bool:
    by_value = kind.__hash__ not in (None, object.__hash__) and kind.__eq__ is not object.__eq__
    by_value &= kind is not memoryview  # whose memory may change, even if it is read-only
    return by_value or hasattr(kind, "__get__")


def is_plain_key(key: object) -> bool:
    """Return whether a dict finds a key without running Python code."""
    if type(key) is tuple:
        return all(map(is_plain_key, key))
    kind = type(key)
    return kind in PLAIN_ATOMS or (kind.__hash__ is object.__hash__ and kind.__eq__ is object.__eq__)


def memory_of(item: Any) -> Any:
    """Return an array or a memoryview of an object's memory, or None if it exposes none."""
    if issubclass(type(item), np.ndarray):
        return np.ndarray.view(item, np.ndarray)
    try:
        return np.asarray(item) if issubclass(type(item), np.void) else memoryview(item)
    except (TypeError, ValueError):
        return None


def snapshot_of_memory(item: object) -> tuple[object, ...]:
    memory = memory_of(item)
    return memory.tobytes(), memory.dtype if type(memory) is np.ndarray else None, *memory.shape


def bounds(memory: object) -> range:
    """Return the range of addresses that a result of `memory_of` spans."""
    array = np.asarray(memory)
    reaches = [stride * (size - 1) for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.__array_interface__["data"][0] + sum(min(reach, 0) for reach in reaches)
    return range(start, start + sum(map(abs, reaches)) + array.itemsize)
