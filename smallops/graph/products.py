"""The passes on matrix products that use the tile kernel. Unlike chains, their groups need no kernel of their own."""

import collections
from dataclasses import replace
from typing import Literal, cast

import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.values import Buffer
from smallops.graph.ir import Graph, Layout, Node, Root, View
from smallops.graph.uses import Uses
from smallops.ops import gemm

aten = torch.ops.aten

_MIN_USES = 3  # for fewer, it is quicker to pack one panel at a time, which stays in the cache
_MAX_PACKED = 1 << 20  # elements
_GATES = aten.threshold_backward.default, aten.tanh_backward.default
_EPILOGUES = aten.add.Tensor, aten.relu.default, aten.relu_.default, *_GATES


def product(
    plan: PlanBuilder,
    out: Buffer,
    left: Buffer,
    right: Buffer,
    addend: Buffer | None = None,
    activation: Literal["relu"] | None = None,
    gate: Buffer | None = None,
    gate_of: Literal["relu", "tanh"] = "relu",
    panels: Buffer | None = None,
) -> None:
    """The rule of a product's group."""
    matrix = out.reshape(left.shape[0], right.shape[1])
    epilogue = gemm.Epilogue(addend, bool(activation), gate, gate_of == "tanh")
    gemm.put_product(plan, matrix, left, right, epilogue, panels)


def fuse_epilogues(graph: Graph) -> Graph:
    """Merge a following `add`, `relu` or gradient of `relu` or `tanh` into a product whose result only that needs."""
    uses = Uses(graph)
    nodes = dict(enumerate(graph.nodes))
    for index, node in enumerate(graph.nodes):
        group = _as_group(node)
        last = index
        while group:
            root = group.makes[0]
            readers = [each for each in uses.readers[root] if each > last]
            following = nodes.get(readers[0]) if readers else None
            if not following or not (following.writes or (len(readers) == 1 and root not in graph.escaping)):
                break
            group = _extended(group, following)
            last = readers[0]
            if not (group and all(uses.is_same_at(each, index, last) for each in following.reads if each is not root)):
                break
            nodes[index] = group
            del nodes[last]
    return replace(graph, nodes=tuple(nodes.values()))


def share_panels(graph: Graph) -> Graph:
    """Pack a matrix just once if several products have it on their right, as the steps of a recurrent cell do."""
    uses = Uses(graph)
    sharing = collections.defaultdict(list)
    for index, node in enumerate(graph.nodes):
        if group := node if node.op is product else _as_group(node):
            right = cast(View, group.args[1])
            sharing[right, uses.writes_before(right.root, index)].append((node, group))
    replacements: dict[Node, list[Node]] = {}
    for (right, _), users in sharing.items():
        if len(users) >= _MIN_USES and (size := gemm.panel_size(_buffer(right))) <= _MAX_PACKED:
            panels = Root(Layout.dense(right.dtype, [size])).whole
            replacements |= {node: [replace(group, kwargs={**group.kwargs, "panels": panels})] for node, group in users}
            replacements[users[0][0]].insert(0, Node("pack", gemm.put_panels, (right,), results=(panels,), parts=()))
    return replace(graph, nodes=tuple(each for node in graph.nodes for each in replacements.get(node, [node])))


def _as_group(node: Node) -> Node | None:
    if node.op not in (aten.mm.default, aten.addmm.default) or node.left_to_torch or node.kwargs:
        return None
    *addend, left, right = cast(tuple[View, ...], node.args)
    method = gemm.method_for(_buffer(left), _buffer(right))
    if method.kernel != "tiles" or method.is_transposed or not node.makes[0].layout.is_dense:
        return None
    return Node(node.name, product, (left, right), {"addend": addend[0]} if addend else {}, node.results, parts=(node,))


def _extended(group: Node, node: Node) -> Node | None:
    """Return a product's group with one more node in it, or None if its epilogue cannot do that node's work."""
    if node.op not in _EPILOGUES:  # first, since comparing layouts can narrow the sizes that a plan serves
        return None
    root = group.makes[0]
    done = group.kwargs.keys()
    own = [each for each in node.args if type(each) is View and each.root is root]
    others = [each for each in node.args if each not in own]
    if node.left_to_torch or node.kwargs or len(own) != 1 or not _is_all_of(own[0], root):
        return None
    if any(each.layout != own[0].layout for each in node.makes):
        return None
    shape = cast(View, group.args[0]).layout.shape[0], cast(View, group.args[1]).layout.shape[1]
    operand = _as_matrix(others[0], own[0], shape) if others else None
    can_gate = operand and "gate" not in done
    stage: dict[str, object]
    if node.op is aten.add.Tensor and operand and not done:
        stage = {"addend": operand}
    elif node.op in (aten.relu.default, aten.relu_.default) and done <= {"addend"}:
        stage = {"activation": "relu"}
    elif node.op is aten.threshold_backward.default and node.args == (*own, others[0], 0) and can_gate:
        stage = {"gate": operand}
    elif node.op is aten.tanh_backward.default and node.args == (*own, others[0]) and can_gate:
        stage = {"gate": operand, "gate_of": "tanh"}
    else:
        return None
    results = node.results if node.makes else group.results
    parts = (*(group.parts or ()), node)
    name = f"{group.name}+{node.name}"
    return replace(group, name=name, kwargs={**group.kwargs, **stage}, results=results, parts=parts)


def _is_all_of(view: View, root: Root) -> bool:
    return view.layout.is_dense and (view.dtype, view.layout.extent) == (root.layout.dtype, root.layout.extent)


def _as_matrix(operand: object, sums: View, shape: tuple[int, int]) -> View | None:
    """Return the operand that a node combines with a product's `sums`, viewed so that it broadcasts to `shape`."""
    if type(operand) is not View or operand.dtype != sums.dtype:
        return None
    if sums.layout.shape == shape:
        return operand
    is_alike = operand.layout.is_dense and operand.layout.shape == sums.layout.shape
    return replace(operand, layout=Layout.dense(sums.dtype, shape)) if is_alike else None


def _buffer(view: View) -> Buffer:
    return Buffer(*view.layout, slot=0)
