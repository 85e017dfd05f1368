"""The steps that give a replay's results their autograd nodes.

A fused node is one of torch's Python nodes, filled in here as `Function.apply` would, in a tenth of the time.
"""

from typing import Annotated, Any

from smallops.compiler.primitives import out_of_line, scalar_loops
from smallops.compiler.structs import WORD, Object, Pointer, Struct, Trailing
from smallops.native.abi import autograd, cpython
from smallops.native.abi.autograd import FACTS, IS_MSVC, Edge, Node, PyFunction, SavedVariable, Vector, meta_of
from smallops.native.abi.cpython import PyBytes, PyObject, PyTuple
from smallops.native.abi.libtorch import PyTensor, delete_handle, requires_grad
from smallops.native.abi.plan import DONE, FAILED, Frame
from smallops.native.abi.state import STATE
from smallops.native.runtime.autograd.edges import borrowed, construct_edge, drop_edge, edge_at, edge_count, set_history
from smallops.native.runtime.memory import Word
from smallops.native.runtime.replay import Binding

_ALIGNED_FROM, _ALIGNMENT = 4096, 32  # bytes

# The ways in which a fused node keeps a tensor.
ITSELF = 0
ALIAS = 1  # another tensor on its memory, with its version counter
UNVERSIONED = 2  # another tensor on its memory, with a counter of its own
BASE = 3  # the tensor that a view of it would keep alive

OF_A_TENSOR = -1  # given for an edge's `input_nr` when its slot holds a tensor rather than a node
HEADER_BYTES = object.__basicsize__
VECTOR_BYTES = Vector.nbytes


class Credit(Struct):
    """How many fused nodes a recording has made, less a price for each that needed torch's nodes after all."""

    balance: int


class PackedRegion(Struct):
    """What the fused nodes of one region have in common."""

    identity: int  # a number for the region, the same at every size
    size: int  # the value of the recording's changing size, or zero if it has none
    is_sound: int  # whether the recorded call left its saved tensors intact
    calls_python: int  # whether it stands for a node of one of the program's `Function`s
    sequence_offset: int  # the head's sequence number, counted from the start of the call
    node_count: int
    credit: Credit
    results: Object  # a tuple of tensors with the forms of the node's results
    edge_count: int
    kept_count: int
    operand_count: int  # how many of the kept tensors, from the first, the backward pass reads
    forms: Annotated[Pointer[Binding], Trailing]  # the forms of those tensors


def is_fused(context: PyFunction) -> bool:
    """Return whether a node that is written in Python is a fused one, and has not expanded."""
    return PyObject(context.address).type == FACTS.fused_class and context.region != 0


def region_of(context: PyFunction) -> PackedRegion:
    return PackedRegion(PyBytes(context.region).content.address)


def context_of(owner: int) -> PyFunction:
    """Return the Python object of a node that is written in Python."""
    context = autograd.wrap_node(owner)
    cpython.release(context)  # the node has it
    return PyFunction(context)


@scalar_loops
def reserve_numbers(frame: Frame, target: int, count: int) -> None:
    """Take the sequence numbers that torch's nodes would have had. The slot's data gets the first."""
    frame.slots[target].data = autograd.next_sequence_nr()
    for _ in range(count - 1):
        autograd.next_sequence_nr()


def renumber(frame: Frame, view: int, first_number: int, sequence_offset: int) -> None:
    """Give a view's node the sequence number that it had in the recorded call."""
    node = Node(meta_of(frame.slots[view].object).grad_fn[0])
    node.sequence_nr = frame.slots[first_number].data + sequence_offset


@scalar_loops
def new_node(frame: Frame, target: int, region: int) -> int:
    """Make a node with null edges. The slot's data gets an owner of it."""
    collecting = cpython.pause_collector()
    made = frame.slots[target].object = cpython.vectorcall(FACTS.fused_class, 0, 0, 0)
    cpython.resume_collector(collecting)
    if not made:
        return FAILED
    context = PyFunction(made)
    packed = PackedRegion(PyBytes(frame.slots[region].object).content.address)
    node = Node(context.owner[0])
    results = PyTuple(packed.results)
    frame.slots[target].data = context.owner.address
    context.materializes_grads = 0

    _allocate(node.edges[0], packed.edge_count * FACTS.edge_size)
    for index in range(packed.edge_count):
        edge_at(node, index).node = Node(0)
    bits = context.is_tensor_input[0]
    words = packed.edge_count // 64 + 1
    bits.begin = autograd.operator_new(words * WORD)
    bits.end = bits.begin + (words - 1) * WORD
    bits.end_bit = packed.edge_count % 64
    bits.capacity_end = bits.end + WORD
    for address in range(bits.begin, bits.capacity_end, WORD):
        Word(address).value = -1

    if results.length > node.input_capacity:
        node.input_memory = autograd.c_malloc(results.length * FACTS.metadata_size)
        node.input_capacity = results.length
    for index in range(results.length):
        autograd.construct_input_metadata(node.inputs[index], borrowed(results.items[index]))
    node.input_count = results.length
    return DONE


@scalar_loops
def adopt_node(frame: Frame, source: int) -> None:
    """Do what `new_node` does, given a result of a node that torch made with edges to `cpp.unused_leaf`."""
    owner = meta_of(frame.slots[source].object).grad_fn
    frame.slots[source].data = owner.address
    for index in range(edge_count(Node(owner[0]))):
        drop_edge(edge_at(Node(owner[0]), index))


@scalar_loops
def connect(
    frame: Frame, source: int, region: int, first_number: int, edges: Pointer[int], kept: Pointer[int], results: Any
) -> int:
    """Give a new node its edges, its kept tensors and its results.

    The tables hold pairs: a slot and an `input_nr` in `edges`, a slot and a way to keep in `kept`, and a slot and an
    `output_nr` in `results`, which ends with a zero.
    """
    slots = frame.slots
    owner = slots[source].data
    node = Edge(owner).node
    context = context_of(owner)
    context.region = slots[region].object
    cpython.hold(context.region)
    packed = region_of(context)

    depth = 0
    for index in range(packed.edge_count):
        edge = edge_at(node, index)
        slot = slots[edges[2 * index]]
        input_nr = edges[2 * index + 1]
        if input_nr != OF_A_TENSOR:
            construct_edge(edge, slot.data, input_nr)
        elif is_up_to_date(slot.object):
            autograd.gradient_edge(edge, borrowed(slot.object))
        else:
            return FAILED
        depth = max(depth, edge.node.topological_nr if edge.node else 0)
    node.topological_nr = depth + packed.node_count + 1  # which leaves room for torch's nodes
    node.sequence_nr = slots[first_number].data + packed.sequence_offset

    saved = context.saved[0]
    _allocate(saved, packed.kept_count * FACTS.saved_size)
    for index in range(packed.kept_count):
        _keep(SavedVariable(saved.begin + index * FACTS.saved_size), slots[kept[2 * index]].object, kept[2 * index + 1])
    while results[0]:
        set_history(slots[results[0]].object, owner, results[1])
        results += 2
    packed.credit.balance += 1
    return DONE


def _allocate(vector: Vector, size: int) -> None:
    if IS_MSVC and size >= _ALIGNED_FROM:  # such a vector is aligned, and has its block's address just before it
        block = autograd.operator_new(size + _ALIGNMENT + WORD - 1)
        vector.begin = (block + _ALIGNMENT + WORD - 1) & -_ALIGNMENT
        Word(vector.begin - WORD).value = block
    elif size:
        vector.begin = autograd.operator_new(size)
    if size:
        vector.end = vector.capacity_end = vector.begin + size


def is_up_to_date(tensor: Object) -> bool:
    """Have torch renew a view's node. Return False if that raises, which is safe only by way of Python."""
    meta = meta_of(tensor)
    if not meta or meta.virtual_functions == FACTS.plain_meta:
        return True
    node = cpython.get_attribute(tensor, FACTS.grad_fn_name)
    cpython.decref(node)
    return node != 0


def has_node(_: Object, arguments: Pointer[Object], count: int) -> Object:
    """A builtin that returns False for a view which `cpp.leads_nowhere`, or which autograd can no longer follow."""
    is_sound = is_up_to_date(arguments[0])
    meta = meta_of(arguments[0])
    if is_sound and meta and meta.virtual_functions != FACTS.plain_meta and not meta.grad_fn[0]:
        base = cpython.get_attribute(arguments[0], FACTS.base_name)
        is_sound = base != 0 and (base == STATE.none or not requires_grad(PyTensor(base).impl))
        cpython.decref(base)
    cpython.clear_error()
    return cpython.new_bool(is_sound)


@out_of_line
def _keep(target: SavedVariable, tensor: Object, way: int) -> None:
    if way == ITSELF:
        autograd.construct_saved_variable(target, borrowed(tensor), False, False)
    elif way == BASE:
        base = cpython.get_attribute(tensor, FACTS.base_name)
        kept = base if base and base != STATE.none else tensor
        autograd.construct_saved_variable(target, borrowed(kept), False, False)
        cpython.decref(base)
    else:
        alias = autograd.operator_new(WORD)
        # Microsoft's ABI has a method's object before the address for its result.
        first = borrowed(tensor).address if IS_MSVC else alias
        second = alias if IS_MSVC else borrowed(tensor).address
        if way == ALIAS:
            autograd.tensor_data(first, second)
        else:
            autograd.variable_data(first, second)
        autograd.construct_saved_variable(target, alias, False, False)
        delete_handle(alias)


def save_over(target: SavedVariable, spare: SavedVariable, tensor: Object, is_result: int) -> int:
    """Replace a saved tensor. `spare`, an unused variable of another node, takes the old one and later frees it.

    A result is saved as by an op that wrote to a view: with a weak pointer to its node, which can then be any node.
    """
    autograd.construct_saved_variable(spare, borrowed(tensor), is_result, is_result)
    _swap_words(target.address, spare.address, FACTS.saved_size)
    return 0


def swap_nodes(first: PyFunction, second: PyFunction) -> int:
    """Exchange the edges of two Python nodes, and all that they have saved. Each keeps its hooks and its numbers."""
    _swap_words(Node(first.owner[0]).edges.address, Node(second.owner[0]).edges.address, VECTOR_BYTES)
    start = first.address + HEADER_BYTES
    _swap_words(start, second.address + HEADER_BYTES, first.owner.address - start)
    return 0


@scalar_loops
def _swap_words(first: int, second: int, size: int) -> None:
    """Swap two blocks of memory. A pointer into a block itself, as a small vector has, moves with it."""
    for offset in range(0, size, WORD):
        one, other = Word(first + offset), Word(second + offset)
        one.value, other.value = _moved(other.value, second, first, size), _moved(one.value, first, second, size)


def _moved(word: int, old: int, new: int, size: int) -> int:
    return word - old + new if old <= word < old + size else word
