"""Reads and copies the edges of autograd's graph.

How a node's owners are counted differs between releases of torch. So torch itself copies and drops every edge.
"""

from smallops.compiler.primitives import on_stack, out_of_line, scalar_loops
from smallops.compiler.structs import Object
from smallops.native.abi.autograd import FACTS, Edge, Node, gradient_edge, meta_of, set_gradient_edge
from smallops.native.abi.counted import TensorHandle
from smallops.native.abi.libtorch import PyTensor
from smallops.native.abi.plan import Words


def edge_count(node: Node) -> int:
    return (node.edges[0].end - node.edges[0].begin) // FACTS.edge_size


def edge_at(node: Node, index: int) -> Edge:
    return Edge(node.edges[0].begin + index * FACTS.edge_size)


def borrowed(tensor: Object) -> TensorHandle:
    """Return a C++ tensor for a Python one. It is on the caller's stack, and owns nothing."""
    reference = on_stack(TensorHandle)
    reference.impl = PyTensor(tensor).impl
    return reference


@out_of_line
@scalar_loops
def construct_edge(target: Edge, owner: int, input_nr: int) -> None:
    """Construct an edge to a node at `target`, which is uninitialised memory."""
    carrier = meta_of(FACTS.carrier)
    for word in range(FACTS.pointer_words):
        carrier.grad_fn[word] = Words(owner).items[word]
    carrier.output_nr = input_nr
    gradient_edge(target, borrowed(FACTS.carrier))
    for word in range(FACTS.pointer_words):
        carrier.grad_fn[word] = 0


@out_of_line
def drop_edge(edge: Edge) -> None:
    """Make an edge null. Its node must have another owner."""
    set_gradient_edge(borrowed(FACTS.carrier), edge)
    set_gradient_edge(borrowed(FACTS.carrier), edge)


def set_history(tensor: Object, owner: int, output_nr: int) -> int:
    """Make a tensor that is no view, and has no `grad_fn` yet, a result of a node."""
    edge = Edge(on_stack(Words).address)
    construct_edge(edge, owner, output_nr)
    set_gradient_edge(borrowed(tensor), edge)
    return 0
