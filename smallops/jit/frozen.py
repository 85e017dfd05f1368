"""What Numba takes for constants when it compiles a function: its globals and its closure, and those of its helpers."""

import builtins
import cmath
import dis
import functools
import hashlib
import math
import operator
import random
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from smallops.compiler.dependencies import nested
from smallops.native.runtime.guards import FIELD, LOOKUP
from smallops.observer.guards import ABSENT, Guard, of_array
from smallops.observer.libraries import is_library_namespace
from smallops.observer.locations import Location

_MAX_COPIED_BYTES = 10**6  # Numba copies a contiguous array only up to this size, and else reads it where it lies
_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_DEFAULTS = ("__defaults__", "__kwdefaults__")
_LIBRARIES = (builtins, cmath, math, operator, random, np, np.linalg)


class Jitted(NamedTuple):
    """A function for Numba. If it has `signatures`, it is compiled for no others."""

    function: Any
    options: dict[str, Any]
    signatures: tuple[object, ...] = ()


def as_jitted(value: Any) -> Jitted | None:
    """Return what a `kernel`, a `vectorize` op or a function under `numba.njit` was made of."""
    if type(value) is Jitted:
        return value
    if type(value).__name__ == "CPUDispatcher":
        fixed = () if value._can_compile else tuple(each.signature for each in value.overloads.values())
        pipeline = value._compiler.pipeline_class
        own = {} if pipeline.__module__.startswith("numba.") else {"pipeline_class": pipeline}
        return Jitted(value.py_func, {**value.targetoptions, "locals": value.locals, **own}, fixed)
    return getattr(value, "_jitted", None) if type(value).__module__.startswith("smallops.jit.") else None


def is_own_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and not is_library_namespace(vars(value))


@functools.lru_cache(maxsize=1024)
def global_names(code: types.CodeType) -> list[str]:
    instructions = (each for inner in nested(code) for each in dis.get_instructions(inner))
    return sorted({each.argval for each in instructions if each.opname == "LOAD_GLOBAL"})


class Frozen:
    """A snapshot of the values that Numba would freeze into a function.

    Attributes:
        digest: A hash that differs whenever the compiled code could, unless there is an unknown value.
        has_unknown_value: Whether there is a value whose meaning to Numba is not known, such as a program's class.
    """

    def __init__(self, jitted: Jitted) -> None:
        self._names: set[str] = set()  # what any function may look up in a module, as they can pass modules on
        self._looked_up: tuple[str, ...] | None = None
        while self._looked_up != (names := tuple(sorted(self._names))):
            self.has_unknown_value = False
            self._looked_up = names
            self._seen: dict[int, int] = {}
            self._locations: list[Location] = []
            self._values: list[object] = []
            self._arrays: list[tuple[np.ndarray[Any, Any], bytes]] = []
            self.digest = hashlib.sha256(repr(list(self._function(jitted))).encode()).hexdigest()

    def is_current(self) -> bool:
        """Return whether each name is still bound to the same object, and no array has been written to."""
        if not all(map(operator.is_, map(Location.get, self._locations), self._values)):
            return False
        return not self._arrays or all(array.tobytes() == content for array, content in self._arrays)

    def means_the_same_as(self, other: "Frozen") -> bool:
        """Return whether code that was compiled under another snapshot is still right."""
        # Only numbers and strings may be new objects. For any other value, later compilations would read the old one.
        pairs = zip(self._values, other._values, strict=False)
        return self.digest == other.digest and all(a is b or isinstance(a, (*_ATOMS, np.number)) for a, b in pairs)

    def guards(self) -> list[Guard]:
        """Return the same test as `is_current`, for native code."""
        guards = [
            at.guard(ABSENT if value is None and at.key in _DEFAULTS else value, "")  # a function has a null for None
            for at, value in zip(self._locations, self._values, strict=True)
        ]
        return guards + [of_array(array, "", with_elements=True) for array, _ in self._arrays]

    def _read(self, kind: int, holder: object, key: str) -> Any:
        self._locations.append(location := Location(kind, holder, key))
        self._values.append(value := location.get())
        return value

    def _function(self, jitted: Jitted) -> Iterator[object]:
        function, options, signatures = jitted
        code, defaults = (self._read(FIELD, function, name) for name in ("__code__", "__defaults__"))
        if code.co_kwonlyargcount:
            self._read(FIELD, function, "__kwdefaults__")
        self._names.update(name for inner in nested(code) for name in inner.co_names)
        home = function.__globals__.get("__name__")  # which Numba imports when it loads the code
        is_importable = getattr(sys.modules.get(home), "__dict__", None) is function.__globals__
        self.has_unknown_value |= "pipeline_class" in options or not is_importable
        yield home, repr((sorted(options.items()), signatures))
        yield from map(_description, nested(code))
        values = [self._read(LOOKUP, function.__globals__, name) for name in global_names(code)]
        values += (self._read(FIELD, cell, "cell_contents") for cell in function.__closure__ or ())
        yield from self._value((*values, defaults))

    def _value(self, value: Any) -> Iterator[object]:
        if value is ABSENT:
            yield "absent"
        elif type(value) in _ATOMS or isinstance(value, np.dtype):
            yield repr(value)
        elif isinstance(value, np.generic):
            yield repr(value.dtype), value.tobytes()
        elif isinstance(value, tuple):
            self.has_unknown_value |= type(value) is not tuple
            yield [list(self._value(item)) for item in value]
        elif isinstance(value, np.ndarray) and (value.nbytes <= _MAX_COPIED_BYTES or not value.flags.forc):
            self._arrays.append((value, content := value.tobytes()))
            yield repr((type(value), value.dtype)), value.shape, value.strides, content
        elif (jitted := as_jitted(value)) or is_own_module(value):
            is_new = id(value) not in self._seen
            yield self._seen.setdefault(id(value), len(self._seen))
            if is_new:
                yield list(self._function(jitted) if jitted else self._module(value))
        elif isinstance(value, types.ModuleType):
            yield "module", value.__name__
        else:
            name = str(getattr(value, "__name__", ""))
            homes = [module.__name__ for module in _LIBRARIES if vars(module).get(name) is value]
            self.has_unknown_value |= not homes
            yield homes, name

    def _module(self, module: types.ModuleType) -> Iterator[object]:
        self.has_unknown_value |= type(module) is not types.ModuleType or "__getattr__" in vars(module)
        return self._value(tuple(self._read(LOOKUP, vars(module), name) for name in self._looked_up or ()))


def _description(code: types.CodeType) -> object:
    constants = [repr(each) for each in code.co_consts if not isinstance(each, types.CodeType)]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return code.co_argcount, code.co_code, code.co_exceptiontable, names, constants
