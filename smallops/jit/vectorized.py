"""`vectorize`, and the callable that it returns."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from smallops.dispatch import active_recording
from smallops.dispatch.function import UNLIMITED, Handle, NativeFunction, OpDispatcher
from smallops.dispatch.op import Accuracy, Crossovers, Op
from smallops.fusion.pickling import reduced
from smallops.fusion.reloading import Reloadable
from smallops.jit.decorator import Kernel, source_of
from smallops.jit.elementwise import Elementwise
from smallops.jit.frozen import Jitted
from smallops.jit.versions import Version
from smallops.native.abi.plan import Frame
from smallops.system.trust import Trust, trusted

_OUT = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)


def vectorize(function: Callable[..., object], /) -> Callable[..., torch.Tensor]:
    """Turn a function of numbers into an elementwise op on tensors. Numba compiles it.

    >>> @vectorize
    ... def leaky_square(x, slope=0.25):
    ...     return x * x if x > 0 else slope * x
    >>> leaky_square(torch.tensor([0.5, -3.0]))
    tensor([ 0.2500, -0.7500])

    The operands are tensors or numbers. They are broadcast and promoted as in torch, and it takes `out=`. It has no
    gradient, so a tensor that needs one is an error.
    """
    return Vectorized(function)


class Vectorized(NativeFunction, Reloadable):
    """The callable that `vectorize` returns."""

    __smallops__: "_Dispatcher"

    def __init__(self, function: Callable[..., object]) -> None:
        # As in Numba's own, dividing by zero gives what it does in NumPy. That also lets the loop vectorise.
        jitted = source_of("vectorize", function, error_model="numpy", forceinline=True)
        parameters = inspect.signature(jitted.function).parameters
        if not parameters or "out" in parameters:
            raise TypeError(f"vectorize(): {jitted.function.__name__} must have parameters, and none named `out`")
        functools.update_wrapper(self, jitted.function)
        self._decorated = function
        self._scalar = Kernel(jitted, check_bounds=True)
        self._jitted = self._scalar._jitted  # noqa: SLF001 - a public name could hide one of the function's
        super().__init__(_Dispatcher(self, self._scalar, jitted))

    def __reduce__(self) -> Any:
        return reduced(self, "vectorize", self._decorated)

    def __repr__(self) -> str:
        return f"<vectorized {self._decorated!r}>"

    @property
    def __signature__(self) -> inspect.Signature:
        return _signature_of(self._jitted.function)

    @property
    def _numba_type_(self) -> object:
        """The scalar function's type in Numba, through which other compiled functions can call it on numbers."""
        return self._scalar._numba_type_

    def version_guard(self) -> tuple[Callable[..., object], object]:
        return self._scalar.version_guard()


class _Dispatcher(OpDispatcher):
    """Has an op for each version of the scalar function, so that no plan outlasts its version."""

    def __init__(self, handle: Vectorized, scalar: Kernel, jitted: Jitted) -> None:
        function = jitted.function
        name = f"vectorize({function.__name__})"
        self._scalar = scalar
        self._function = function
        self._elementwise = Elementwise(scalar, function.__name__, bool(jitted.signatures))
        self._version: Version | None = None
        op = Op(
            name=name,
            reference=self._call,
            reference_name=function.__name__,
            summary="",
            lower=lambda plan: None,
            accuracy=Accuracy.ROUNDING,
            samples=lambda make: [],
            dtypes=(),
            differentiable=False,
            polymorphic=True,
            uses_threads=True,
            overwrites=True,
            pinned=Crossovers(UNLIMITED, UNLIMITED),
            **self._parameters(),
        )
        super().__init__(handle, name, op)

    def on_miss(self, frame: Frame, caller: Handle) -> object:
        return None if self._renew() else super().on_miss(frame, caller)  # the entry then reads the call again

    def _renew(self) -> bool:
        """Bring the op up to date, and return whether it was not."""
        if (version := self._scalar.current_version()) is self._version:
            return False
        self.replace_op(
            replace(self.op, lower=functools.partial(self._elementwise.lower, version), **self._parameters())
        )
        self._version = version
        return True

    def _parameters(self) -> dict[str, Any]:
        signature = _signature_of(self._function)

        def rule() -> None: ...

        rule.__annotations__ = dict.fromkeys(signature.parameters, Any)  # so that all numbers are read at run time
        return {"signature": signature, "rule": rule}

    @trusted(Trust.OPAQUE)  # only a first call compiles, so the observer must not see that
    def _call(self, /, *args: object, **kwargs: object) -> object:
        """Make a call that no plan has made."""
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._call)(*args, **kwargs)
        if not (recorder := active_recording.current()):
            self._renew()
            return self._in_python(*args, **kwargs)
        recorder.call_unwatched(self._renew)
        is_differentiable = torch.is_grad_enabled() and any(
            isinstance(each, torch.Tensor) and each.requires_grad for each in (*args, *kwargs.values())
        )
        if is_differentiable or recorder.call_unwatched(self.explain, args, kwargs).route != "numba":
            return self._in_python(*args, **kwargs)
        return recorder.splice(self.op, self._in_python, args, kwargs)

    def _in_python(self, /, *args: object, **kwargs: object) -> torch.Tensor:
        try:
            bound = self.op.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.op.reference_name}(): {error}") from None
        return self._elementwise.in_python(bound)


def _signature_of(function: Callable[..., object]) -> inspect.Signature:
    return inspect.Signature([*inspect.signature(function).parameters.values(), _OUT])
