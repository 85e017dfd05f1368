"""What a recording holds: pieces of memory, views of them, and the calls that read and write them."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from smallops.dispatch.values import extent, version_of
from smallops.fusion.fragment import Fragment

_CONTAINERS = (tuple, list, dict)
_extent = functools.lru_cache(maxsize=4096)(extent)


class UnrecordableError(RuntimeError):
    """A call cannot be fused. The message says why."""


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride())

    @property
    def extent(self) -> int:
        return _extent(self.shape, self.strides)

    @property
    def nbytes(self) -> int:
        return self.extent * self.dtype.itemsize

    @property
    def is_compact(self) -> bool:
        """Whether each element in the extent is used just once."""
        expected = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size != 1 and stride != expected:
                return False
            expected *= size
        return expected > 0


@dataclass(eq=False)
class Root:
    """A tensor that is no view of another in the recording. One that a call makes is an *intermediate*."""

    layout: Layout
    offset: int  # in its storage, while recording


@dataclass(eq=False)
class External(Root):
    """A root that the function finds: an argument, the gradient of a `holder`, or else this very tensor."""

    tensor: torch.Tensor
    argument: int = 0  # its slot
    holder: torch.Tensor | None = None
    writes: int = 0

    def __post_init__(self) -> None:
        self.version = version_of(self.tensor)
        self.autograd = self.tensor.requires_grad, self.tensor.grad_fn


@dataclass(frozen=True)
class View:
    root: Root
    layout: Layout
    start: int  # in elements, from the root's first

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.layout == self.root.layout


@dataclass(frozen=True)
class Symbol:
    """A number that is worked out at each call: its place on the `numbers.Tape`."""

    place: int


@dataclass(eq=False)
class Node:
    """One call. `function` makes it in torch, given tensors and numbers for the `View`s and `Symbol`s."""

    name: str
    function: Callable[..., Any] | None  # None for an assertion, and where memory is only set aside
    args: Any
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: list[Root | None] = field(default_factory=list)  # for each leaf of what it returns, if that is new
    fragment: Fragment | None = None  # the native steps, for these `operands` by slot
    operands: dict[int, Any] = field(default_factory=dict)
    note: str = ""  # why it has no fragment, or an assertion's message
    has_effects: bool = False  # on anything that outlasts the call
    draws: bool = False  # from a random generator, which is such an effect
    made_as: dict[Root, Layout] = field(default_factory=dict)  # a returned root may since have been given another

    @property
    def reads(self) -> list[Root]:
        return list(dict.fromkeys(each.root for each in leaves((self.args, self.kwargs)) if isinstance(each, View)))

    @property
    def makes(self) -> list[Root]:
        return [root for root in self.results if root]

    @property
    def is_for_torch(self) -> bool:
        return self.function is not None and self.fragment is None


def leaves(value: Any) -> list[Any]:
    if not issubclass(type(value), _CONTAINERS):
        return [value]
    found = []
    for item in value.values() if isinstance(value, dict) else value:
        if issubclass(type(item), _CONTAINERS):
            found += leaves(item)
        else:
            found.append(item)
    return found


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to the leaves. A container in which none changes is not rebuilt."""
    if not issubclass(type(value), _CONTAINERS):
        return function(value)
    old = value.values() if isinstance(value, dict) else value
    new = [mapped(function, item) if issubclass(type(item), _CONTAINERS) else function(item) for item in old]
    return value if all(map(operator.is_, old, new)) else rebuilt(value, new)


def rebuilt(container: Any, items: list[Any]) -> Any:
    if isinstance(container, dict):
        return type(container)(zip(container, items, strict=True))
    return container._make(items) if hasattr(container, "_make") else type(container)(items)
