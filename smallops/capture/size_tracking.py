"""Follows one changing size through a recorded call, so that its plan can serve other sizes too.

Python gets such a size as a symbolic number, and the tape notes what it does with it. Each op's results get their
shapes from `shapes`. torch's compiled code passes sizes on as plain integers. Those are known by their values, and only
within functions and formulas that are known to do nothing else with them. Whatever is not understood *ties* the
recording to the size that it has.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from smallops.capture import shapes
from smallops.capture.changing import ChangingSize
from smallops.capture.screening import parts_of_index
from smallops.capture.shapes import Part, UnknownShapeError
from smallops.capture.tracking import Tracker
from smallops.dispatch.obstacles import Code, Obstacle, UnrecordableError
from smallops.dispatch.op import Op
from smallops.dispatch.sizes import Domain, Size, recorded, varies
from smallops.dispatch.trees import Args, Kwargs, leaves, mapped, tensors_in
from smallops.dispatch.values import UnsupportedError
from smallops.graph.ir import Input, Layout, Node, Root, View
from smallops.observer.tape import Tape
from smallops.torch_internals import OpOverload, current_autograd_node, schema_of

TIED = Obstacle(Code.KEEPS_CHANGING, "what it does with a changing size suits that size only")

_QUERIES = {"shape", "size", "numel", "nelement"}
# Understood functions, besides those named like an elementwise op or one with a shape rule. Underscores are stripped.
_COMPOSITES = """linear matmul softmax log_softmax reshape reshape_as view_as expand_as flatten unflatten contiguous to
float double long int bool half type_as broadcast_tensors broadcast_to T mT data layer_norm cross_entropy nll_loss
dropout square clip chunk narrow swapaxes movedim concat concatenate hstack vstack truediv rdiv radd rmul iadd isub imul
itruediv and or invert getitem setitem as_tensor cpu backward grad normalize one_hot elu softplus hardtanh logsigmoid
lstm gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell"""
_HARMLESS = "dim ndim ndimension dtype device layout requires_grad is_cpu is_cuda is_sparse is_nested is_floating_point"
_FUNCTIONS = frozenset({*shapes.NAMES, *_COMPOSITES.split(), *_HARMLESS.split(), "is_complex", "is_leaf", "grad_fn"})
_TAKING_SIZES = {"view", "reshape", "expand", "broadcast_to", "unflatten", "arange", *shapes.FACTORIES}
# Autograd nodes whose formulas are the same at any size, except that the averaging ones divide by a count.
_AVERAGING = frozenset(["Mean", "MseLoss", "SmoothL1Loss", "HuberLoss"])
_NODES = """Abs Add Addcmul Addmm Alias Amax Amin Bmm Cat Clamp ClampMax ClampMin Clone Cos Div Dot Elu Embedding Exp
Expand Gather Gelu Hardtanh Index IndexSelect Layer LeakyRelu Log Log1P LogSoftmax Logsumexp MaskedFill Max Maximum Min
Minimum MkldnnRnnLayer Mm Mul Mv NativeLayerNorm Neg NllLoss Permute Pow Reciprocal Relu Rsqrt Rsub Select Sigmoid Silu
Sin Slice Softmax Softplus Split Sqrt Squeeze Stack Sub Sum T Tanh ToCopy Transpose Unbind UnsafeSplit UnsafeView
Unsqueeze View Where"""
_FORMULAS = frozenset({*_AVERAGING, *_NODES.split()})
_RULE_ERRORS = ArithmeticError, LookupError, TypeError, ValueError  # from arguments that a shape rule did not expect
_NOT_UNDERSTOOD = UnknownShapeError, UnrecordableError, UnsupportedError, *_RULE_ERRORS


class SizeTracker:
    """Works out how each view and each op's arguments in one recorded call depend on the changing size.

    Attributes:
        parts: For each view that an op has made or been given, its layout at any size.
        arguments: For each node that depends on the size, its arguments by name, with `Part`s and `Size`s.
        calling: The autograd node that is being called outside torch's engine, if any.
    """

    def __init__(self, changing: ChangingSize, tracker: Tracker, tape: Tape) -> None:
        self.changing = changing
        self.parts: dict[View, Part] = {}
        self.arguments: dict[Node, dict[str, Any]] = {}
        self.calling: object = None
        self.on_tie: Callable[[], None] = lambda: None
        self._tracker = tracker
        self._tape = tape
        self._by_value: dict[int, Any] = {}  # the size that each plain integer from torch stands for
        self._ambiguous: set[int] = set()  # the integers that two different sizes have in this call
        self._is_understood = False  # whether the running torch function `is_understood`
        self._is_tied = False
        self._has_equal_views = False
        self.meet_inputs()

    @property
    def domain(self) -> Domain | None:
        return self.changing.domain

    @property
    def is_on(self) -> bool:
        return self.changing.domain is not None and not self._is_tied

    @property
    def has_coincidence(self) -> bool:
        """Whether two different sizes happen to be equal in this call, so that another call may do better."""
        return bool(self._ambiguous) or self._has_equal_views

    def tie(self) -> None:
        if self.domain:
            self.domain.tie()
            self._is_tied = True
            self.on_tie()

    def meet_inputs(self) -> None:
        for root in self._tracker.inputs:
            self._meet(root)

    def _meet(self, root: Root) -> None:
        if type(root) is Input and root.argument in self.changing.parts and root.whole not in self.parts:
            self._add(root.whole, self.changing.parts[root.argument])

    # For recording autograd's nodes

    def expect(self, sizes: Iterable[Any]) -> None:
        """Note sizes that autograd's nodes have saved as plain integers. `enter` is not called after this."""
        self._is_understood = True
        for each in sizes:
            self._remember(each)

    def declare(self, many_sizes: View, root: Root) -> None:
        """Note the layout that a view of a root has at any size."""
        part = Part(*many_sizes.layout[1:], many_sizes.start)
        self._add(View(root, *recorded((many_sizes.layout, many_sizes.start))), part)

    def layout_of(self, tensor: Tensor) -> Layout:
        layout = Layout.of(tensor)
        return layout_of(self._part_of(tensor), layout) if self.is_on else layout

    def with_sizes(self, op: object, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Return the arguments of an op that has been made, with `Size`s for the integers that stand for those."""
        if not (self.is_on and isinstance(op, OpOverload)):
            return args, kwargs
        names = [each.name for each in schema_of(op).arguments]
        try:
            given = zip(names, args, strict=False)
            return tuple(mapped(self._size_for, each) if name == "size" else each for name, each in given), kwargs
        except UnknownShapeError:
            self.tie()
            return args, kwargs

    # For the function mode

    def answer(self, name: str, args: Any, kwargs: Kwargs) -> object:
        """Return what Python gets if it asks for a size that changes, or else None."""
        if name not in _QUERIES or not varies(shape := self._part_of(args[0]).shape):
            return None
        if name in ("numel", "nelement"):
            return self._number(math.prod(shape))
        dim = self._tape.pinned(kwargs.get("dim", args[1] if len(args) > 1 else None))
        if dim is None:
            return torch.Size(map(self._number, shape))
        return self._number(shape[dim]) if type(dim) is int and -len(shape) <= dim < len(shape) else None

    def enter(self, name: str, args: Args, kwargs: Kwargs) -> tuple[Any, Any]:
        """Note a call of a torch function. Return its arguments with plain numbers for the sizes that it passes on."""
        bare = name.strip("_")
        given = leaves((args, kwargs))
        self._is_understood = is_understood(name)
        changing = [each for each in tensors_in(given) if varies(self._part_of(each))]
        if changing and name not in _QUERIES and not (self._is_understood and self._hides_nothing(bare, args, kwargs)):
            self.tie()
        takes_sizes = self.is_on and self._is_understood and bare in _TAKING_SIZES
        sizes = {id(each): self._tape.size_of(each) for each in given if takes_sizes and self._tape.is_symbolic(each)}
        fixed = [each for each in given if type(each) is int and not self._tape.is_symbolic(each)]
        followed = [each for each in sizes.values() if each is not None]
        for each in (*fixed, *followed):
            self._remember(each)
        if any(recorded(each) in (*fixed, 0, 1, -1) for each in followed):
            self.tie()
        if not self.is_on:
            return args, kwargs
        for size in followed:
            _ = size >= 2  # narrows the domain, since torch treats 0 and 1 specially
        return mapped(lambda each: each if sizes.get(id(each)) is None else self._tape.plain(each), (args, kwargs))

    def _hides_nothing(self, name: str, args: Any, kwargs: Kwargs) -> bool:
        """Return whether a function decides nothing by a changing size that its ops do not show."""
        if name in ("getitem", "setitem"):  # torch skips a slice that happens to take all
            return _slices_only_fixed_dims(self._part_of(args[0]).shape, args[1])
        if name in ("chunk", "narrow"):
            position = 1 if name == "narrow" else 2
            dim: Any = kwargs.get("dim", args[position] if len(args) > position else 0)
            return not varies(self._part_of(args[0]).shape[dim])
        return True

    # For the dispatch mode

    def note(self, op: OpOverload | Op, args: Args, kwargs: Kwargs, result: object, node: Node | None = None) -> None:
        """Note an op that has run. Its `node` is None if it only gave views."""
        try:
            self._note(op, args, kwargs, result, node)
        except _NOT_UNDERSTOOD:
            self.tie()
        if self.domain and self.domain.is_tied:
            self.tie()

    def _note(self, op: OpOverload | Op, args: Args, kwargs: Kwargs, result: object, node: Node | None) -> None:
        names = op.signature.parameters if isinstance(op, Op) else (each.name for each in schema_of(op).arguments)
        given: dict[str, Any] = dict(zip(names, args, strict=False)) | dict(kwargs)
        arguments = mapped(lambda each: self._part_of(each) if isinstance(each, Tensor) else each, given)
        formula = _formula_of(self.calling or current_autograd_node())
        name = f"smallops.{op.name}" if isinstance(op, Op) else op.overloadpacket.__name__
        if name == "div" and formula in _AVERAGING:  # the divisor may be the count along any dimensions
            for count in filter(varies, _products(arguments["self"].shape)):
                self._remember(count)
        for key in arguments.keys() & _size_parameters(name, formula):
            if name not in ("div", "arange") or type(arguments[key]) is int:
                arguments[key] = mapped(self._size_for, arguments[key])
        made = [(self._tracker.view(each) if isinstance(each, Tensor) else None) for each in leaves(result)]
        if not varies(arguments):
            for view in filter(None, made):
                self._add(view, _fixed_part(view))
            return
        is_known = (self._is_understood or isinstance(op, Op)) if formula is None else formula in _FORMULAS
        if not is_known:
            raise UnknownShapeError
        if node and _reads_beside_what_it_writes(node):  # at another size they might overlap
            raise UnknownShapeError
        if name in shapes.VIEWS:
            parts = shapes.VIEWS[name](**arguments)
        else:
            found = zip(made, shapes.shapes_of(op, arguments), strict=True)
            parts = [view and self._result(view, shape, node) for view, shape in found]  # type: ignore[misc]
        for each, part in zip(made, parts, strict=True):
            if each:
                self._add(each, _checked_part(part, each))
        if node:
            self.arguments[node] = arguments

    def _result(self, view: View, shape: shapes.Shape, node: Node | None) -> Part:
        """Return the part of an op's result. A new tensor has no gaps, and the order of dimensions that torch chose."""
        if not (node and view.root in node.makes):
            return self.parts.get(view) or _fixed_part(view)
        if not view.layout.is_compact:
            raise UnknownShapeError
        strides = list(view.layout.strides)
        stride = 1
        for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], view.layout.shape[dim] != 1)):
            strides[dim] = stride
            stride = stride * shape[dim]
        return Part(shape, tuple(strides), 0)

    # What each view and integer stands for

    def _part_of(self, tensor: Tensor) -> Part:
        try:
            view = self._tracker.view(tensor)
        except UnrecordableError:  # the call is about to meet this obstacle itself
            self.tie()
            return Part(tuple(tensor.shape), (), 0)
        self._meet(view.root)
        if view not in self.parts:
            if varies(self.parts.get(view.root.whole)):
                self.tie()
            self._add(view, _fixed_part(view))
        return self.parts[view]

    def _add(self, view: View, part: Part) -> None:
        """Note a view's part. Views that are equal now cannot be told apart, so they must be at every size."""
        if view in self.parts:
            _ = _without_unit_dims(self.parts[view]) == _without_unit_dims(part)  # narrows the domain
            self._has_equal_views |= bool(self.domain and self.domain.is_tied and not self._is_tied)
            return
        self.parts[view] = part
        for size in (*part.shape, math.prod(part.shape), math.prod(part.shape[:-1])):  # `linear` folds all but the last
            self._remember(size)
        changing = list(filter(varies, part.shape))
        for size in changing:
            _ = size >= 2
        for size in filter(varies, (*changing, *(a * b for a, b in itertools.combinations(changing, 2)))):
            size.domain.extents[hash(size)] = size
        if varies(part.strides):  # these comparisons decide whether `reshape` views or copies
            for outer, size, inner in zip(part.strides, part.shape[1:], part.strides[1:], strict=False):
                _ = outer == size * inner

    def _remember(self, size: Any) -> None:
        known = self._by_value.setdefault(value := recorded(size), size)
        if hash(known) != hash(size):
            self._ambiguous.add(value)

    def _size_for(self, value: object) -> object:
        """Return the size that an integer stands for. An unknown one counts as fixed, which a second run checks."""
        if type(value) is not int:
            return value
        if value in self._ambiguous:
            raise UnknownShapeError
        return self._by_value.get(value, value)

    def _number(self, size: Any) -> Any:
        return self._tape.size(size) if type(size) is Size else size


def is_understood(function: str) -> bool:
    """Return whether a torch function is known to do nothing that its ops do not show."""
    return (bare := function.strip("_")) in _FUNCTIONS or _is_elementwise(bare)


def _size_parameters(name: str, formula: str | None) -> Iterable[str]:
    if name == "div":
        return ["other"] if formula in _AVERAGING else []
    return ["end"] if name == "arange" else ["size"]


def _products(shape: shapes.Shape) -> Iterable[Any]:
    products = {hash(1): 1}
    for size in shape:
        products |= {hash(product := each * size): product for each in products.values()}
    return products.values()


def _reads_beside_what_it_writes(node: Node) -> bool:
    views = {(each.root, each.layout, each.start) for each in node.operands if type(each) is View}
    return any(sum(root is written for root, _, _ in views) > 1 for written in node.writes)


def _without_unit_dims(part: Part) -> Part:
    """Return a part without its dimensions of one element, whose strides mean nothing."""
    return part.along([dim for dim, size in enumerate(part.shape) if type(size) is Size or size != 1])


def _fixed_part(view: View) -> Part:
    return Part(view.layout.shape, view.layout.strides, view.start)


def _checked_part(part: Part, view: View) -> Part:
    """Check a shape rule's answer against torch's view. For a dimension of one element, take torch's stride."""
    shape, strides, start = recorded(part)
    _, sizes, actual = view.layout
    differences = (a != b and size != 1 for a, b, size in zip(strides, actual, sizes, strict=True))
    if (shape, start) != (sizes, view.start) or any(differences):
        raise UnknownShapeError
    kept = (ours if a == b else b for ours, a, b in zip(part.strides, strides, actual, strict=True))
    return part._replace(strides=tuple(kept))


def _formula_of(node: object) -> str | None:
    """Return `Add` for the node `AddBackward0`."""
    return None if node is None else type(node).__name__.rpartition("Backward")[0]


@functools.cache
def _is_elementwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads: Callable[[], list[str]] = getattr(packet, "overloads", list)
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads())


def _slices_only_fixed_dims(shape: shapes.Shape, key: object) -> bool:
    parts = [each for each in parts_of_index(key) if each is not None]
    others = (each for each in parts if each is not ... and type(each) not in (int, slice))
    if not all(isinstance(each, Tensor) and each.dtype is torch.int64 for each in others):
        return False
    before = next((index for index, each in enumerate(parts) if each is ...), len(parts))
    dims = [*range(before), *range(before - len(parts), 0)]
    bounded = (dim for dim, each in zip(dims, parts, strict=True) if type(each) is slice and each != slice(None))
    return len(parts) <= len(shape) + (before < len(parts)) and not any(varies(shape[dim]) for dim in bounded)


def layout_of(part: Part, like: Layout) -> Layout:
    return Layout(like.dtype, part.shape, part.strides)
