"""A *version* is a function compiled for one state of its code and of the variables that it uses."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch

from smallops.compiler.target import CompilerUnavailableError
from smallops.dispatch.freezing import is_frozen
from smallops.dispatch.trees import Args, mapped
from smallops.graph.ir import Layout
from smallops.jit import arrays
from smallops.jit.frozen import Frozen, Jitted, as_jitted
from smallops.jit.overloads import AS_PLAIN_PYTHON, Overload
from smallops.jit.parameters import Parameters
from smallops.native import startup
from smallops.native.abi import raw
from smallops.native.abi.function import class_holding
from smallops.native.abi.jit import JitVersion
from smallops.native.abi.plan import Words
from smallops.observer import checker

_Native: Any = class_holding(JitVersion)
_BY_CLASS = (float, bool, complex, str, type(None), np.number, np.bool_)  # Numba's type follows from their class


class Version(_Native):
    """A function and its overloads, for the values that are `frozen` into them.

    Attributes:
        function: Numba's dispatcher, or the plain function if there is no Numba or it is switched off.
    """

    def __init__(self, jitted: Jitted) -> None:
        self.frozen = Frozen(jitted)
        self.function: Any = jitted.function
        self._jitted = jitted
        self._name = jitted.function.__name__
        self._overloads: dict[object, Overload] = {}  # by the `_kind` of the arguments
        self._with_forms: list[Overload] = []
        self._guards: checker.Checker | None = None
        self._helpers: dict[object, Version] = {}
        with contextlib.suppress(ImportError):
            from smallops.jit import compiling

            self.function = compiling.dispatcher_for(jitted, self.frozen)
        self.is_compiled = self.function is not jitted.function

    @functools.cached_property
    def parameters(self) -> Parameters:
        """The function's parameters. They are found lazily, since a helper may have `*args`, which a kernel may not."""
        return Parameters(self._jitted.function)

    def is_current(self) -> bool:
        """Return whether its code is right for the present values."""
        if not self.frozen.is_current():
            if not (frozen := Frozen(self._jitted)).means_the_same_as(self.frozen):
                return False
            self.frozen = frozen
        return True

    def connect(self) -> bool:
        """Let native code check that the version is current, and bind its parameters. Return whether it can."""
        if self._guards and self._guards.first_broken() is None:
            return True
        with contextlib.suppress(CompilerUnavailableError):
            if startup.mode().entry:
                checker.load()
                guards = checker.Checker(self.frozen.guards())
                record = JitVersion(id(self))
                self.parameters.describe(record)
                record.overloads = id(self._with_forms)
                packed = (raw.Word * 3)(*guards.phases[0])
                record.guards = Words(raw.address_of(packed)).items
                self._guards, self._packed = guards, packed
                return guards.first_broken() is None
        return False

    def overload_for(self, args: Args) -> Overload:
        """Return the code for some arguments in order, which is compiled if need be."""
        if (kind := self._kind(args)) not in self._overloads:
            self.check_not_frozen()
            self._overloads[kind] = self._compile(args)
        return self._overloads[kind]

    def check_not_frozen(self) -> None:
        if is_frozen() and self.is_compiled:
            cause = "has not been called with these types and the present values of its globals"
            raise RuntimeError(f"{self._name}() {cause}, and smallops is frozen")

    def scalar_result(self, dtype: np.dtype[Any], count: int) -> object:
        """Return the dtype of the result for `count` numbers of a dtype. If it is no number, return what it is."""
        if not self.is_compiled:
            return np.asarray(self.function(*np.ones(count, dtype))).dtype
        from smallops.jit import compiling

        return compiling.scalar_result(self.function, dtype, count, self._jitted.signatures)

    def learn(self, overload: Overload, args: Args) -> None:
        """Have native code make the later calls whose arguments have the form of these."""
        if self._guards and overload.learn(args):
            self._with_forms.append(overload)

    def with_checks(self, argument: object) -> object:
        """Return an argument as it is, or if it is a compiled helper, a copy of that with bounds checks."""
        if not (self._jitted.options["boundscheck"] and self.is_compiled and (jitted := as_jitted(argument))):
            return argument
        if argument not in self._helpers or not self._helpers[argument].is_current():
            self._helpers[argument] = Version(jitted._replace(options={**jitted.options, "boundscheck": True}))
        return self._helpers[argument].function

    def _compile(self, args: Args) -> Overload:
        """Compile for some arguments. As many as possible are read-only arrays, which shows what is written."""
        names = self.parameters.names
        if not self.is_compiled:
            return Overload(self._name, self.function, AS_PLAIN_PYTHON, arrays.Returns(), names, names)
        from smallops.jit import compiling

        likely = compiling.assigned(self._jitted.function)
        others = dict.fromkeys(name for name, _ in self.parameters.tensors(args) if name not in likely)
        guesses = [likely, *(likely | {name} for name in others), set(names)]
        with arrays.on_host(mapped(self.with_checks, args), ()) as hosted:
            choices = [arrays.as_arrays(names, hosted, each) for each in guesses]
        index, code, traits = compiling.compile_first(self.function, choices, self._jitted.signatures)
        return Overload(self._name, code.entry_point, traits, compiling.returns_of(code), names, guesses[index])

    def _kind(self, value: Any) -> object:
        """Return all that decides the type which Numba gives a value."""
        if isinstance(value, tuple | list):
            return type(value), *map(self._kind, value)
        if isinstance(value, torch.Tensor):
            dtype, shape, strides = layout = Layout.of(value)
            by_rows = layout.is_dense or not layout.extent
            return dtype, len(shape), by_rows, by_rows or Layout(dtype, shape[::-1], strides[::-1]).is_dense
        if isinstance(value, _BY_CLASS) or not self.is_compiled or (type(value) is int and abs(value) < 1 << 63):
            return getattr(value, "dtype", None), type(value)
        from numba import typeof

        return typeof(self.with_checks(value))
