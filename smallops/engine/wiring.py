"""How the nodes of a segment pass gradients to each other, and running them one by one."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from smallops.engine.nodes import FUSED_NODE
from smallops.fusion.graph.regions import fitted, form_at
from smallops.native.runtime.walk import NO_PORT

Gradients = Sequence[torch.Tensor | None]
Caller = Callable[[Any, Gradients, list[Any]], Gradients]  # of a node, its gradients and its saved values


class Target(NamedTuple):
    port: int
    shape: torch.Size
    dtype: torch.dtype


class Connections(NamedTuple):
    inputs: list[int]  # ports
    targets: list[Target | None]
    saved: list[int]  # places among the segment's saved values


class Wiring:
    """What a key says. See `native.runtime.walk` for its format.

    Attributes:
        taken, given: The ports for which the segment takes gradients, and those for which it gives them.
    """

    def __init__(self, key: bytes, nodes: Sequence[Any]) -> None:
        runs, numbers = _runs(key), set[int]()
        self._connections = []
        for node in nodes:
            inputs, edges, (_, _, saved_count, *rest) = itertools.islice(runs, 3)
            numbers.update(inputs, edges)
            targets = [_target(number, edge) for number, edge in zip(edges, node.next_functions, strict=True)]
            saved = [place for place in dict.fromkeys(rest[:saved_count]) if place != NO_PORT]
            self._connections.append(Connections([number >> 1 for number in inputs], targets, saved))
        ordered = sorted(numbers - {NO_PORT})
        read = {port for each in self._connections for port in each.inputs}
        self.taken = [number >> 1 for number in ordered if number & 1]
        self.given = [port for port in range(len(ordered)) if port not in read]
        self._port_count = len(ordered)

    def pull_back(self, nodes: Sequence[Any], args: Sequence[Any], call: Caller) -> Gradients:
        """Given the gradients that the segment takes and then its saved values, return those that it gives."""
        ports: list[torch.Tensor | None] = [None] * self._port_count
        for port, gradient in zip(self.taken, args, strict=False):
            ports[port] = gradient
        values = args[len(self.taken) :]
        for node, (inputs, targets, saved) in zip(nodes, self._connections, strict=True):
            gradients = [ports[port] for port in inputs]
            if all(each is None for each in gradients):
                continue
            for target, result in zip(targets, call(node, gradients, [values[at] for at in saved]), strict=True):
                if target and result is not None:
                    port, shape, dtype = target
                    earlier, result = ports[port], fitted(result, shape, dtype)
                    ports[port] = result if earlier is None else earlier + result
        return [ports[port] for port in self.given]


def is_opaque(key: bytes) -> bool:
    """Return whether a segment is one node that no plan can stand for."""
    return bool(next(itertools.islice(_runs(key), 2, None))[0])


def call_node(node: Any, gradients: Gradients, saved: list[Any]) -> Gradients:
    if type(node) is FUSED_NODE:
        return node.node.function(*materialized(node, gradients), *saved)[1:]
    results = node(*gradients)
    return results if type(results) is tuple else (results,)


def materialized(node: Any, gradients: Gradients) -> list[torch.Tensor]:
    """A fused node gets zeros for a result that nothing used."""

    def zeros(place: int) -> torch.Tensor:
        form = form_at((node, place))
        return torch.zeros(form.shape, dtype=form.dtype, device="cpu")

    return [zeros(place) if each is None else each for place, each in enumerate(gradients)]


def _runs(key: bytes) -> Iterator[list[int]]:
    words = iter(memoryview(key).cast("q"))
    return (list(itertools.islice(words, length)) for length in words)


def _target(number: int, edge: tuple[Any, int]) -> Target | None:
    if number == NO_PORT:
        return None
    form = form_at(edge)
    return Target(number >> 1, torch.Size(form.shape), form.dtype)
