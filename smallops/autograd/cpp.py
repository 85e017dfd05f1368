"""What Python cannot do to autograd's graph by torch's own interface. Call `load` before anything else here."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch

from smallops.compiler import code_cache
from smallops.dispatch import active_recording
from smallops.dispatch.function import uncounted
from smallops.native import startup
from smallops.native.abi import autograd, autograd_probe, raw
from smallops.native.abi.autograd import FACTS, CopySlices, PyFunction, SavedVariable, Vector
from smallops.native.abi.autograd_probe import FunctionBase, address_of, owner_of, saved_address
from smallops.native.abi.search import ProbeError
from smallops.native.runtime.autograd import edges, fused_node
from smallops.torch_internals import base_of, input_metadata_of

T = TypeVar("T")
Node: TypeAlias = Any  # torch has a class for each op, and no common base
Edge: TypeAlias = tuple[Node, int]  # a node, and one of the tensors that it made


def load() -> None:
    """Probe autograd's structs, once. Raise `ProbeError` if they are not as expected."""
    if isinstance(outcome := _probed(), str):
        raise ProbeError(f"smallops cannot read this torch's graphs: {outcome}")


@functools.cache
def _probed() -> dict[Any, int] | str:
    try:
        functions = in_clean_thread(autograd_probe.probe)
    except (ProbeError, AttributeError, RuntimeError) as error:
        return str(error)
    for function, address in functions.items():
        code_cache.provide(function.name, address)
    return functions


def in_clean_thread(work: Callable[[], T]) -> T:
    """Do some work outside any mode, transform, hook or backward pass that this thread is in."""

    def unreported() -> T:
        active_recording.THREAD.is_counted = False
        return work()

    return uncounted(startup.in_new_thread, unreported)


@functools.cache
def callable_of(function: Callable[..., int]) -> Callable[..., int]:
    """Return a way to call a native function whose parameters are all words."""
    return raw.routine_at(startup.load(function), function.__code__.co_argcount)


def _wrapped(wrap: Any, address: int) -> Any:
    functions: Any = _probed()
    return raw.routine_at(functions[wrap], 1, returns=object)(address)


# Edges


def edges_of(node: Node) -> tuple[Edge, ...]:
    """Unlike `next_functions`, this leaves a fused node as it is."""
    return FunctionBase.next_functions.__get__(node) if isinstance(node, FunctionBase) else node.next_functions


def edge_of(tensor: torch.Tensor) -> Edge:
    """Return where the gradient of a tensor that needs one goes."""
    if (node := tensor.grad_fn) is None:
        with torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(tensor).node
    return node, tensor.output_nr


def leads_nowhere(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a view, made without grad, of one that needs grad. It says that it does too."""
    return base_of(tensor) is not None and base_of(tensor).requires_grad and tensor.grad_fn is None


def form_at(edge: Edge) -> Any:
    """Return something with the `shape` and the `dtype` of an edge's tensor."""
    return input_metadata_of(edge[0])[edge[1]]


def with_history(tensor: torch.Tensor, edge: Edge) -> torch.Tensor:
    """Return an alias of a tensor, whose gradient goes along an edge."""
    alias = tensor.detach()
    callable_of(edges.set_history)(id(alias), owner_of(edge[0]), edge[1])
    return alias


def unwrapped(node: Node) -> Node:
    """Return the node of the op itself, where that wrote to a view. It is None once it has been freed."""
    if type(node).__name__ != "CopySlices":
        return node
    return _wrapped(autograd.wrap_node, CopySlices(address_of(node)).wrapped.address)


def swap_nodes(first: Node, second: Node) -> None:
    callable_of(fused_node.swap_nodes)(id(first), id(second))


# Saved tensors


def saved_names(kind: type) -> list[str]:
    """Return the attributes in which a class of nodes has a tensor or a list of them."""
    if issubclass(kind, FunctionBase):
        return ["_saved_tensors"]
    return [name.removeprefix("_raw") for name in vars(kind) if name.startswith("_raw_saved_")]


def slots_of(node: Node, name: str) -> list[SavedVariable]:
    """Return where a node keeps one attribute. For a list that has been freed, raise `RuntimeError`."""
    handles = getattr(node, f"_raw{name}")
    return [SavedVariable(saved_address(each)) for each in (handles if isinstance(handles, tuple) else [handles])]


def unpacked(node: Node, name: str) -> tuple[torch.Tensor, ...]:
    """Return the tensors of one attribute as the node's formula would get them."""
    found = node.saved_tensors if isinstance(node, FunctionBase) else getattr(node, name)
    return found if isinstance(found, tuple) else (found,)


def all_slots_of(node: Node) -> list[SavedVariable]:
    if not isinstance(node, FunctionBase):
        return [slot for name in saved_names(type(node)) for slot in slots_of(node, name)]
    saved: Vector = PyFunction(id(node)).saved[0]
    return list(map(SavedVariable, range(saved.begin, saved.end, FACTS.saved_size)))


def tensor_in(slot: SavedVariable) -> torch.Tensor | None:
    """Return what a slot holds, whatever has been written to it since."""
    return _wrapped(autograd.wrap_tensor, slot.address)


def save_over(slot: SavedVariable, tensor: torch.Tensor, is_result: bool) -> None:
    """Have a node keep another tensor. A result is kept without keeping its node alive."""
    spare = (unused_leaf() * 1).grad_fn  # it needs only the number, so its other slot is free
    [unused] = slots_of(spare, "_saved_self")
    assert unused.was_not_needed
    callable_of(fused_node.save_over)(slot.address, unused.address, id(tensor), is_result)


@functools.cache
def unused_leaf() -> torch.Tensor:
    """Return a leaf that no program can reach."""
    with torch.inference_mode(False):
        return torch.zeros((), requires_grad=True, dtype=torch.float32, device="cpu")
