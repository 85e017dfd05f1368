"""Finds the nodes of an autograd graph, and gives them in the order in which torch's engine would run them.

A *port* is one input of one node, where a gradient is summed. The ports of a graph are numbered from zero.
"""

from typing import Annotated

from smallops.compiler.primitives import call_address, out_of_line, scalar_loops
from smallops.compiler.structs import Inline, Object, Pointer, Struct
from smallops.native.abi.autograd import FACTS, Edge, Node
from smallops.native.runtime.autograd.edges import edge_at, edge_count
from smallops.native.runtime.hashing import mix, top_bits
from smallops.native.runtime.memory import Word

TABLE_BITS = 18
MAX_NODES = 1 << (TABLE_BITS - 1)
MAX_PORTS = 1 << TABLE_BITS


class Visit(Struct):
    """What is known of one node of the graph."""

    node: Node  # first, for `index_in`
    owner: int
    waiting: int  # how many edges lead to it from nodes that have yet to run
    first_port: int
    table_index: int
    is_wanted: int  # whether the pass needs it. With `inputs`, that is if it is an input's node or leads to one


class Order(Struct):
    port_total: int
    visit_count: int
    ready_count: int
    ready: Annotated[Pointer[Object], Inline(MAX_NODES)]  # a heap of visits
    table: Annotated[Pointer[Object], Inline(1 << TABLE_BITS)]  # the visits, by a hash of their node
    visits: Annotated[Pointer[Visit], Inline(MAX_NODES)]


ORDER = Order.singleton()


def begin() -> None:
    ORDER.visit_count = ORDER.port_total = ORDER.ready_count = 0


def index_in(table: Pointer[Object], bits: int, key: int) -> int:
    """Return where a key is, or belongs, in a hash table of structs whose first word is their key."""
    index = top_bits(mix(0, key), bits)
    while table[index] and Word(table[index]).value != key:
        index = (index + 1) & ((1 << bits) - 1)
    return index


def visit_of(node: Node) -> Visit:
    """Return a node's visit, or null if it is not in the graph."""
    return Visit(ORDER.table[index_in(ORDER.table, TABLE_BITS, node.address)])


@out_of_line
def add(owner: int) -> Visit:
    """Return a node's visit, which is made if need be, or null if there is no room."""
    node = Edge(owner).node
    table_index = index_in(ORDER.table, TABLE_BITS, node.address)
    if ORDER.table[table_index]:
        return Visit(ORDER.table[table_index])
    if ORDER.visit_count == MAX_NODES or ORDER.port_total + node.input_count > MAX_PORTS:
        return Visit(0)
    visit = ORDER.visits[ORDER.visit_count]
    visit.node = node
    visit.owner = owner
    visit.waiting = visit.is_wanted = 0
    visit.first_port = ORDER.port_total
    visit.table_index = table_index
    ORDER.table[table_index] = visit.address
    ORDER.visit_count += 1
    ORDER.port_total += node.input_count
    return visit


@out_of_line
@scalar_loops
def discover(min_depth: int) -> bool:
    """Add every node that the added ones lead to, down to `min_depth`. Return whether there was room."""
    done = 0
    start_count = ORDER.visit_count
    while done < ORDER.visit_count:
        node = ORDER.visits[done].node
        for index in range(edge_count(node)):
            edge = edge_at(node, index)
            if edge.node and edge.node.topological_nr >= min_depth:
                visit = add(edge.address)
                if not visit:
                    return False
                visit.waiting += 1
        done += 1
    for index in range(start_count):
        if not ORDER.visits[index].waiting:
            _push_ready(ORDER.visits[index])
    return True


@out_of_line
@scalar_loops
def restart_with_wanted() -> None:
    """Begin the order again, once all the nodes have been popped. Count only the edges to wanted ones from now on."""
    for visit in range(ORDER.visit_count):
        node = ORDER.visits[visit].node
        for index in range(edge_count(node)):
            if edge_at(node, index).node:
                visit_of(edge_at(node, index).node).waiting += 1
    if ORDER.visits[0].is_wanted:
        _push_ready(ORDER.visits[0])


def _is_sooner(first: Object, second: Object) -> bool:
    return Visit(first).node.sequence_nr > Visit(second).node.sequence_nr


def _push_ready(visit: Visit) -> None:
    heap = ORDER.ready
    index = ORDER.ready_count
    ORDER.ready_count += 1
    while index and _is_sooner(visit.address, heap[(index - 1) >> 1]):
        heap[index] = heap[(index - 1) >> 1]
        index = (index - 1) >> 1
    heap[index] = visit.address


def pop_ready() -> Visit:
    ORDER.ready_count -= 1
    heap = ORDER.ready
    count = ORDER.ready_count
    index = 0
    first, last = heap[0], heap[count]
    while 2 * index + 1 < count:
        child = 2 * index + 1
        child += child + 1 < count and _is_sooner(heap[child + 1], heap[child])
        if not _is_sooner(heap[child], last):
            break
        heap[index] = heap[child]
        index = child
    heap[index] = last
    return Visit(first)


@out_of_line
def count_edge_to(target: Visit) -> None:
    """Count one edge to a node as done. After the last one, the node is ready to run."""
    target.waiting -= 1
    if not target.waiting:
        _push_ready(target)


def end() -> None:
    """Empty the table for the next graph. The visits stay, for `release`."""
    for index in range(ORDER.visit_count):
        ORDER.table[ORDER.visits[index].table_index] = 0


def release() -> int:
    """Free the tensors that the latest walk's wanted nodes have saved. The caller must still hold those nodes."""
    for index in range(ORDER.visit_count):
        node = ORDER.visits[index].node
        if ORDER.visits[index].is_wanted:
            call_address(node.virtual_functions[FACTS.release_variables], node.address)
    return 0
