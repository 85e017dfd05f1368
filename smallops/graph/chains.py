"""The pass that makes one loop of several elementwise ops, so that their intermediates never reach memory."""

import collections
import functools
import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch

from smallops.compiler.primitives import compiled
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.program import Pointwise
from smallops.dispatch.sizes import typical
from smallops.dispatch.values import Buffer, Number
from smallops.graph.ir import Graph, Node, View
from smallops.graph.uses import Uses
from smallops.native.abi.probe import DTYPES
from smallops.ops.iteration import RowLoop

# Each kind of chain is a kernel of its own, which has to be compiled. So it must spare a call the storing
# and loading of this many elements, which is a few microseconds.
MIN_SAVING = 1 << 15
MIN_ROW = 64  # an operand with shorter rows would keep the whole loop from vectorising
_MAX_LINKS = 16
_DTYPES = (torch.float32, torch.float64, torch.bool)  # native code holds integers wider than it stores them


class _Link(NamedTuple):
    """One op of a chain. Its `operands` are indices into the chain's operands followed by its links' results."""

    function: Callable[..., object]
    operands: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]  # to which it converts its operands
    dtype: torch.dtype


def fuse_chains(graph: Graph) -> Graph:
    """Join each elementwise node with the earlier ones whose results nothing else needs."""
    uses = Uses(graph)
    taken = set[int]()
    chains = dict[int, Node]()
    for index in reversed(range(len(graph.nodes))):
        if index not in taken and _is_link(graph.nodes[index]) and len(indices := _ending_at(index, graph, uses)) > 1:
            chains[index] = _joined([graph.nodes[each] for each in indices])
            taken.update(indices)
    savings = collections.Counter[object]()
    for chain in chains.values():
        savings[_kind(chain)] += sum(typical(part.makes[0].layout.extent) for part in (chain.parts or ())[:-1])
    chains = {index: chain for index, chain in chains.items() if savings[_kind(chain)] >= MIN_SAVING}
    gone = {part for chain in chains.values() for part in chain.parts or ()}
    nodes = (chains.get(index, node) for index, node in enumerate(graph.nodes))
    return replace(graph, nodes=tuple(node for node in nodes if node not in gone))


def elementwise(plan: PlanBuilder, out: Buffer, *operands: Buffer | Number, formula: "_Formula") -> None:
    """The rule of a chain's group."""
    inputs = [(plan.operand(each, dtype), dtype) for each, dtype in zip(operands, formula.dtypes, strict=True)]
    RowLoop(plan, out, out.dtype, inputs).map(formula.function)


def _is_link(node: Node) -> bool:
    if not node.formula or node.writes or node.may_raise or len(node.makes) != 1:
        return False
    layout = node.makes[0].layout
    _, operands, dtypes = node.formula
    views = [each.layout for each in operands if type(each) is View]
    are_dense = all(each.extent == 1 or (each.is_dense and each.shape == layout.shape) for each in views)
    return (
        layout.is_dense
        and (are_dense or typical(layout.shape[-1]) >= MIN_ROW)
        and all(each in _DTYPES for each in (layout.dtype, *dtypes))
        and all(type(each) is View or dtype.is_floating_point for each, dtype in zip(operands, dtypes, strict=True))
    )


def _ending_at(end: int, graph: Graph, uses: Uses) -> list[int]:
    """Return the node indices of the longest chain that ends at the index `end`."""
    shape = graph.nodes[end].makes[0].layout.shape
    indices = list[int]()
    pending = [-end]
    while pending and len(indices) < _MAX_LINKS:  # the latest first, so that a node's readers come before it
        index = -heapq.heappop(pending)
        node = graph.nodes[index]
        if index == end or (index not in indices and _can_join(index, indices, shape, graph, uses)):
            indices.append(index)
            for root in node.reads:
                if root in uses.makers:
                    heapq.heappush(pending, -uses.makers[root])
    return sorted(indices)


def _can_join(index: int, indices: list[int], shape: tuple[int, ...], graph: Graph, uses: Uses) -> bool:
    node = graph.nodes[index]
    if not _is_link(node) or (root := node.makes[0]) in graph.escaping or root.layout.shape != shape:
        return False
    if not set(indices).issuperset(uses.readers[root]):
        return False
    views = (each for reader in uses.readers[root] for each in graph.nodes[reader].operands if type(each) is View)
    return all(each.is_whole for each in views if each.root is root) and all(
        uses.is_same_at(each, index, indices[0]) for each in node.reads
    )


def _joined(parts: list[Node]) -> Node:
    inner = [part.makes[0] for part in parts]
    formulas = [cast(Pointwise, part.formula) for part in parts]
    given: dict[object, tuple[object, torch.dtype]] = {}  # a view once, and each number by itself

    def source(operand: object, dtype: torch.dtype) -> object:
        if type(operand) is View and operand.root in inner:
            return operand.root
        given.setdefault(key := (operand, dtype) if type(operand) is View else len(given), (operand, dtype))
        return key

    sources = [list(map(source, each.operands, each.dtypes)) for each in formulas]
    indices = {key: index for index, key in enumerate((*given, *inner))}
    links = tuple(
        _Link(formula.function, tuple(map(indices.__getitem__, keys)), formula.dtypes, part.makes[0].layout.dtype)
        for part, formula, keys in zip(parts, formulas, sources, strict=True)
    )
    operands, dtypes = zip(*given.values(), strict=True)
    name = "+".join(part.name for part in parts)
    options = {"formula": _composed(links, dtypes)}
    return Node(name, elementwise, operands, options, parts[-1].results, parts=tuple(parts))


def _kind(chain: Node) -> object:
    """Return a key that is, near enough, the same for chains which share a kernel."""
    return chain.kwargs["formula"], *(type(each) is View and math.prod(each.layout.shape) > 1 for each in chain.args)


@dataclass(eq=False)
class _Formula:
    function: Callable[..., object]
    dtypes: tuple[torch.dtype, ...]

    def __repr__(self) -> str:
        return "..."


@functools.cache
def _composed(links: tuple[_Link, ...], dtypes: tuple[torch.dtype, ...]) -> _Formula:
    """Return one function for all the links. It rounds each value as a store would, so the bits stay the same."""
    names = {dtype: DTYPES[dtype].type.__name__ + "_" for dtype in _DTYPES}
    scope: dict[str, object] = {"__name__": __name__, **{name: DTYPES[dtype].type for dtype, name in names.items()}}
    lines = [f"def chain({', '.join(f'x{index}' for index in range(len(dtypes)))}):"]
    for index, link in enumerate(links, len(dtypes)):
        scope[f"link{index}"] = link.function
        operands = (f"{names[dtype]}(x{each})" for each, dtype in zip(link.operands, link.dtypes, strict=True))
        lines.append(f"    x{index} = {names[link.dtype]}(link{index}({', '.join(operands)}))")
    exec(source := "\n".join([*lines, f"    return x{index}"]), scope)
    vars(scope["chain"])["source"] = source  # for the compiler, since it is in no file
    return _Formula(compiled(cast(Callable[..., object], scope["chain"])), dtypes)
