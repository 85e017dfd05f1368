"""The op record: the one definition from which functions, tests, benchmarks and docs derive."""

from __future__ import annotations

import enum
import functools
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import torch

from smallops.native.abi.probe import DTYPES

if TYPE_CHECKING:
    from smallops.dispatch.builder import PlanBuilder
    from smallops.dispatch.signature import Call


_CONSTANTS = (..., *DTYPES, "cpu", torch.device("cpu"), torch.strided, torch.contiguous_format, torch.preserve_format)


class Accuracy(enum.Enum):
    """How an op's floating-point values compare. Integer work is always exact."""

    EXACT = "exact"  # the same bits as torch
    ULP = "4 ulp"  # within 4 ulp of the true value
    ROUNDING = "rounding"  # an error against float64 that is comparable to torch's own


@dataclass(frozen=True)
class Crossovers:
    """Where an op changes route. Work that none of these covers goes to torch.

    Attributes:
        numba: Work up to this runs in native kernels.
        numpy: Work above `numba` and up to this runs in NumPy, if the op has that route.
        cuda: Work above both `numpy` and this runs on the GPU, unless it is None.
    """

    numba: int
    numpy: int
    cuda: int | None = None


class Sample(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def sample(*args: Any, **kwargs: Any) -> Sample:
    return Sample(args, kwargs)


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
        signature: Its parameters, annotated with text. Numbers given for one annotated `Number`
            are read at run time; every other value is part of the call's signature.
        summary: What it computes, and which calls it leaves to torch where that is not obvious.
        lower: Adds the steps for a call to a plan, and returns what the call returns. It raises
            `UnsupportedError` to send calls of that signature to torch.
        accuracy: What is promised of its values.
        samples: Makes valid calls, of which the first is the typical one.
        dtypes: The input dtypes for which its samples are valid, the typical one first.
        functional: The op of which this is the in-place form.
        polymorphic: Whether `lower` can plan at once for dense operands of any one shape.
        any_size: Whether the work can be small although an argument is large, as in indexing.
        numpy: A NumPy function that does the heart of the op, for `lower` to use.
        offloads: Whether it is heavy enough to be worth sending to a GPU, transfers included.
        ignores_grad: Whether it works as if grad mode were off, as an optimizer does.
        portable: Whether its plans are worth running from Python, in portable mode.
        pinned: Crossovers to use instead of the thresholds, in a copy made for measuring.
        allowance: How many times its `numba` threshold it takes on, in a copy made for recordings.
    """

    name: str
    reference: Callable[..., Any]
    reference_name: str
    signature: inspect.Signature
    summary: str
    lower: Callable[[PlanBuilder, Call], Any]
    accuracy: Accuracy
    samples: Callable[[TensorMaker], list[Sample]]
    dtypes: tuple[torch.dtype, ...]
    functional: Op | None = None
    polymorphic: bool = False
    any_size: bool = False
    numpy: Callable[..., Any] | None = None
    offloads: bool = False
    ignores_grad: bool = False
    portable: bool = False
    pinned: Crossovers | None = None
    allowance: int = 1
    vocabulary: tuple[object, ...] = field(init=False)

    constants: ClassVar[tuple[object, ...]] = _CONSTANTS  # the objects that an option may be
    run_time_types: ClassVar[str] = "Number"  # a pattern for the annotations whose numbers are read at run time

    def __post_init__(self) -> None:
        annotations = " ".join(str(parameter.annotation) for parameter in self.signature.parameters.values())
        options = map(sys.intern, re.findall(r"""["'](\w+)["']""", annotations))
        object.__setattr__(self, "vocabulary", (*self.signature.parameters, None, *options, *self.constants))

    @property
    def routes(self) -> tuple[str, ...]:
        """Those that it has besides torch."""
        return ("numba", *["numpy"] * bool(self.numpy), *["cuda"] * self.offloads)

    @property
    def doc(self) -> str:
        return f"{self.summary}\n\nThe arguments, the result and the errors are those of `{self.reference_name}`."

    @functools.cached_property
    def run_time_names(self) -> set[str]:
        """The parameters whose numbers are read at run time."""
        parameters = self.signature.parameters.values()
        return {each.name for each in parameters if re.search(self.run_time_types, str(each.annotation))}


OPS: dict[str, Op] = {}  # by name; importing `smallops` fills it
