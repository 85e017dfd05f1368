"""Cuts an autograd graph into regions, each of which can be one node without anyone's being able to tell.

A region ends at each tensor that the caller gets, and wherever the ways back from two of those meet. So a backward
pass reaches, checks and frees just what it would have, and finds the same gradient at each of those tensors. Where the
rest of the way only moves gradients, as through the `cat` that starts a recurrent cell, each region has it to itself.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd.function import BackwardCFunction

from smallops.dispatch.trees import tensors_in

T = TypeVar("T")
Edge = tuple[Any, int]  # a node, and one of the tensors that it made

# These nodes save no tensor, so no pass can tell whether another has been through them.
_MOVES = tuple(
    f"{op}Backward" for op in ("Cat", "Stack", "View", "UnsafeView", "Squeeze", "Unsqueeze", "Transpose", "T")
)


class Region(NamedTuple):
    nodes: list[Any]  # in the order in which they run. Only the first has outputs that others use.
    outputs: list[Edge]
    inputs: list[Edge]


def edge_of(tensor: torch.Tensor) -> Edge:
    with torch.enable_grad():
        edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def partition(results: Collection[Edge], inputs: Collection[Edge]) -> list[Region]:
    """Return the regions between some edges, those nearest the inputs first."""
    visible, nodes, pending = {node for node, _ in results}, set(), [node for node, _ in results]
    while pending:
        if (node := pending.pop()) not in nodes:
            nodes.add(node)
            pending += (edge[0] for edge in node.next_functions if edge[0] is not None and edge not in inputs)
    edges: dict[Any, list[Edge]] = {}  # of the nodes that lead to an input or a result
    shareable: set[Any] = set()
    for node in sorted(nodes, key=lambda each: each._sequence_nr()):
        if (useful := [edge for edge in node.next_functions if edge in inputs or edge[0] in edges]) or node in visible:
            edges[node] = useful
            if node.name().startswith(_MOVES) and all(edge in inputs or edge[0] in shareable for edge in useful):
                shareable |= {node} - visible

    regions: list[Region] = []
    users: dict[Any, dict[int, None]] = {node: {} for node in edges}  # the places of the regions that lead to each
    for node in reversed(edges):
        if node in visible or (len(users[node]) > 1 and node not in shareable):
            regions.append(Region([], [], []))
            users[node] = {len(regions) - 1: None}
        for place in users[node]:
            regions[place].nodes.append(node)
            for edge in edges[node]:
                if edge not in inputs:
                    users[edge[0]][place] = None
    for region in regions:
        within = set(region.nodes)
        region.inputs.extend(
            dict.fromkeys(edge for node in region.nodes for edge in edges[node] if edge[0] not in within)
        )
    by_head = {region.nodes[0]: region for region in regions}
    for edge in dict.fromkeys(
        [*results, *(edge for region in regions for edge in region.inputs if edge not in inputs)]
    ):
        by_head[edge[0]].outputs.append(edge)
    return regions[::-1]


def pull_back(region: Region, gradients: Collection[torch.Tensor]) -> list[torch.Tensor | None]:
    """Do for a region what torch's engine would, but call no hook and free nothing. Call it `outside_any_pass`."""
    found, wanted = dict(zip(region.outputs, gradients, strict=True)), {*region.nodes, *region.inputs}
    for node in region.nodes:
        given = [found.pop((node, place), None) for place in range(len(node._input_metadata))]
        if all(each is None for each in given):
            continue
        results = node.apply(*given) if isinstance(node, BackwardCFunction) else node(*given)
        results = results if isinstance(results, tuple) else (results,)
        for edge, gradient in zip(node.next_functions, results, strict=False):
            if gradient is not None and (edge in wanted or edge[0] in wanted):
                form = form_at(edge)
                gradient = fitted(gradient, torch.Size(form.shape), form.dtype)
                found[edge] = found[edge] + gradient if edge in found else gradient
    return list(map(found.get, region.inputs))


def saved_in(region: Region) -> list[torch.Tensor]:
    names = ((node, name) for node in region.nodes for name in dir(type(node)) if name.startswith("_raw_saved_"))
    return tensors_in(
        [node.saved_tensors if isinstance(node, BackwardCFunction) else getattr(node, name[4:]) for node, name in names]
    )


def fitted(gradient: torch.Tensor, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Undo an op's broadcasting and promotion, which its node leaves to the engine."""
    gradient = gradient if gradient.shape == shape else gradient.sum_to_size(shape)
    return gradient if gradient.dtype is dtype else gradient.to(dtype)


def form_at(edge: Edge) -> Any:
    """Return something with the `shape` and the `dtype` of an edge's tensor."""
    return edge[0]._input_metadata[edge[1]]


def outside_any_pass(function: Callable[[], T]) -> T:
    """A node leaves out the gradients that the pass under way does not need. Within a new, full one it needs all."""
    if torch._C._current_graph_task_id() < 0:
        return function()
    results, leaf, grad_mode = list[T](), torch.zeros((), requires_grad=True, device="cpu"), torch.is_grad_enabled()
    torch._C._vmapmode_increment_nesting()
    depth = torch._C._vmapmode_decrement_nesting()

    def hook(_: object) -> None:
        with torch.set_grad_enabled(grad_mode), _vmap_nesting(depth):
            results.append(function())

    leaf.register_hook(hook)
    with _vmap_nesting(-depth):  # a batch of gradients comes within `vmap`, where no pass may begin
        leaf.backward()
    return results[0]


@contextlib.contextmanager
def _vmap_nesting(change: int) -> Iterator[None]:
    steps = torch._C._vmapmode_increment_nesting, torch._C._vmapmode_decrement_nesting
    for _ in range(abs(change)):
        steps[change < 0]()
    try:
        yield
    finally:
        for _ in range(abs(change)):
            steps[change > 0]()
