"""Notes which op made each autograd node of a call that is being recorded, so that the node can be made again."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from smallops.autograd import formulas
from smallops.autograd.cpp import Edge, Node, leads_nowhere
from smallops.autograd.functions import frees_what_is_read
from smallops.capture.size_tracking import SizeTracker
from smallops.capture.tracking import Tracker
from smallops.capture.training import is_differentiated
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.sizes import varies
from smallops.dispatch.trees import Args, Kwargs, mapped, tensors_in
from smallops.graph.interpreter import strided_view
from smallops.graph.ir import Form, Input, Layout
from smallops.native.runtime.autograd.survey import MAX_WRAPPED_DEPTH
from smallops.observer.status import Status
from smallops.torch_internals import (
    DisableTorchFunction,
    OpOverload,
    base_of,
    is_view,
    next_sequence_number,
    schema_of,
    sequence_number_of,
)

_MAX_NODES = 2 * MAX_WRAPPED_DEPTH  # they seldom form one chain, and the stack could take even that


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor as an op got it."""

    layout: Layout
    history: Edge | Tensor | None  # its edge, the tensor itself if it is a leaf, or None if it needs no grad
    leads_nowhere: bool = False  # see `cpp.leads_nowhere`
    # If the op wrote to a view, the fields above describe its base, and this has the arguments of `strided_view`.
    part: tuple[object, ...] = ()


class Origin(NamedTuple):
    """The call that made a node, with an `Operand` for each tensor and a `Form` for each result."""

    op: Callable[..., Any]
    args: Args
    kwargs: Kwargs
    results: object = None


class Origins:
    """Maps the nodes of a recorded call to their origins.

    A mode sees an op before autograd has given its results their node. So each op is noted when the next begins.
    """

    def __init__(self, status: Status, tracker: Tracker, sizes: SizeTracker) -> None:
        self._status = status
        self._sizes = sizes
        self._tracker = tracker
        self._origins: dict[Node, Origin] = {}
        self._latest: tuple[Origin, list[Tensor]] | None = None
        self._is_within_an_op = False
        self._of_functions: set[Node] = set()
        # A class that the call makes has that call's values in its closures, so it cannot serve another.
        self._older_classes = set(map(id, BackwardCFunction.__subclasses__()))
        self.first_number = next_sequence_number()  # no node of the call has a lower one

    def of(self, node: Node) -> Origin:
        self._note_latest()
        if isinstance(node, BackwardCFunction) and not self.is_of_a_function(node):
            formulas.check(node)  # it may have taken over the result of an op
        if node not in self._origins:
            raise UnrecordableError(
                Code.GRADIENT, f"a result that needs grad comes by way of {node.name()}, which none of its ops made"
            )
        return self._origins[node]

    def is_of_a_function(self, node: Node) -> bool:
        """Return whether a node is that of one of the program's `Function`s, and can be made again."""
        return node in self._of_functions

    def clear(self) -> None:
        self._origins.clear()
        self._of_functions.clear()
        self._latest = None

    def noting(self, make: Callable[..., object], op: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        """Return `make(op, args, kwargs)`, and remember the op for the node that its results will get."""
        operands = None
        if self._is_within_an_op or self._status.obstacle:
            return make(op, args, kwargs)
        with DisableTorchFunction(), self._status.attempt:
            self._note_latest()
            if len(self._origins) > _MAX_NODES:
                raise UnrecordableError(Code.LIMIT, f"it makes more than {_MAX_NODES:,} autograd nodes")
            if is_differentiated(tensors_in((args, kwargs))):
                operands = self._operands(op, args, kwargs)
        self._is_within_an_op = True
        try:
            result = make(op, args, kwargs)
        finally:
            self._is_within_an_op = False
        if operands and not self._status.obstacle:
            with DisableTorchFunction():
                forms = mapped(self._form, result)
                operands = self._sizes.with_sizes(op, *operands)
                given_a_node = base_of(cast(Tensor, args[0])) if _writes_to_a_view(op, args) else result
            self._latest = Origin(op, *operands, forms), tensors_in(given_a_node)
        return result

    def noting_function(self, apply: Callable[[], object], args: Args) -> object:
        """Return `apply()`, which applies a `Function` to `args`. Note its node if that has one result, a new one."""
        if self._status.obstacle or not torch.is_grad_enabled():
            return apply()
        with DisableTorchFunction(), self._status.attempt:
            self._note_latest()
            operands = tuple(self._operand(each) if isinstance(each, Tensor) else None for each in args)
        result = apply()
        if self._status.obstacle or type(result) is not Tensor or any(result is each for each in args):
            return result
        with DisableTorchFunction():
            self._note_latest()
            node: Any = result.grad_fn
            if id(type(node)) in self._older_classes and not frees_what_is_read(node):
                # From torch 2.14 on, `apply` itself fills in the defaults and the keywords.
                if len(node.next_functions) == sum(isinstance(each, Tensor) for each in args):
                    operands += (None,) * (len(node.needs_input_grad) - len(operands))
                self._origins[node] = Origin(type(node), operands, {}, self._form(result))
                self._of_functions.add(node)
        return result

    def edge_of(self, tensor: Tensor) -> Edge | None:
        """Return a tensor's edge, or None if it has no `grad_fn`.

        After a write to a view's base, torch gives the view a new node without making an op. That is noted here.
        """
        self._note_latest()
        try:
            node = tensor.grad_fn
        except RuntimeError:
            raise UnrecordableError(Code.GRADIENT, "it uses a view that autograd can no longer follow") from None
        if node is None:
            return None
        is_renewed = node not in self._origins and type(node).__name__ == "AsStridedBackward0"
        base = base_of(tensor) if is_renewed else None
        if base is not None and not isinstance(self._tracker.root(tensor), Input):
            self._origins[node] = Origin(strided_view, (self._operand(base), *self._part_of(base, tensor)), {})
        return node, tensor.output_nr

    def _note_latest(self) -> None:
        if self._latest:
            origin, results = self._latest
            self._latest = None
            for node in (each.grad_fn for each in results):
                if node is not None and sequence_number_of(node) >= self.first_number:
                    self._origins.setdefault(node, origin)

    def _form(self, leaf: object) -> object:
        return Form(self._sizes.layout_of(leaf)) if isinstance(leaf, Tensor) else leaf

    def _operands(self, op: object, args: Any, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        def described(leaf: object) -> object:
            return self._operand(leaf) if isinstance(leaf, Tensor) else leaf

        operands, options = mapped(described, (args, kwargs))
        if _writes_to_a_view(op, args):
            base = self._operand(base_of(args[0]))
            operands = replace(base, part=self._part_of(base_of(args[0]), args[0])), *operands[1:]
        return operands, options

    def _operand(self, tensor: Tensor) -> Operand:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise UnrecordableError(Code.UNUSUAL_TENSOR, "it uses a tensor that is not a plain, dense one on the CPU")
        layout = self._sizes.layout_of(tensor)
        if not tensor.requires_grad:
            return Operand(layout, None)
        return Operand(layout, self.edge_of(tensor) or tensor, leads_nowhere(tensor))

    def _part_of(self, base: Tensor, view: Tensor) -> tuple[object, ...]:
        if varies((self._sizes.layout_of(base), self._sizes.layout_of(view))):
            self._sizes.tie()
        return tuple(view.shape), view.stride(), view.storage_offset() - base.storage_offset()


def writes_to_first(op: object) -> bool:
    alias = schema_of(op).arguments[0].alias_info if isinstance(op, OpOverload) else None
    return alias is not None and alias.is_write


def _writes_to_a_view(op: object, args: Args) -> bool:
    return bool(args) and isinstance(args[0], Tensor) and is_view(args[0]) and writes_to_first(op)
