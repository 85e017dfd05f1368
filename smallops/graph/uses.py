"""Which nodes may read and write a root."""

import bisect
import collections
import functools

import torch

from smallops.graph.ir import Graph, Input, Node, Root
from smallops.ops import aten
from smallops.torch_internals import OpOverload


class Uses:
    """Nodes are known by their places in the graph."""

    def __init__(self, graph: Graph) -> None:
        self.readers: dict[Root, list[int]] = collections.defaultdict(list)
        self.makers = {root: place for place, node in enumerate(graph.nodes) for root in node.makes}
        self._writers: dict[Root | None, list[int]] = collections.defaultdict(list)
        for place, node in enumerate(graph.nodes):
            for root in node.reads:
                self.readers[root].append(place)
            for root in may_write(node):
                self._writers[memory_of(root)].append(place)

    def writes_before(self, root: Root, place: int) -> int:
        return bisect.bisect_left(self._writers[memory_of(root)], place)

    def is_same_at(self, root: Root, first: int, last: int) -> bool:
        """Return whether two nodes would find the same values in a root."""
        is_made = self.makers.get(root, -1) < first
        return is_made and self.writes_before(root, first) == self.writes_before(root, last)


def may_write(node: Node) -> tuple[Root, ...]:
    is_known = (
        not node.left_to_torch or node.tells_python or (isinstance(node.op, OpOverload) and _has_honest_schema(node.op))
    )
    return node.writes if is_known else node.reads


@functools.cache
def _has_honest_schema(op: OpOverload) -> bool:
    """Some, such as batch norm's, do not own up to a write. So only the plainest ops are taken at their word."""
    return torch.Tag.pointwise in op.tags or bool(aten.op_for(op))


def memory_of(root: Root) -> Root | None:
    """Any two inputs may overlap at some call, so they count as one."""
    return None if isinstance(root, Input) else root
