"""What Numba takes for constants when it compiles a function: its globals and its closure, and those of its helpers."""

import builtins
import cmath
import dis
import functools
import hashlib
import math
import operator
import random
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from smallops.fusion.capture.python.bytecode import nested
from smallops.fusion.capture.python.libraries import is_library_namespace
from smallops.fusion.capture.python.objects import stored_attribute

_MAX_COPIED_BYTES = 10**6  # Numba copies a contiguous array only up to this size, and else reads it where it lies
_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_LIBRARIES = (builtins, cmath, math, operator, random, np, np.linalg)


class Jitted(NamedTuple):
    """A function for Numba. If it has `signatures`, it is compiled for no others."""

    function: Any
    options: dict[str, Any]
    signatures: tuple[object, ...] = ()


def as_jitted(value: Any) -> Jitted | None:
    """Return what a `kernel` or a function under `numba.njit` was made of."""
    if type(value).__name__ == "CPUDispatcher":
        fixed = () if value._can_compile else tuple(each.signature for each in value.overloads.values())
        return Jitted(value.py_func, {**value.targetoptions, "locals": value.locals}, fixed)
    return value._jitted if type(value).__module__ == "smallops.jit.decorator" else None


def is_own_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and not is_library_namespace(vars(value))


@functools.lru_cache(maxsize=1024)
def global_names(code: types.CodeType) -> list[str]:
    instructions = (each for inner in nested(code) for each in dis.get_instructions(inner))
    return sorted({each.argval for each in instructions if each.opname == "LOAD_GLOBAL"})


class Frozen:
    """The values that a function has now.

    Attributes:
        digest: It differs whenever the compiled code could, unless that is due to one of the `strangers`.
        strangers: The values whose meaning to Numba is not known, such as the program's classes.
    """

    def __init__(self, jitted: Jitted) -> None:
        self.strangers: list[object] = []
        self._readers: list[Callable[[], object]] = []
        self._values: list[object] = []
        self._arrays: list[tuple[np.ndarray[Any, Any], bytes]] = []
        self._seen: dict[object, int] = {}
        self.digest = hashlib.sha256(repr(list(self._function(jitted))).encode()).hexdigest()

    def is_current(self) -> bool:
        """Return whether each name is still bound to the same object, and no array has been written to."""
        if not all(map(operator.is_, map(operator.call, self._readers), self._values)):
            return False
        return not self._arrays or all(array.tobytes() == content for array, content in self._arrays)

    def means_the_same_as(self, other: "Frozen") -> bool:
        return self.digest == other.digest and all(map(operator.is_, self.strangers, other.strangers))

    def _read(self, function: Callable[..., object], *args: object) -> Any:
        self._readers.append(reader := functools.partial(function, *args))
        self._values.append(value := reader())
        return value

    def _function(self, jitted: Jitted) -> Iterator[object]:
        function, options, signatures = jitted
        code = self._read(getattr, function, "__code__")
        yield repr(sorted(options.items())), repr(signatures), *map(_description, nested(code))
        values = [self._read(function.__globals__.get, name, NotImplemented) for name in global_names(code)]
        values += (self._read(stored_attribute, cell, "cell_contents") for cell in function.__closure__ or ())
        names = tuple(sorted({name for inner in nested(code) for name in inner.co_names}))
        yield from self._value((*values, function.__defaults__), names)

    def _value(self, value: Any, names: tuple[str, ...]) -> Iterator[object]:
        """`names` are those that may be looked up in a module."""
        if type(value) in _ATOMS or value is NotImplemented or isinstance(value, np.dtype):
            yield repr(value)
        elif isinstance(value, np.generic):
            yield repr(value.dtype), value.tobytes()
        elif isinstance(value, tuple):
            self.strangers += [type(value)] * (type(value) is not tuple)
            yield [list(self._value(item, names)) for item in value]
        elif type(value) is np.ndarray and (value.nbytes <= _MAX_COPIED_BYTES or not value.flags.forc):
            self._arrays.append((value, content := value.tobytes()))
            yield repr(value.dtype), value.shape, value.strides, content
        elif (jitted := as_jitted(value)) or is_own_module(value):
            is_new = (key := (id(value), () if jitted else names)) not in self._seen
            yield self._seen.setdefault(key, len(self._seen))
            if is_new and jitted:
                yield list(self._function(jitted))
            elif is_new:
                attributes = tuple(self._read(vars(value).get, name, NotImplemented) for name in names)
                yield from self._value(attributes, names)
        elif isinstance(value, types.ModuleType):
            yield "module", value.__name__
        else:
            name = str(getattr(value, "__name__", ""))
            homes = [module.__name__ for module in _LIBRARIES if vars(module).get(name) is value]
            self.strangers += [value] * (not homes)
            yield homes, name


def _description(code: types.CodeType) -> object:
    constants = [repr(each) for each in code.co_consts if not isinstance(each, types.CodeType)]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return code.co_argcount, code.co_code, code.co_exceptiontable, names, constants
