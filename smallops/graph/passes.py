"""The passes: each is a function from a graph to one that gives the same bits, errors and effects."""

import collections
from collections.abc import Callable, Hashable
from dataclasses import replace

from smallops.dispatch.trees import tensors_in
from smallops.graph.chains import fuse_chains
from smallops.graph.interpreter import resolver
from smallops.graph.ir import Constant, Form, Graph, Layout, Node, Root, Symbol, View, as_array
from smallops.graph.kernel_choice import kernel_call
from smallops.graph.products import fuse_epilogues, share_panels
from smallops.graph.subgraphs import Subgraph, inline_short_loops
from smallops.graph.uses import may_write, memory_of

_MAX_FOLDED_BYTES = 4096  # a larger constant takes as long to read as to make again


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Drop each node that repeats an earlier one on the same values."""
    changed = _changed_roots(graph)
    nodes = []
    roots = dict[Root, Root]()
    earlier: dict[Hashable, Node] = {}
    writes = collections.Counter[Root | None]()  # so far, by `memory_of`
    for node in (each.substituted(roots) for each in graph.nodes):
        if _is_pure(node) and changed.isdisjoint(node.makes):
            operands = _key((node.args, tuple(node.kwargs.items())))
            first = earlier.setdefault((node.op, operands, *(writes[memory_of(root)] for root in node.reads)), node)
            if first is not node and graph.escaping.isdisjoint(node.makes):  # an output needs memory of its own
                roots |= zip(node.makes, first.makes, strict=True)
                continue
        for root in may_write(node):
            writes[memory_of(root)] += 1
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def fold_constants(graph: Graph) -> Graph:
    """Replace each small node whose operands are all constant with its results, as its own kernel computes them."""
    needed = _changed_roots(graph) | graph.escaping
    nodes = []
    roots = dict[Root, Root]()
    for node in (each.substituted(roots) for each in graph.nodes):
        is_known = all(isinstance(root, Constant) for root in node.reads) and Symbol not in map(type, node.operands)
        are_spare = (root not in needed and root.layout.nbytes <= _MAX_FOLDED_BYTES for root in node.makes)
        can_go = is_known and not node.varies and all(are_spare)
        if can_go and _is_pure(node) and (constants := _evaluated(node)) is not None:
            roots |= constants
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def eliminate_dead_code(graph: Graph) -> Graph:
    """Drop each node that cannot raise, has no effect, and whose values nothing needs."""
    live = set(graph.escaping)
    nodes = []
    for node in reversed(graph.nodes):
        if node.may_raise or node.has_effects or node.tells_python or not live.isdisjoint((*node.makes, *node.writes)):
            live.update(node.reads)
            nodes.append(node)
    return replace(graph, nodes=tuple(reversed(nodes)))


def lay_out_as_returned(graph: Graph) -> Graph:
    """Make an intermediate in the layout in which it outlasts the call, as a weight's transposed gradient does.

    Otherwise torch would have to make a second tensor on the same memory, which takes a microsecond.
    """
    native = {root for node in graph.nodes if not node.left_to_torch for root in node.makes}
    native -= {root for node in graph.nodes if node.op is as_array or type(node.op) is Subgraph for root in node.reads}
    roots = {}
    for root, outputs in graph.outputs.items():
        first, *others = (each.view for each in outputs if not each.base)
        if root in native and not others and not first.is_whole and first.has_all and first.layout.is_addressable:
            roots[root] = Root(first.layout)
    return graph.substituted(roots) if roots else graph


def prune_arithmetic(graph: Graph) -> Graph:
    """Drop the Python arithmetic that cannot raise, and whose values nothing needs."""
    operands = (each for node in graph.nodes for each in node.operands)
    wanted = {each.place for each in (*operands, *graph.lasting) if type(each) is Symbol}
    return replace(graph, arithmetic=graph.arithmetic.pruned(wanted))


PASSES: tuple[Callable[[Graph], Graph], ...] = (
    inline_short_loops,
    eliminate_common_subexpressions,
    fold_constants,
    eliminate_dead_code,
    prune_arithmetic,
    lay_out_as_returned,
    fuse_epilogues,
    share_panels,
    fuse_chains,
)


# Gets the graph after capture and after each pass, with the name of that stage. The tests put the verifier here.
after_stage: Callable[[Graph, str], None] = lambda graph, stage: None  # noqa: E731


def optimize(graph: Graph) -> Graph:
    after_stage(graph, "capture")
    for each in PASSES:
        graph = each(graph)
        after_stage(graph, each.__name__)
    return graph


def _evaluated(node: Node) -> dict[Root, Root] | None:
    """Return a constant for each result, unless another thread has since changed the default dtype."""
    call = kernel_call(node.op, *resolver((node.args, node.kwargs), {})([]))
    tensors = tensors_in(call and call.run())  # an assertion has no call, and held when it was recorded
    if list(map(Layout.of, tensors)) != [root.layout for root in node.makes]:
        return None
    return {root: Constant(root.layout, tensor) for root, tensor in zip(node.makes, tensors, strict=True)}


def _is_pure(node: Node) -> bool:
    """Return whether its results, or its error, are known to follow from its operands alone."""
    if type(node.op) is Subgraph:
        return False
    return not (node.left_to_torch or node.writes or node.draws or node.only_allocates or node.gives is not None)


def _changed_roots(graph: Graph) -> set[Root]:
    return {root for node in graph.nodes for root in may_write(node)}


def _key(value: object) -> object:
    """Return a key for an operand. It tells `1`, `1.0` and `True` apart, and `0.0` from `-0.0`, as torch does."""
    if isinstance(value, tuple | list):
        return tuple(map(_key, value))
    return value if isinstance(value, View | Form | Symbol) else (type(value), repr(value))
