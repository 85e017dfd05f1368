"""Cuts an autograd graph into regions, each of which a plain backward pass runs and frees whole or not at all.

A region begins at the node of each tensor that the caller gets, and wherever the ways back from two of those meet.
"""

import collections
import heapq
from collections.abc import Callable, Collection, Iterator

from smallops.autograd.cpp import Edge, Node, edges_of
from smallops.torch_internals import sequence_number_of


def partition(visible: Collection[Node], is_inside: Callable[[Edge], bool]) -> list[list[Node]]:
    """Return the regions, each after those that it leads to. Each has its nodes in the order in which they run."""
    regions: list[list[Node]] = []
    users = collections.defaultdict[Node, set[int]](set)  # the indices of the regions that lead to each node
    for node in _in_running_order(visible, is_inside):
        if node in visible or len(users[node]) > 1:
            regions.append([])
            users[node] = {len(regions) - 1}
        [index] = users[node]
        regions[index].append(node)
        for target in _targets(node, is_inside):
            users[target].add(index)
    return regions[::-1]


def _in_running_order(starts: Collection[Node], is_inside: Callable[[Edge], bool]) -> Iterator[Node]:
    """Yield nodes in the engine's order. Sorting will not do: a view may get its node after the op that uses it."""
    waiting = dict.fromkeys(starts, 0)
    pending = list(waiting)
    while pending:
        for target in _targets(pending.pop(), is_inside):
            if target not in waiting:
                pending.append(target)
            waiting[target] = waiting.get(target, 0) + 1
    nodes = {-sequence_number_of(node): node for node in waiting}
    ready = sorted(key for key, node in nodes.items() if not waiting[node])
    while ready:
        yield (node := nodes[heapq.heappop(ready)])
        for target in _targets(node, is_inside):
            waiting[target] -= 1
            if not waiting[target]:
                heapq.heappush(ready, -sequence_number_of(target))


def _targets(node: Node, is_inside: Callable[[Edge], bool]) -> list[Node]:
    return [edge[0] for edge in edges_of(node) if edge[0] is not None and is_inside(edge)]
