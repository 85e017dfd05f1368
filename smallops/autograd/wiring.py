"""How some nodes pass gradients to each other, and running them one by one."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from smallops.autograd import functions
from smallops.autograd.cpp import Edge, Node, edges_of, form_at
from smallops.autograd.history import HIDDEN_LEAF, OUTSIDE, Region
from smallops.native.abi.autograd_probe import FunctionBase
from smallops.native.runtime.autograd.walk import IS_RETURNED, NO_PORT
from smallops.torch_internals import input_metadata_of

Gradients = Sequence[torch.Tensor | None]
Caller = Callable[[Node, Gradients, list[Any]], Gradients]  # takes a node, its gradients and its saved values


class Target(NamedTuple):
    """The port that one of a node's gradients goes to, and the form that it must have there."""

    port: int
    shape: torch.Size
    dtype: torch.dtype


class Connections(NamedTuple):
    inputs: Sequence[int]  # the ports that one node reads
    targets: list[Target | None]  # one for each of its edges
    saved: Sequence[int] = ()  # indices among the saved values that come with the gradients


class Wiring(NamedTuple):
    """The connections of some nodes, in the order in which they run."""

    connections: list[Connections]
    taken: Sequence[int]  # the ports for which the nodes take gradients from elsewhere
    given: Sequence[int]  # the ports for which they give gradients
    is_returned: bool = (
        False  # whether the program or torch's engine gets the gradients, and sees how they lie in memory
    )

    @classmethod
    def of_key(cls, key: bytes, nodes: Sequence[Node]) -> "Wiring":
        """Return the wiring of a segment. See `native.runtime.autograd.walk` for the format of its key."""
        runs = _runs(key)
        numbers = set[int]()
        connections = []
        for node in nodes:
            inputs, edges, (_, _, saved_count, *rest) = itertools.islice(runs, 3)
            numbers.update(inputs, edges)
            ports = (None if number == NO_PORT else number >> 1 for number in edges)
            saved = [index for index in dict.fromkeys(rest[:saved_count]) if index != NO_PORT]
            connections.append(Connections([number >> 1 for number in inputs], _targets(ports, node), saved))
        ordered = sorted(numbers - {NO_PORT})
        read = {port for each in connections for port in each.inputs}
        taken = [number >> 1 for number in ordered if number & 1]
        return cls(
            connections,
            taken,
            [port for port in range(len(ordered)) if port not in read],
            bool(flags_of(key) & IS_RETURNED),
        )

    @classmethod
    def of_region(cls, region: Region, nodes: Sequence[Node]) -> "Wiring":
        """Return the wiring of the nodes that `rebuild` has made for a region."""
        starts = list(itertools.accumulate((len(input_metadata_of(node)) for node in nodes), initial=region.edge_count))
        connections = []
        for index, (recipe, node) in enumerate(zip(region.nodes, nodes, strict=False)):
            links = (None if link is None or link.node == HIDDEN_LEAF else link for link in recipe.links)
            ports = (link and link.input_nr + (0 if link.node == OUTSIDE else starts[link.node]) for link in links)
            connections.append(Connections(range(starts[index], starts[index + 1]), _targets(ports, node)))
        return cls(connections, connections[0].inputs, range(region.edge_count))

    @classmethod
    def of_fused(cls, node: Node, region: Region) -> "Wiring":
        """Return the wiring of a fused node by itself."""
        given = range(region.edge_count)
        taken = range(region.edge_count, region.edge_count + len(region.results))
        return cls(
            [Connections(taken, _targets(iter(given), node), range(len(region.kept)))], taken, given, is_returned=True
        )

    def pull_back(self, nodes: Sequence[Node], args: Sequence[Any], call: Caller) -> Gradients:
        """Do what torch's engine would, but call no hook and free nothing.

        `args` are the gradients that the nodes take, and then their saved values.
        """
        ports = dict(zip(self.taken, args, strict=False))
        values = args[len(self.taken) :]
        for node, (inputs, targets, saved) in zip(nodes, self.connections, strict=True):
            results = call(node, [ports.pop(port, None) for port in inputs], [values[at] for at in saved])
            for target, result in zip(targets, results, strict=False):
                if target and result is not None:
                    earlier = ports.get(target.port)
                    result = _fitted(result, target)
                    ports[target.port] = result if earlier is None else earlier + result
        return list(map(ports.get, self.given))


def call_node(node: Node, gradients: Gradients, _: object = None) -> Gradients:
    """Call a node directly. As a `Caller`, this ignores the saved values, since the node has its own."""
    if isinstance(node, FunctionBase):
        return functions.call(node, gradients)
    results = node(*gradients)
    return results if type(results) is tuple else (results,)


def flags_of(key: bytes) -> int:
    """Return the flags of a segment's first node, such as `walk.IS_OPAQUE`."""
    return next(itertools.islice(_runs(key), 2, None))[0]


def _fitted(gradient: torch.Tensor, target: Target) -> torch.Tensor:
    """Undo an op's broadcasting and promotion, which its node leaves to the engine."""
    gradient = gradient if gradient.shape == target.shape else gradient.sum_to_size(target.shape)
    return gradient if gradient.dtype is target.dtype else gradient.to(target.dtype)


def _runs(key: bytes) -> Iterator[list[int]]:
    words = iter(memoryview(key).cast("q"))
    return (list(itertools.islice(words, length)) for length in words)


def _targets(ports: Iterator[int | None], node: Node) -> list[Target | None]:
    def target(port: int, edge: Edge) -> Target:
        form = form_at(edge)
        return Target(port, torch.Size(form.shape), form.dtype)

    return [None if port is None else target(port, edge) for port, edge in zip(ports, edges_of(node), strict=True)]
