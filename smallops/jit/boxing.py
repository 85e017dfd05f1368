"""Keeps Python out of the return of an array. Numba's wrapper would unpickle the class `ndarray` for each."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import binding
from numba.core.pythonapi import PythonAPI

_ARRAY_CLASS = "smallops_array_class"  # a symbol, so that the code can be cached
_serialize_object = PythonAPI.serialize_object
_unserialize = PythonAPI.unserialize


@contextlib.contextmanager
def linking_the_array_class() -> Iterator[None]:
    """Have all that Numba compiles in the block link to that class. Hold Numba's lock."""
    before = PythonAPI.serialize_object, PythonAPI.unserialize
    try:
        PythonAPI.serialize_object = lambda api, item: item if item is np.ndarray else _serialize_object(api, item)
        PythonAPI.unserialize = _load
        yield
    finally:
        PythonAPI.serialize_object, PythonAPI.unserialize = before


def _load(api: Any, serialized: object) -> object:
    if serialized is not np.ndarray:
        return _unserialize(api, serialized)
    api.incref(found := api.get_c_object(_ARRAY_CLASS))
    return found


binding.add_symbol(_ARRAY_CLASS, id(np.ndarray))
