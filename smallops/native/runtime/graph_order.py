"""Finds the nodes of an autograd graph, and gives them in the order in which torch's engine would run them.

A *port* is one input of one node, where a gradient is summed. The ports of a graph are numbered from zero.
"""

from typing import Annotated

from smallops.native.abi.autograd import FACTS, OPTIONS_MASK, Edge, InputMetadata, Node
from smallops.native.compiler.primitives import call_address, out_of_line, scalar_loops
from smallops.native.compiler.structs import Inline, Object, Pointer, Struct
from smallops.native.runtime.hashing import mix, top_bits

# Why the pass is torch's.
FAILED, HOOKED, UNKNOWN_NODE, UNUSUAL, TOO_LARGE, STALE = range(1, 7)

MAX_NUMEL = 1 << 19  # beyond that, arithmetic is all that counts, and torch frees memory sooner
TABLE_BITS = 18
MAX_NODES, MAX_PORTS = 1 << (TABLE_BITS - 1), 1 << TABLE_BITS


class Visit(Struct):
    node: Node
    owner: int  # the address of a pointer that owns it
    waiting: int  # how many edges lead to it from nodes that have yet to run
    first_port: int
    home: int  # its place in the table


class Order(Struct):
    port_total: int
    visit_count: int
    ready_count: int
    ready: Annotated[Pointer[Object], Inline(MAX_NODES)]  # a heap of visits
    table: Annotated[Pointer[Object], Inline(1 << TABLE_BITS)]  # of visits, by a hash of the node
    visits: Annotated[Pointer[Visit], Inline(MAX_NODES)]


ORDER = Order.singleton()


def edge_count(node: Node) -> int:
    return (node.edges_end - node.first_edge) // FACTS.edge_size


def edge_at(node: Node, place: int) -> Edge:
    return Edge(node.first_edge + place * FACTS.edge_size)


@out_of_line
def _visit(owner: int) -> Visit:
    """Return a node's record, which is made if need be, or null if there is no room."""
    node = Edge(owner).node
    home = top_bits(mix(0, node.address), TABLE_BITS)
    while ORDER.table[home]:
        if Visit(ORDER.table[home]).node.address == node.address:
            return Visit(ORDER.table[home])
        home = (home + 1) & ((1 << TABLE_BITS) - 1)
    if ORDER.visit_count == MAX_NODES or ORDER.port_total + node.input_count > MAX_PORTS:
        return Visit(0)
    visit = ORDER.visits[ORDER.visit_count]
    visit.node, visit.owner, visit.waiting, visit.first_port, visit.home = node, owner, 0, ORDER.port_total, home
    ORDER.table[home] = visit.address
    ORDER.visit_count += 1
    ORDER.port_total += node.input_count
    return visit


@out_of_line
@scalar_loops
def discover(owner: int) -> int:
    """Find the nodes and count their dependencies. This makes no Python object, so it refuses quickly."""
    ORDER.visit_count = ORDER.port_total = ORDER.ready_count = 0
    if not _visit(owner):
        return TOO_LARGE
    _push_ready(ORDER.visits[0])
    done = 0
    while done < ORDER.visit_count:
        node = ORDER.visits[done].node
        if node.pre_hooks or node.post_hooks or node.tensor_hooks or node.retaining_hooks:
            return HOOKED
        for place in range(edge_count(node)):
            edge = edge_at(node, place)
            if edge.node:
                refusal = _check_form(edge.node.inputs[edge.input_nr])
                visit = _visit(edge.address)
                if refusal or not visit:
                    return refusal if refusal else TOO_LARGE
                visit.waiting += 1
        done += 1
    return 0


@scalar_loops
def _check_form(form: InputMetadata) -> int:
    options, numel = form.options & OPTIONS_MASK, 1
    if (options != FACTS.float32 and options != FACTS.float64) or form.sizes.address != form.inline_sizes.address:
        return UNUSUAL
    for dim in range(form.rank):
        numel *= form.sizes[dim]
    return 0 if 0 <= numel <= MAX_NUMEL else TOO_LARGE


def _is_sooner(first: Object, second: Object) -> bool:
    return Visit(first).node.sequence_nr > Visit(second).node.sequence_nr


def _push_ready(visit: Visit) -> None:
    heap, place = ORDER.ready, ORDER.ready_count
    ORDER.ready_count += 1
    while place and _is_sooner(visit.address, heap[(place - 1) >> 1]):
        heap[place] = heap[(place - 1) >> 1]
        place = (place - 1) >> 1
    heap[place] = visit.address


def pop_ready() -> Visit:
    ORDER.ready_count -= 1
    heap, count, place = ORDER.ready, ORDER.ready_count, 0
    first, last = heap[0], heap[count]
    while 2 * place + 1 < count:
        child = 2 * place + 1
        child += child + 1 < count and _is_sooner(heap[child + 1], heap[child])
        if not _is_sooner(heap[child], last):
            break
        heap[place], place = heap[child], child
    heap[place] = last
    return Visit(first)


def follow(edge: Edge) -> int:
    """Note that a node which has run has this edge. Return the port to which it leads."""
    target = _visit(edge.address)
    target.waiting -= 1
    if not target.waiting:
        _push_ready(target)
    return target.first_port + edge.input_nr


def end() -> None:
    """Make room for the next graph. `release` still works."""
    for place in range(ORDER.visit_count):
        ORDER.table[ORDER.visits[place].home] = 0


def release() -> int:
    """Free the tensors that the latest walk's nodes have saved. Whoever calls this must still hold those nodes."""
    for place in range(ORDER.visit_count):
        node = ORDER.visits[place].node
        call_address(node.virtual_functions[FACTS.release_variables], node.address)
    return 0
