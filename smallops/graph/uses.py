"""Which nodes may read and write a root."""

import bisect
import collections
import functools
import weakref

import torch

from smallops.graph.ir import Graph, Input, Node, Root
from smallops.graph.subgraphs import Subgraph
from smallops.ops import aten
from smallops.torch_internals import OpOverload


class Uses:
    """The indices of the nodes that make, read and may write each root of a graph."""

    def __init__(self, graph: Graph) -> None:
        self.readers: dict[Root, list[int]] = collections.defaultdict(list)
        self.makers = {root: index for index, node in enumerate(graph.nodes) for root in node.makes}
        self._writers: dict[Root | None, list[int]] = collections.defaultdict(list)
        for index, node in enumerate(graph.nodes):
            for root in node.reads:
                self.readers[root].append(index)
            for root in may_write(node):
                self._writers[memory_of(root)].append(index)

    def writes_before(self, root: Root, index: int) -> int:
        return bisect.bisect_left(self._writers[memory_of(root)], index)

    def is_same_at(self, root: Root, first: int, last: int) -> bool:
        """Return whether two nodes would find the same values in a root."""
        is_made = self.makers.get(root, -1) < first
        return is_made and self.writes_before(root, first) == self.writes_before(root, last)


_WRITTEN = weakref.WeakKeyDictionary[Subgraph, list[Root]]()


def may_write(node: Node) -> tuple[Root, ...]:
    """Return the roots that a node may change. That is all which it reads, if its `writes` cannot be trusted."""
    if type(node.op) is Subgraph:
        views = node.op.views_in(node)
        return tuple(views[root].root for root in _inputs_written_by(node.op))
    is_known = not node.left_to_torch or node.tells_python
    return node.writes if is_known or (isinstance(node.op, OpOverload) and _has_honest_schema(node.op)) else node.reads


def _inputs_written_by(subgraph: Subgraph) -> list[Root]:
    if subgraph not in _WRITTEN:
        written = (root for node in subgraph.body.nodes for root in may_write(node) if isinstance(root, Input))
        _WRITTEN[subgraph] = list(dict.fromkeys(written))
    return _WRITTEN[subgraph]


@functools.cache
def _has_honest_schema(op: OpOverload) -> bool:
    """Return whether an op's schema surely lists all its writes. Some do not, such as batch norm's."""
    return torch.Tag.pointwise in op.tags or bool(aten.op_for(op))


def memory_of(root: Root) -> Root | None:
    """Return a key for a root's memory. All inputs share one key, since any two may overlap at some call."""
    return None if isinstance(root, Input) else root
