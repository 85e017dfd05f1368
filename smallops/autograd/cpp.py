"""Reads and changes autograd's graph where torch has no interface for that. Call `load` before anything else here."""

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
from smallops.native.runtime.autograd import edges, fused_node, survey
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

    def without_counting() -> T:
        active_recording.THREAD.is_counted = False
        return work()

    return uncounted(startup.in_new_thread, without_counting)


@functools.cache
def callable_of(function: Callable[..., int]) -> Callable[..., int]:
    """Return a way to call a native function whose parameters are all words."""
    return raw.routine_at(startup.load(function), function.__code__.co_argcount)


def load_routines() -> None:
    """Load now what a fused node may need later, when smallops may be frozen."""
    for function in (survey.add_kind, edges.set_history, fused_node.swap_nodes, fused_node.save_over):
        callable_of(function)


def _wrapped(wrap: Any, address: int) -> Any:
    functions: Any = _probed()
    return raw.routine_at(functions[wrap], 1, returns=object)(address)


# Edges


def edges_of(node: Node) -> tuple[Edge, ...]:
    """Return a node's edges. Unlike `next_functions`, this does not expand a fused node."""
    return FunctionBase.next_functions.__get__(node) if isinstance(node, FunctionBase) else node.next_functions


def edge_of(tensor: torch.Tensor) -> Edge:
    """Return the edge along which a tensor's gradient goes. The tensor must need grad."""
    if (node := tensor.grad_fn) is None:
        with torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(tensor).node
    return node, tensor.output_nr


def leads_nowhere(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a view, made without grad, of one that needs grad. Its edge is then null."""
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
    """Return the op's own node within a `CopySlices`, or None if that has been freed. Other nodes are unchanged."""
    if type(node).__name__ != "CopySlices":
        return node
    return _wrapped(autograd.wrap_node, CopySlices(address_of(node)).wrapped.address)


def swap_nodes(first: Node, second: Node) -> None:
    callable_of(fused_node.swap_nodes)(id(first), id(second))


# Saved tensors


def saved_names(kind: type) -> list[str]:
    """Return the names of the attributes in which a class of node saves a tensor or a list of them."""
    if issubclass(kind, FunctionBase):
        return ["_saved_tensors"]
    return [name.removeprefix("_raw") for name in vars(kind) if name.startswith("_raw_saved_")]


def saved_variables(node: Node, name: str) -> list[SavedVariable]:
    """Return the `SavedVariable`s behind one attribute. For a list that has been freed, raise `RuntimeError`."""
    wrappers = getattr(node, f"_raw{name}")
    return [SavedVariable(saved_address(each)) for each in (wrappers if isinstance(wrappers, tuple) else [wrappers])]


def unpacked(node: Node, name: str) -> tuple[torch.Tensor, ...]:
    """Return the tensors of one attribute as the node's formula would get them."""
    found = node.saved_tensors if isinstance(node, FunctionBase) else getattr(node, name)
    return found if isinstance(found, tuple) else (found,)


def all_saved_variables(node: Node) -> list[SavedVariable]:
    if not isinstance(node, FunctionBase):
        return [variable for name in saved_names(type(node)) for variable in saved_variables(node, name)]
    saved: Vector = PyFunction(id(node)).saved[0]
    return list(map(SavedVariable, range(saved.begin, saved.end, FACTS.saved_size)))


def tensor_in(variable: SavedVariable) -> torch.Tensor | None:
    """Return the tensor that was saved, without checking its version."""
    return _wrapped(autograd.wrap_tensor, variable.address)


def save_over(variable: SavedVariable, tensor: torch.Tensor, is_result: bool) -> None:
    """Replace a tensor that a node has saved. A result is saved without keeping its node alive."""
    spare = (unused_leaf() * 1).grad_fn  # this node saves only the number, so its `_saved_self` is free
    [unused] = saved_variables(spare, "_saved_self")
    assert unused.was_not_needed
    callable_of(fused_node.save_over)(variable.address, unused.address, id(tensor), is_result)


@functools.cache
def unused_leaf() -> torch.Tensor:
    """Return a leaf that no program can reach."""
    with torch.inference_mode(False):
        return torch.zeros((), requires_grad=True, dtype=torch.float32, device="cpu")
