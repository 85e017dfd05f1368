"""The graph: pieces of memory, views of them, and the ops that read and write them.

A view op is no node. Each operand says which elements of which *root* it has, so aliasing is plain to see.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch._ops import OpOverload

from smallops.dispatch.op import Op
from smallops.dispatch.program import Pointwise
from smallops.dispatch.trees import Kwargs, leaves, mapped
from smallops.dispatch.values import extent
from smallops.fusion.graph.arithmetic import Arithmetic
from smallops.native.abi.libtorch import MAX_RANK
from smallops.native.abi.probe import DTYPES

_extent = functools.lru_cache(maxsize=4096)(extent)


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

    @property
    def is_addressable(self) -> bool:
        """Whether native code can deal with such a tensor."""
        return self.dtype in DTYPES and len(self.shape) <= MAX_RANK

    def new_tensor(self) -> torch.Tensor:
        """Return one whose memory has never been touched, so that a huge one costs nothing."""
        return torch.empty(0, dtype=self.dtype).set_(torch.UntypedStorage(self.nbytes), 0, self.shape, self.strides)


@dataclass(frozen=True, eq=False, slots=True)
class Root:
    """A tensor that is no view of another. One of just this class is an *intermediate*, which a node makes."""

    layout: Layout

    @property
    def whole(self) -> "View":
        return View(self, self.layout, 0)


@dataclass(frozen=True, eq=False, slots=True)
class Input(Root):
    """A tensor that a call finds: the argument in a slot, or else the `holder` itself or its gradient."""

    name: str
    argument: int = 0
    holder: torch.Tensor | None = None
    is_gradient: bool = False
    inference: bool = False
    requires_grad: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Constant(Root):
    """A tensor that only the graph knows, and that nothing changes."""

    tensor: torch.Tensor


@dataclass(frozen=True, slots=True)
class View:
    root: Root
    layout: Layout
    start: int  # in elements, from the root's first
    requires_grad: bool = False  # only a routine can tell, since ATen ops are seen below autograd

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.layout == self.root.layout

    def on(self, root: Root) -> "View":
        return View(root, self.layout, self.start, self.requires_grad)


@dataclass(frozen=True)
class Form:
    """An operand whose elements do not matter, such as that of `ones_like`."""

    layout: Layout

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype


@dataclass(frozen=True)
class Symbol:
    """A number that is worked out at each call: its place in the graph's `Arithmetic`, and its value when recorded."""

    place: int
    example: object = field(compare=False)


def assert_true(flag: torch.Tensor, place: str) -> None:
    """The op of a node that validates."""
    if not flag:
        raise ValueError(f"a value is outside what a distribution or a function allows, at {place}")


@dataclass(frozen=True, eq=False)
class Node:
    """One call, with a `View`, a `Form` or a `Symbol` for each operand that is no constant.

    Attributes:
        op: An ATen op, a routine, a `kernel` or `assert_true`.
        results: For each leaf of what it returns, the view of a new root, or else None.
        writes: The roots that it changes.
        may_raise: Whether there are values for which it is an error.
        draws: Whether it moves a random generator.
        formula: How an elementwise op works out one element.
        only_allocates: Whether it leaves its results' values unspecified, and so needs no step.
        left_to_torch: Why it was not one of smallops' kernels that made it when it was recorded.
    """

    name: str
    op: OpOverload | Op | Callable[..., object]
    args: tuple[object, ...]
    kwargs: Kwargs = field(default_factory=dict)
    results: tuple[View | None, ...] = ()
    writes: tuple[Root, ...] = ()
    may_raise: bool = False
    draws: bool = False
    formula: Pointwise | None = None
    only_allocates: bool = False
    left_to_torch: str = ""

    @functools.cached_property
    def operands(self) -> list[object]:
        return leaves((self.args, self.kwargs))

    @functools.cached_property
    def reads(self) -> tuple[Root, ...]:
        """The roots of its operands, including those that it writes."""
        return tuple(dict.fromkeys(each.root for each in self.operands if type(each) is View))

    @functools.cached_property
    def makes(self) -> tuple[Root, ...]:
        return tuple(view.root for view in self.results if view)

    @property
    def has_effects(self) -> bool:
        """Whether it changes something that outlasts the call."""
        return self.draws or any(isinstance(root, Input) for root in self.writes)

    def substituted(self, roots: Mapping[Root, Root]) -> "Node":
        """Return the node with other roots in the place of some."""
        if not roots or roots.keys().isdisjoint((*self.reads, *self.makes)):
            return self

        def moved(leaf: object) -> object:
            return leaf.on(roots[leaf.root]) if type(leaf) is View and leaf.root in roots else leaf

        args, kwargs, results, formula = mapped(moved, (self.args, self.kwargs, self.results, self.formula))
        writes = tuple(roots.get(root, root) for root in self.writes)
        return replace(self, args=args, kwargs=kwargs, results=results, formula=formula, writes=writes)


@dataclass(frozen=True, slots=True)
class Output:
    """A tensor that outlasts the call."""

    view: View
    is_input: bool  # the very object
    inference: bool
    tracked: bool  # whether autograd knows it as a view of an input
    version: int
    identity: int  # two objects may be alike in all else


@dataclass(frozen=True)
class Container:
    """A tuple, a list or a dict that a call makes and returns."""

    blank: object  # of the same class, with the same keys
    items: tuple[object, ...]
    attributes: object  # a container too, for a state dict, or else None


@dataclass(frozen=True, eq=False)
class Graph:
    """All that a call does.

    Attributes:
        result: An `Output`, a `Symbol`, a `Container` of such things, or any other object, which is returned as it is.
        gradients: The tensors whose `.grad` it assigns, each with an `Output` or None.
        version_bumps: How far it moves the version counters of inputs.
        touches: Calls that mark the entries of Python caches which it used.
    """

    inputs: tuple[Input, ...]
    arithmetic: Arithmetic
    nodes: tuple[Node, ...] = ()
    result: object = None
    gradients: tuple[tuple[torch.Tensor, object], ...] = ()
    version_bumps: tuple[tuple[Input, int], ...] = ()
    touches: tuple[Callable[[], object], ...] = ()

    @functools.cached_property
    def outputs(self) -> Mapping[Root, list[Output]]:
        """The tensors that outlast a call, by their roots."""
        by_root: dict[Root, list[Output]] = {}
        found = (each for value in (self.result, *(grad for _, grad in self.gradients)) for each in _outputs_in(value))
        for output in dict.fromkeys(found):
            by_root.setdefault(output.view.root, []).append(output)
        return by_root

    def with_outputs(self, views: Mapping[Root, View]) -> "Graph":
        """Return the graph with other views for the outputs on some roots."""

        def changed(value: object) -> object:
            if type(value) is Container:
                return Container(value.blank, tuple(map(changed, value.items)), changed(value.attributes))
            if type(value) is Output and value.view.root in views:
                return replace(value, view=views[value.view.root])
            return value

        gradients = tuple((holder, changed(grad)) for holder, grad in self.gradients)
        return replace(self, result=changed(self.result), gradients=gradients)


def _outputs_in(value: object) -> Iterator[Output]:
    if type(value) is Output:
        yield value
    elif type(value) is Container:
        for item in (*value.items, value.attributes):
            yield from _outputs_in(item)
