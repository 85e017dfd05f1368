"""The graph: pieces of memory, views of them, and the ops that read and write them.

View ops have no nodes. Each operand names its *root* and the elements that it covers, so aliasing is explicit.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import torch

from smallops.dispatch import sizes
from smallops.dispatch.op import Op
from smallops.dispatch.program import Pointwise
from smallops.dispatch.trees import Kwargs, leaves, mapped
from smallops.dispatch.values import Buffer, dense_strides, extent
from smallops.graph.arithmetic import Arithmetic
from smallops.graph.references import Reference
from smallops.native.abi import raw
from smallops.native.abi.libtorch import MAX_RANK
from smallops.native.abi.probe import DTYPES
from smallops.torch_internals import CreationMeta, OpOverload

_extent = functools.lru_cache(maxsize=4096)(extent)


class Layout(NamedTuple):
    """A tensor's dtype, shape and strides. In a graph for many sizes, some of the integers are `Size`s."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride())

    @classmethod
    def dense(cls, dtype: torch.dtype, shape: Sequence[int]) -> "Layout":
        return cls(dtype, tuple(shape), dense_strides(tuple(shape)))

    @property
    def extent(self) -> int:
        return _extent(self.shape, self.strides)

    @property
    def nbytes(self) -> int:
        return self.extent * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether the elements are consecutive, in row-major order."""
        return Buffer(*self, slot=0).is_dense

    @property
    def is_compact(self) -> bool:
        """Whether there are elements, and they fill the extent without gaps or overlaps, in any order."""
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
        """Return a tensor of this layout. Its memory is left untouched, so that a huge one costs nothing."""
        storage = torch.UntypedStorage(int(self.nbytes), device="cpu")
        shape = list(map(int, self.shape))
        strides = list(map(int, self.strides))
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, 0, shape, strides)

    def copied_from(self, address: int) -> torch.Tensor:
        """Return a new tensor with a copy of the memory at an address."""
        raw.copy_bytes((tensor := self.new_tensor()).data_ptr(), address, int(self.nbytes))
        return tensor


@dataclass(frozen=True, eq=False, slots=True)
class Root:
    """A piece of memory in a graph. Unless it is an `Input` or a `Constant`, it is a node's result: an intermediate."""

    layout: Layout

    @property
    def whole(self) -> "View":
        return View(self, self.layout, 0)


@dataclass(frozen=True, eq=False, slots=True)
class Input(Root):
    """A tensor or an array that exists before the call.

    It is in the slot `argument`, as arguments and variables are, or it is the object that `holder` refers to, or it is
    the `.grad` of the input `gradient_of`.
    """

    name: str
    argument: int = 0
    holder: Reference | None = None
    gradient_of: "Input | None" = None
    inference: bool = False
    requires_grad: bool = False
    is_array: bool = False


class Variable(NamedTuple):
    """A location in Python's state that is read at each call. Its value is then like one more argument.

    Attributes:
        kind, holder, key: The location, as in a `Binding`. The holder is a `Reference`, or the slot of a tuple.
        form: The fields of a `Binding` that the value must match, as `form_of` gives them.
    """

    name: str
    slot: int
    kind: int
    holder: Any
    key: Any
    type: type
    form: Mapping[str, Any]


@dataclass(frozen=True, eq=False, slots=True)
class Constant(Root):
    """A tensor that only the graph knows, and that nothing changes."""

    tensor: torch.Tensor


@dataclass(frozen=True, slots=True)
class View:
    """Some of a root's elements, as an operand or a result."""

    root: Root
    layout: Layout
    start: int  # in elements, from the root's first
    requires_grad: bool = False  # it matters only to routines, since ATen ops are seen below autograd

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.layout == self.root.layout

    @property
    def has_all(self) -> bool:
        """Whether it has each of its root's elements, in any order."""
        return self.is_whole or (self.layout.is_compact and self.layout.extent == self.root.layout.extent)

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
    """A value that is worked out at each call: its place in the graph's `Arithmetic`, and its value when recorded."""

    place: int
    example: object = field(compare=False)


def assert_true(flag: torch.Tensor) -> None:
    """The op of a node that validates. If it fails, the function runs as written and raises its own error."""
    if not flag:
        raise ValueError("the graph was recorded for valid values")


def as_array(tensor: torch.Tensor) -> object:
    """The op of a node that hands NumPy a tensor's own memory."""
    return tensor.numpy(force=True)


def take_window(root: torch.Tensor, start: float, length: int) -> torch.Tensor:
    """The op of a node that copies some of a root's memory, from an offset that changes between calls."""
    return root.as_strided((length,), (1,), int(root.storage_offset() + start)).clone()


def put_window(root: torch.Tensor, start: float, window: torch.Tensor) -> None:
    root.as_strided(window.shape, (1,), int(root.storage_offset() + start)).copy_(window)


def expect(flag: torch.Tensor, outcome: bool) -> None:
    """The op of a node at which the function branched."""
    if bool(flag) is not outcome:
        raise ValueError("the graph was recorded for another path")


@dataclass(frozen=True, eq=False)
class Node:
    """One call of an op. Each tensor operand is a `View` or a `Form`, and each symbolic one a `Symbol`.

    Attributes:
        op: An ATen op, a routine, a `kernel`, a conversion, `assert_true` or `expect`.
        results: For each leaf of what it returns, a view of the root that it makes, or None if it makes none.
        writes: The roots that it changes.
        may_raise: Whether there are values for which it is an error.
        follows_python: Whether it may come after a change to Python's state or a `.grad`, or in a `try` or a `with`.
            If so, its error must take the replay back. Only lowering reads this, and a pass just keeps it.
        draws: Whether it moves a random generator.
        formula: How an elementwise op works out one element.
        only_allocates: Whether it leaves its results' values unspecified, and so needs no step.
        gives: The place in the graph's `Arithmetic` of the Python value that it returns, if it reads a tensor.
        left_to_torch: Why torch ran it in the recorded call, or "" if one of smallops' kernels did.
        parts: If it is a *group*, the nodes that it stands for. Its op is then a rule, which is given a
            `PlanBuilder`, its one result and its operands.
        operands: The leaves of `args` and `kwargs`.
        reads, makes: The roots of its operands, including those that it writes, and the roots of its results.
    """

    name: str
    op: OpOverload | Op | Callable[..., object]
    args: tuple[object, ...]
    kwargs: Kwargs = field(default_factory=dict)
    results: tuple[View | None, ...] = ()
    writes: tuple[Root, ...] = ()
    may_raise: bool = False
    follows_python: bool = False
    draws: bool = False
    formula: Pointwise | None = None
    only_allocates: bool = False
    gives: int | None = None
    left_to_torch: str = ""
    parts: tuple["Node", ...] | None = None
    operands: list[object] = field(init=False, repr=False)
    reads: tuple[Root, ...] = field(init=False, repr=False)
    makes: tuple[Root, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        operands = leaves((self.args, self.kwargs) if self.kwargs else self.args)
        reads = tuple({each.root: None for each in operands if type(each) is View})
        vars(self).update(operands=operands, reads=reads, makes=tuple([view.root for view in self.results if view]))

    @property
    def has_effects(self) -> bool:
        """Whether it changes something that outlasts the call."""
        return self.draws or any(isinstance(root, Input) for root in self.writes)

    @property
    def layouts(self) -> list[Layout]:
        return [each.layout for each in (*self.operands, *self.makes) if isinstance(each, View | Form | Root)]

    @property
    def varies(self) -> bool:
        """Whether it has a size that changes between calls."""
        return sizes.varies((self.operands, self.layouts))

    @property
    def tells_python(self) -> bool:
        """Whether what the function did next depended on its operand's values."""
        return self.op is expect or self.gives is not None

    def substituted(self, roots: Mapping[Root, Root]) -> "Node":
        """Return the node with its roots replaced as a mapping says."""
        if not roots or roots.keys().isdisjoint((*self.reads, *self.makes)):
            return self

        def moved(leaf: object) -> object:
            return leaf.on(roots[leaf.root]) if type(leaf) is View and leaf.root in roots else leaf

        args, kwargs, results, formula = mapped(moved, (self.args, self.kwargs, self.results, self.formula))
        writes = tuple(roots.get(root, root) for root in self.writes)
        return replace(self, args=args, kwargs=kwargs, results=results, formula=formula, writes=writes)


def copy_of(view: View, root: Root) -> Node:
    """Return a node that copies a view to a new, contiguous root."""
    options = {"memory_format": torch.contiguous_format}
    return Node("clone", torch.ops.aten.clone.default, (view,), options, results=(root.whole,))


@dataclass(frozen=True, slots=True)
class Output:
    """A tensor that outlasts the call.

    Attributes:
        is_derived: Whether it is a view that needs grad. torch makes it from its base, once that has an autograd node.
        base: The output from which it is made: its base, or else the result of `from_numpy` that it is an alias of.
        creation: If it is a view without grad, the mode in which it was made. That decides whether torch allows a
            write that gives it a history. Without a `base`, it is a view of an input.
        has_own_version: Whether it has another version counter than its root, as `x.data` has.
    """

    view: View
    is_input: bool  # whether it is the input object itself
    inference: bool
    version: int
    identity: int  # the recorded tensor's id, since two tensors may be alike in all else
    needs_grad: bool = False
    is_derived: bool = False
    base: "Output | None" = None
    creation: CreationMeta | None = None
    has_own_version: bool = False

    @classmethod
    def whole(cls, root: Root) -> "Output":
        """Return an output for all of a root that the function itself does not hand out."""
        return cls(root.whole, isinstance(root, Input), inference=False, version=0, identity=0)

    def moved(self, move: Callable[[View], View]) -> "Output":
        """Return the output with other views for itself and its base."""
        return replace(self, view=move(self.view), base=self.base and self.base.moved(move))


@dataclass(frozen=True, eq=False)
class Container:
    """A tuple, a list, a dict or an object with attributes, which a call makes and which outlasts it."""

    blank: object  # of the same class, with the same keys. For an object it is the class.
    items: tuple[object, ...]
    attributes: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Argument:
    """A list or a dict that is an argument or a variable, known by its slot."""

    slot: int


class Destination(NamedTuple):
    """The location in Python's state that an effect changes. For an append, it is the container's length.

    Attributes:
        kind, holder, key: As for a `Variable`. The holder may be an `Argument`.
        was: If the holder is an argument, the slot of the item that was there at first, or zero if there was none.
    """

    kind: int
    holder: object
    key: Any = None
    was: int | None = None


class Effect(NamedTuple):
    """A change to Python's state, such as an assignment: a function, and operands like a graph's `result`.

    The function should be compiled, so that no other thread runs between one effect and the next.
    """

    name: str
    function: Callable[..., object]
    operands: tuple[object, ...] = ()
    destination: Destination | None = None


@dataclass(frozen=True, eq=False)
class Graph:
    """The ops, the Python arithmetic and the effects of one recorded call.

    Attributes:
        result: An `Output`, a `Symbol`, an `Argument`, a `Reference`, a `Container` of such things, or a constant.
        gradients: The inputs whose `.grad` it assigns, each with an `Output` or None.
        version_bumps: How far it moves the version counters of inputs.
        shared_versions: Pairs of inputs, each with whether they must have one version counter or must not.
        attached: The tensors that get autograd nodes at the end of a replay, and those that the nodes lead to or save.
        effects: The changes to Python's state, which are made after the last node.
        variables: The locations that it reads at each call. Their values take the slots after the arguments.
    """

    inputs: tuple[Input, ...]
    arithmetic: Arithmetic
    nodes: tuple[Node, ...] = ()
    result: object = None
    gradients: tuple[tuple[Input, object], ...] = ()
    version_bumps: tuple[tuple[Input, int], ...] = ()
    effects: tuple[Effect, ...] = ()
    variables: tuple[Variable, ...] = ()
    shared_versions: tuple[tuple[Input, Input, bool], ...] = ()
    attached: tuple[Output, ...] = ()

    @property
    def branches(self) -> bool:
        """Whether a call may turn out to take another path, because of a tensor's values."""
        return any(node.tells_python for node in self.nodes)

    @functools.cached_property
    def lasting(self) -> list[object]:
        """The leaves of all that outlasts a call: the result, the gradients, the effects' operands and `attached`."""
        grads = (grad for _, grad in self.gradients)
        operands = (each.operands for each in self.effects)
        pending = [self.result, *grads, *itertools.chain(*operands), *self.attached]
        found: list[object] = []
        seen = set()
        for value in pending:  # it grows meanwhile
            if type(value) is not Container:
                found += (value.base, value) if type(value) is Output and value.base else (value,)
            elif value not in seen:
                seen.add(value)
                pending += *value.items, *value.attributes.values()
        return found

    @functools.cached_property
    def outputs(self) -> Mapping[Root, list[Output]]:
        """The tensors that outlast a call, by their roots. Those that are derived from others are left out."""
        by_root: dict[Root, list[Output]] = {}
        for output in dict.fromkeys(each for each in self.lasting if type(each) is Output and not each.is_derived):
            by_root.setdefault(output.view.root, []).append(output)
        return by_root

    @functools.cached_property
    def escaping(self) -> set[Root]:
        """The roots whose memory may outlast a call, as a tensor's or as an array's."""
        return {*self.outputs, *(root for node in self.nodes if node.op is as_array for root in node.reads)}

    def substituted(self, roots: Mapping[Root, Root]) -> "Graph":
        """Return the graph with some intermediates replaced, in its nodes and its outputs, as a mapping says."""

        @functools.cache  # so that what was one object stays one
        def changed_container(old: Container) -> Container:
            attributes = {name: changed(each) for name, each in old.attributes.items()}
            return Container(old.blank, tuple(map(changed, old.items)), attributes)

        def changed(value: object) -> object:
            if type(value) is Output and value.view.root in roots and not value.is_derived:
                return value.moved(lambda view: view.on(roots[view.root]))
            return changed_container(value) if type(value) is Container else value

        gradients = tuple((holder, changed(grad)) for holder, grad in self.gradients)
        effects = tuple(each._replace(operands=tuple(map(changed, each.operands))) for each in self.effects)
        attached = cast(tuple[Output, ...], tuple(map(changed, self.attached)))
        graph = replace(self, result=changed(self.result), gradients=gradients, effects=effects, attached=attached)
        return replace(graph, nodes=tuple(node.substituted(roots) for node in self.nodes))
