"""What can be known of where a Python object keeps its state."""

import abc
import collections
import functools
import gc
import operator
import sys
import types
import typing
import weakref
from typing import Any

import numpy as np
import torch

ATOMS = (type(None), type(...), int, float, complex, str, bytes, range, np.generic, torch.dtype, torch.device)
_LIBRARIES = {"torch", "numpy", "numba", "smallops", *sys.stdlib_module_names} - {"__main__", "test"}
_OF_A_DICT: Any = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_CACHED = type(functools.cache(len))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

# The compiled types that hide nothing that can change, besides descriptors and those that are hashed by value.
_TRANSPARENT = {
    *(object, dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque),
    *(types.SimpleNamespace, types.NotImplementedType, typing.TypeVar, type(vars(abc.ABC)["_abc_impl"])),
    *(np.ufunc, torch.finfo, torch.iinfo, torch.layout, torch.memory_format, torch._C.ScriptFunction),
}


def is_library(definition: Any) -> bool:
    """Return whether a function, class or module is part of torch, NumPy, smallops or Python itself."""
    if isinstance(definition, types.FunctionType):
        name = definition.__globals__.get("__name__")  # `functools.wraps` disguises `__module__`
    else:
        name = definition.__name__ if isinstance(definition, types.ModuleType) else definition.__module__
    return str(name).partition(".")[0] in _LIBRARIES


def is_installed(module_name: object) -> bool:
    """Return whether a module belongs to a package that was installed, rather than to the program."""
    file = getattr(sys.modules.get(str(module_name)), "__dict__", {}).get("__file__") or ""
    return "site-packages" in file or "dist-packages" in file


def parts(item: Any) -> list[Any]:
    """Return what a wrapper that cannot be changed holds."""
    if isinstance(item, types.MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, types.BuiltinMethodType | types.MethodWrapperType):
        return [item.__self__]
    if isinstance(item, functools.partial | functools.partialmethod):
        return [item.func, item.args, item.keywords]
    if isinstance(item, property):
        return [item.fget, item.fset]
    if isinstance(item, functools.cached_property):
        return [item.func]
    if isinstance(item, staticmethod | classmethod | _CACHED):
        return [item.__wrapped__]
    if isinstance(item, weakref.ref):
        return [item()]
    return gc.get_referents(item) if type(item) in (*_OF_A_DICT, slice, operator.itemgetter) else []


def hides_state(kind: type) -> bool:
    """Return whether an object of a class may have state that only compiled code can reach."""
    bases = () if kind in _TRANSPARENT else (base for base in kind.__mro__ if base not in _TRANSPARENT)
    return any(_is_compiled(base) and not _is_constant(base) for base in bases)


def _is_compiled(kind: type) -> bool:
    by_flags = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
    has_fields = kind.__basicsize__ > object.__basicsize__
    return has_fields and (by_flags or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType))


def _is_constant(kind: type) -> bool:
    by_value = kind.__hash__ not in (None, object.__hash__) and kind.__eq__ is not object.__eq__
    return by_value or hasattr(kind, "__get__")


def memory_of(item: Any) -> Any:
    """Return something with `nbytes` and `tobytes`, if an object's state is its memory."""
    try:
        return item if isinstance(item, np.ndarray) else memoryview(item)
    except (TypeError, ValueError):
        return None


def class_dict(kind: type) -> dict[str, Any]:
    [members] = gc.get_referents(vars(kind))
    return members
