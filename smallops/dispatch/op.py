"""The op record: the one definition from which functions, tests, benchmarks and docs derive."""

from __future__ import annotations

import enum
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from smallops.dispatch.values import GeneratorArgument, NumberArgument, ndarray
from smallops.native.abi.probe import DTYPES

_CONSTANTS = (..., *DTYPES, "cpu", torch.device("cpu"), torch.strided, torch.contiguous_format, torch.preserve_format)


class Accuracy(enum.Enum):
    """How an op's floating-point values compare. Integer work is always exact."""

    EXACT = "exact"  # the same bits as torch
    ULP = "4 ulp"  # within 4 ulp of the true value
    ROUNDING = "rounding"  # an error against float64 that is comparable to torch's own


class NumberUse(enum.Enum):
    """What torch does with a Python number that it is given for an op. It tells `fuse` whether that may change."""

    UNKNOWN = enum.auto()  # torch may branch on the value, so a recording pins it. This is always safe.
    OPERAND = enum.auto()  # torch only passes the number on to the ATen op
    LIKE_A_TENSOR = enum.auto()  # as for OPERAND, and a tensor of that value gives the same result and gradient
    NOT_IN_GRADIENT = enum.auto()  # as for OPERAND, and the backward pass has no need of it


@dataclass(frozen=True)
class Crossovers:
    """Where an op changes route. Work that none of these covers goes to torch.

    Attributes:
        numba: Work up to this runs in native kernels.
        numpy: Work above `numba` and up to this runs in NumPy, if the op has that route.
        cuda: Work above both `numpy` and this runs on the GPU, unless it is None.
        serial: Work up to this keeps the kernels on one thread. If it is None, they are timed as they run to find out.
    """

    numba: int
    numpy: int
    cuda: int | None = None
    serial: int | None = None


class Sample(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, object]


def sample(*args: object, **kwargs: object) -> Sample:
    return Sample(args, kwargs)


# Turns an ATen call into a call of an op. It takes a callable that stands for the op, and then ATen's arguments. It
# returns what that callable gives for the op's arguments, or None if the op cannot make this call.
Adapter = Callable[..., object]


class TensorMaker(Protocol):
    """Makes a tensor of values on which every op is defined: by default, of `size` elements."""

    size: int
    dtype: torch.dtype

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor: ...


@dataclass(frozen=True, eq=False)
class Op:
    """One operation.

    Attributes:
        name: Its public name, below `smallops`.
        reference: The torch function that it stands for, and that gets every call not planned for.
        reference_name: What torch's documentation calls the reference.
        signature: Its parameters, annotated as the public stub shows them.
        rule: A function whose annotations say what the planner accepts for each parameter. Numbers
            given for a `Number` are read at run time; every other value is part of the call's signature.
        summary: What it computes, and which calls it leaves to torch where that is not obvious.
        lower: Given a `PlanBuilder`, adds the steps for its call and returns what that returns. It raises
            `UnsupportedError` to send calls of that signature to torch.
        accuracy: What is promised of its values.
        samples: Makes valid calls, of which the first is the typical one.
        dtypes: The input dtypes for which its samples are valid, the typical one first.
        functional: The op of which this is the in-place form.
        aten: The ATen overloads that it stands for besides those of its own name, each with an adapter
            if their arguments differ.
        methods: The operators and methods of `Tensor` that it stands for besides that of its own name.
        is_method: Whether the `Tensor` method of its name, if there is one, has the same parameters.
        numbers: What torch does with its numbers.
        differentiable: Whether torch gives its result a gradient.
        uninitialised: Whether its result's values are unspecified.
        polymorphic: Whether `lower` can plan at once for dense operands of any one shape.
        any_size: Whether the work can be small although an argument is large, as in indexing.
        numpy: A NumPy function that does the heart of the op, for `lower` to use.
        offloads: Whether it is heavy enough to be worth sending to a GPU, transfers included.
        uses_threads: Whether its kernels run in chunks, and so keep up with torch on any number of threads.
        overwrites: Whether torch writes every element of a tensor that the op changes. Unless it does, a plan that
            writes keeps the GIL: its kernels may put back the other elements, to which another thread may be writing.
        ignores_grad: Whether it works as if grad mode were off, as an optimizer does.
        portable: Whether its plans are worth running from Python, in portable mode.
        overhead: The fixed cost of torch's function, in units of one usual call.
        pinned: Crossovers to use instead of the thresholds, in a copy made for measuring.
        stands_in: Whether this is a copy that gets the calls of its reference, under `accelerate`.
        inlined: Whether this is a copy made for recordings, whose programs go into longer ones.
        threshold_factor: What the `numba` threshold is multiplied by, in a copy made for recordings.
    """

    name: str
    reference: Callable[..., Any]
    reference_name: str
    signature: inspect.Signature
    rule: Callable[..., object]
    summary: str
    lower: Callable[..., object]
    accuracy: Accuracy
    samples: Callable[[TensorMaker], list[Sample]]
    dtypes: tuple[torch.dtype, ...]
    functional: Op | None = None
    aten: Mapping[str, Adapter | None] = field(default_factory=dict)
    methods: tuple[str, ...] = ()
    is_method: bool = True
    numbers: NumberUse = NumberUse.UNKNOWN
    differentiable: bool = True
    uninitialised: bool = False
    polymorphic: bool = False
    any_size: bool = False
    numpy: Callable[..., object] | None = None
    offloads: bool = False
    uses_threads: bool = False
    overwrites: bool = False
    ignores_grad: bool = False
    portable: bool = False
    overhead: int = 1
    pinned: Crossovers | None = None
    stands_in: bool = False
    inlined: bool = False
    threshold_factor: int = 1

    constants: ClassVar[tuple[object, ...]] = _CONSTANTS  # the objects that an option may be

    def in_place_of(self, reference: Callable[..., Any]) -> Op:
        return replace(self, reference=reference, ignores_grad=not self.differentiable, stands_in=True)

    @property
    def routes(self) -> tuple[str, ...]:
        """The routes that the op has besides torch."""
        return ("numba", *["numpy"] * bool(self.numpy), *["cuda"] * self.offloads)

    @property
    def thresholds(self) -> tuple[str, ...]:
        """The fields of `Crossovers` that are measured for the op."""
        return (*self.routes, *["serial"] * self.uses_threads)

    @property
    def doc(self) -> str:
        return f"{self.summary}\n\nThe arguments, the result and the errors are those of `{self.reference_name}`."

    @property
    def writes(self) -> bool:
        """Whether it changes arguments, which torch's convention shows in the name."""
        return self.name.endswith("_")

    @functools.cached_property
    def draws(self) -> bool:
        return bool(parameters_taking(self.rule, GeneratorArgument))

    @functools.cached_property
    def run_time_names(self) -> list[str]:
        """The parameters whose numbers are read at run time. That includes those that also take an array."""
        return parameters_taking(self.rule, NumberArgument, ndarray, Any)

    @property
    def vocabulary(self) -> tuple[object, ...]:
        """The keywords and options that the entry knows. The entry holds the tuple's address, so it is made once."""
        literals = (each for hint in parameter_types(self.rule).values() for each in _parts(hint) if type(each) is str)
        words = (*self.signature.parameters, None, *map(sys.intern, literals), *self.constants)
        return vars(self).setdefault("_vocabulary", words)


@functools.cache
def parameter_types(rule: Callable[..., object]) -> dict[str, object]:
    return {name: hint for name, hint in typing.get_type_hints(rule).items() if name not in ("plan", "return")}


def parameters_taking(rule: Callable[..., object], *kinds: object) -> list[str]:
    """Return the parameters that may be given one of some types, at any depth."""
    return [name for name, hint in parameter_types(rule).items() if any(each in kinds for each in _parts(hint))]


def _parts(hint: object) -> Iterator[object]:
    yield typing.get_origin(hint) or hint
    for each in typing.get_args(hint):
        yield from _parts(each)


OPS: dict[str, Op] = {}  # every op by name; importing `smallops` fills it
