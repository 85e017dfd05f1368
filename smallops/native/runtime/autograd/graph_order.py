"""Finds the nodes of an autograd graph, and gives them in the order in which torch's engine would run them.

A *port* is one input of one node, where a gradient is summed. The ports of a graph are numbered from zero.
"""

from typing import Annotated

from smallops.compiler.primitives import call_address, out_of_line, scalar_loops
from smallops.compiler.structs import Inline, Object, Pointer, Struct
from smallops.native.abi.autograd import FACTS, Edge, Node
from smallops.native.runtime.autograd.edges import edge_at, edge_count
from smallops.native.runtime.hashing import mix, top_bits

TABLE_BITS = 18
MAX_NODES = 1 << (TABLE_BITS - 1)
MAX_PORTS = 1 << TABLE_BITS


class Visit(Struct):
    node: Node
    owner: int
    waiting: int  # how many edges lead to it from nodes that have yet to run
    first_port: int
    home: int  # its place in the table
    is_wanted: int  # in a pass to only some inputs, whether it is one or leads to one


class Order(Struct):
    port_total: int
    visit_count: int
    ready_count: int
    ready: Annotated[Pointer[Object], Inline(MAX_NODES)]  # a heap of visits
    table: Annotated[Pointer[Object], Inline(1 << TABLE_BITS)]  # of visits, by a hash of the node
    visits: Annotated[Pointer[Visit], Inline(MAX_NODES)]


ORDER = Order.singleton()


def begin() -> None:
    ORDER.visit_count = ORDER.port_total = ORDER.ready_count = 0


def _home_of(node: Node) -> int:
    home = top_bits(mix(0, node.address), TABLE_BITS)
    while ORDER.table[home] and Visit(ORDER.table[home]).node.address != node.address:
        home = (home + 1) & ((1 << TABLE_BITS) - 1)
    return home


def visit_of(node: Node) -> Visit:
    """Return a node's record, or null if it is not in the graph."""
    return Visit(ORDER.table[_home_of(node)])


@out_of_line
def add(owner: int) -> Visit:
    """Return a node's record, which is made if need be, or null if there is no room."""
    node = Edge(owner).node
    home = _home_of(node)
    if ORDER.table[home]:
        return Visit(ORDER.table[home])
    if ORDER.visit_count == MAX_NODES or ORDER.port_total + node.input_count > MAX_PORTS:
        return Visit(0)
    visit = ORDER.visits[ORDER.visit_count]
    visit.node = node
    visit.owner = owner
    visit.waiting = visit.is_wanted = 0
    visit.first_port = ORDER.port_total
    visit.home = home
    ORDER.table[home] = visit.address
    ORDER.visit_count += 1
    ORDER.port_total += node.input_count
    return visit


@out_of_line
@scalar_loops
def discover(min_depth: int) -> bool:
    """Find all that the nodes which have been added lead to, down to some depth. Return whether there was room."""
    done = 0
    root_count = ORDER.visit_count
    while done < ORDER.visit_count:
        node = ORDER.visits[done].node
        for place in range(edge_count(node)):
            edge = edge_at(node, place)
            if edge.node and edge.node.topological_nr >= min_depth:
                visit = add(edge.address)
                if not visit:
                    return False
                visit.waiting += 1
        done += 1
    for place in range(root_count):
        if not ORDER.visits[place].waiting:
            _push_ready(ORDER.visits[place])
    return True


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
    heap = ORDER.ready
    count = ORDER.ready_count
    place = 0
    first, last = heap[0], heap[count]
    while 2 * place + 1 < count:
        child = 2 * place + 1
        child += child + 1 < count and _is_sooner(heap[child + 1], heap[child])
        if not _is_sooner(heap[child], last):
            break
        heap[place] = heap[child]
        place = child
    heap[place] = last
    return Visit(first)


@out_of_line
def follow(target: Visit) -> None:
    """Note that a node which has run has an edge to this one."""
    target.waiting -= 1
    if not target.waiting:
        _push_ready(target)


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
