"""An *overload* is a kernel compiled for one list of types. This is how Python calls one."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from smallops.compiler.structs import WORD
from smallops.dispatch.trees import Args, mapped, tensors_in
from smallops.jit import arrays, seeding
from smallops.jit.traits import Traits
from smallops.native import startup
from smallops.native.abi.function import class_holding
from smallops.native.abi.jit import JitOverload
from smallops.native.runtime.jit import calls, forms
from smallops.ops.functions import FUNCTIONS

AS_PLAIN_PYTHON = Traits(generators=0, draws=False, seeds=False, is_closed=False, needs_gil=True, is_pure=False)

_Native: Any = class_holding(JitOverload)
_with_tensors = functools.partial(arrays.with_tensors, make=FUNCTIONS["tensor"].__smallops__.quiet)


class Overload(_Native):
    """A kernel's code for one list of types, and what is known of it.

    Attributes:
        entry_point: The code. It takes arrays for tensors, and does not check their types.
        returns: What it returns.
        written: The names of the parameters that it writes to. The compiler has proved that it leaves the rest alone.
        is_direct: Whether no Python runs in a call, from its arguments to its result.
    """

    def __init__(
        self,
        name: str,
        entry_point: Callable[..., object],
        traits: Traits,
        returns: arrays.Returns,
        names: list[str],
        written: Collection[str],
    ) -> None:
        self.entry_point = entry_point
        self.traits = traits
        self.returns = returns
        self.written = written
        self.is_direct = traits.is_closed and returns.is_flat and not returns.is_named
        self._name = name
        self._names = names
        self._form: bytes | None = None
        self._written = bytes(name in written for name in names)
        self._shells: list[object] = []
        self._types: list[type] = []  # the form holds their addresses
        if traits.generators:
            seeding.connect()
        record = JitOverload(id(self))
        record.entry_point = id(entry_point)
        record.written = id(self._written)
        record.generators = traits.generators
        record.draws = traits.draws
        record.convert = 0 if returns.is_flat else id(_with_tensors)
        record.shells = id(self._shells) if self.is_direct else 0

    def needs_key(self) -> bool:
        return self.traits.draws and bool(seeding.keyed_generators() & self.traits.generators)

    def written_tensors(self, args: Args) -> list[torch.Tensor]:
        given = [value for name, value in zip(self._names, args, strict=True) if name in self.written]
        return list({id(each): each for each in tensors_in(given)}.values())

    def count_writes(self, args: Args) -> None:
        written = self.written_tensors(args)
        if not torch.is_inference_mode_enabled() and any(each.is_inference() for each in written):
            raise RuntimeError(f"{self._name}() writes to an inference tensor outside inference mode")
        torch.autograd.graph.increment_version(written)

    def learn(self, args: Args) -> bool:
        """Let native code make the calls whose arguments have the form of these. Return whether that is new."""
        form = startup.builtin(forms.form_of, None)(*args)
        if self._form is not None or (args and not form):
            return False
        self._form = form
        self._types = arrays.types_in(args)
        self._shells += [None] * (len(form) // WORD)
        JitOverload(id(self)).form = id(form)
        return True

    def call_natively(self, *args: object) -> object:
        """Call the code on some arguments and a key, and count no writes. It may return `NotImplemented`."""
        return NotImplemented if self._form is None else _call_overload()(self, *args)

    def call(self, args: Args, key: float, with_checks: Callable[[object], object]) -> object:
        """Call the code on any tensors, and count no writes."""
        generators = self.traits.generators
        with arrays.on_host(args, set(map(id, self.written_tensors(args)))) as hosted:
            viewed = arrays.as_arrays(self._names, mapped(with_checks, hosted), self.written)
            with seeding.keyed(generators, key) if generators else contextlib.nullcontext():
                result = self.entry_point(*viewed)
        device = next((tensor.device for tensor in tensors_in(args) if not tensor.is_cpu), "cpu")
        return arrays.with_tensors(result, functools.partial(torch.tensor, device=device))


@functools.cache
def _call_overload() -> Callable[..., object]:
    return startup.builtin(calls.call_overload, NotImplemented)
