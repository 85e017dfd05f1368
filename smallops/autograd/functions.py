"""The nodes of the program's own `autograd.Function`s: what one holds, how to make another like it, and calling one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from smallops.autograd import cpp
from smallops.autograd.cpp import Node
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.native.abi.autograd import PyFunction
from smallops.native.abi.search import byte_at
from smallops.torch_internals import NODE_CLASS, function_of_node, input_metadata_of

Attributes = tuple[tuple[str, object], ...]


@dataclass(frozen=True)
class Context:
    """What a `Function`'s node holds, besides its edges and its saved tensors."""

    kind: type
    attributes: Attributes
    materializes_grads: bool = True

    @classmethod
    def of(cls, node: Node) -> "Context":
        return cls(type(node), tuple(vars(node).items()), bool(PyFunction(id(node)).materializes_grads))

    def __call__(self, args: Sequence[object], result: Tensor, saved: Sequence[Tensor | None]) -> Tensor:
        """Give a result a new node with this context, as the function's `apply` would, but run none of its code."""

        def forward(ctx: Any, *_: object) -> Tensor:
            ctx.set_materialize_grads(self.materializes_grads)
            ctx.save_for_backward(*saved)
            vars(ctx).update(self.attributes)
            return result

        members = {"forward": staticmethod(forward), NODE_CLASS: self.kind}
        function: Any = type.__new__(type(torch.autograd.Function), "Blank", (torch.autograd.Function,), members)
        try:
            return function.apply(*args)
        finally:
            del function.forward  # a class has cycles, so it would keep the tensors until the collector runs


class Contents(NamedTuple):
    """All of a node that its `backward` may rely on in a plan, which takes this as an argument."""

    kind: type
    needs_input_grad: tuple[bool, ...]
    saved: tuple[Tensor | None, ...]
    attributes: Attributes

    @classmethod
    def of(cls, node: Node) -> "Contents":
        if frees_what_is_read(node):
            raise UnrecordableError(Code.HOOK, f"{node.name()} frees its saved tensors when they are read")
        return cls(type(node), node.needs_input_grad, node.saved_tensors, tuple(vars(node).items()))

    def in_node_like(self, node: Node) -> Tensor:
        """Return a tensor whose new node has these contents, and leads to no tensor of the program's."""
        pairs = zip(_are_tensors(node), self.needs_input_grad, strict=True)
        args = [cpp.unused_leaf().detach().requires_grad_(needs) if is_tensor else None for is_tensor, needs in pairs]
        return Context(self.kind, self.attributes)(args, cpp.unused_leaf().detach(), self.saved)


def call(node: Node, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Do what torch's engine does with a node that is written in Python. Return a gradient for each edge."""
    if PyFunction(id(node)).materializes_grads:
        forms = input_metadata_of(node)
        gradients = [_zeros(form) if each is None else each for each, form in zip(gradients, forms, strict=True)]
    return for_each_edge(node, node.apply(*gradients))


def for_each_edge(node: Node, returned: object) -> list[Tensor | None]:
    """Return the gradients among what a node's `backward` has returned."""
    results = returned if isinstance(returned, tuple) else (returned,)
    are_tensors = _are_tensors(node)
    gradients = [each for each, is_tensor in zip(results, are_tensors, strict=False) if is_tensor]
    given = [each for each in gradients if isinstance(each, Tensor)]
    if len(results) < len(are_tensors) or len(given) < sum(each is not None for each in results):
        raise RuntimeError(f"function {node.name()} returned gradients that do not match the arguments of forward")
    return gradients


def frees_what_is_read(node: Node) -> bool:
    """Return whether a node's saved tensors can be read only once, and so must be left to its own `backward`."""
    return bool(getattr(function_of_node(node), "clear_saved_tensors_on_access", False))


def _are_tensors(node: Node) -> tuple[bool, ...]:
    bits = PyFunction(id(node)).is_tensor_input[0].begin
    return tuple([byte_at(bits + at // 8) >> at % 8 & 1 == 1 for at in range(len(node.needs_input_grad))])


def _zeros(form: Any) -> Tensor:
    return torch.zeros(form.shape, dtype=form.dtype, device="cpu")
