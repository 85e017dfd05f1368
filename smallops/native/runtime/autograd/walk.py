"""Cuts an autograd graph into segments, in the order of `graph_order`, and writes down the key of each.

A segment's *key* is all that its work depends on besides its tensors. For each node it has three runs of words, each
after its length: the ports of the inputs, the ports of the edges, and the rest. Ports are numbered within the segment,
so that its key is the same wherever it recurs. All sizes are left out of those runs, which are the key's *outline*.
They come last, followed by their count.
"""

from typing import Annotated

from smallops.compiler.primitives import from_bits, on_stack, out_of_line, scalar_loops, to_bits
from smallops.compiler.structs import WORD, Inline, Object, Pointer, Struct
from smallops.native.abi import autograd, cpython, libtorch
from smallops.native.abi.autograd import FACTS, OPTIONS_MASK, InputMetadata, Node, PyFunction, SavedVariable
from smallops.native.abi.cpython import PyFloat, PyList, PyObject, PyTuple
from smallops.native.abi.libtorch import PyTensor
from smallops.native.abi.plan import Words
from smallops.native.abi.state import STATE
from smallops.native.runtime.autograd import fused_node, graph_order, survey
from smallops.native.runtime.autograd.edges import edge_at, edge_count
from smallops.native.runtime.autograd.fused_node import region_of
from smallops.native.runtime.autograd.graph_order import MAX_PORTS, ORDER, Visit
from smallops.native.runtime.autograd.survey import FAILED, LEAF, PLANNED, PYTHON, TOO_LARGE, UNUSUAL, Kind
from smallops.native.runtime.hashing import mix
from smallops.native.runtime.memory import Word
from smallops.native.runtime.signature import is_tensor
from smallops.native.runtime.tuples import tuple_of

MAX_NUMEL = 1 << 19  # beyond this, only the arithmetic counts, and torch frees memory sooner
MAX_KEY = 1 << 16  # words
MAX_SEGMENT = 64  # nodes
MAX_OPERANDS = 200
MAX_FAN = 16  # one of torch's nodes with more inputs or edges is a segment by itself
NO_PORT = -1

# The bits of the word with which the rest of a node's key begins.
IS_OPAQUE = 1  # the node is a segment by itself, and its key does not describe its work
IS_RETURNED = 2
CALLS_PYTHON = 4  # it is the node of a program's `Function`, or a fused node that stands for one
IS_FUNCTION = 8  # it is the former, and is its own saved value


class Port(Struct):
    segment: int  # the latest segment that has used the port, counted from one
    number: int  # twice its index in that segment, plus one if it came there with a gradient
    is_read: int


class Walk(Struct):
    segments: Object  # a list, which gets a tuple for each: key, nodes, saved values, ports taken, ports given
    leaves: Object  # a list, which gets a tuple for each: tensor, node, port
    flags: int  # `IS_RETURNED` if the program gets the gradients themselves
    # For the open segment, which is the one being written.
    nodes: Object  # a list
    saved: Object  # a list
    port_count: int
    key_length: int
    size_count: int
    sizes: Annotated[Pointer[int], Inline(MAX_KEY)]
    fingerprints: Annotated[Pointer[int], Inline(MAX_SEGMENT)]
    open_ports: Annotated[Pointer[int], Inline(MAX_KEY)]
    key: Annotated[Pointer[int], Inline(MAX_KEY)]
    ports: Annotated[Pointer[Port], Inline(MAX_PORTS)]


WALK = Walk.singleton()


@scalar_loops
def walk(_: Object, arguments: Pointer[Object], count: int) -> Object:
    """A builtin that lists the segments and leaves of a pass. It returns zero, or the status that leaves it to torch.

    It takes the pass's output, a tuple of its gradient, six lists to fill, a tuple of its inputs, and the `flags`. Two
    of the lists are the `Survey`'s, and four the `Walk`'s. The inputs must be leaves. The output's port is its
    `output_nr`. If the status is `PARTIAL`, the lists are complete.
    """
    output = autograd.meta_of(arguments[0])
    WALK.segments = arguments[4]
    WALK.leaves = arguments[5]
    WALK.nodes = arguments[6]
    WALK.saved = arguments[7]
    WALK.flags = cpython.int_bits(arguments[9])
    WALK.port_count = WALK.key_length = WALK.size_count = 0
    collecting = cpython.pause_collector()
    graph_order.begin()
    is_shallow = Node(output.grad_fn[0]).topological_nr <= survey.MAX_WRAPPED_DEPTH
    has_room = is_shallow and bool(graph_order.add(output.grad_fn.address)) and graph_order.discover(0)
    status = _check_forms() if has_room else TOO_LARGE
    if not status:
        status = survey.inspect(arguments[2], arguments[3], PyTuple(arguments[1]), True)
    if not status:
        for port in range(ORDER.port_total):
            WALK.ports[port].segment = WALK.ports[port].is_read = 0
        WALK.ports[output.output_nr].segment = -1
        extent = _choose_nodes(PyTuple(arguments[8]))
        status = _schedule()
        status = status or extent
    graph_order.end()
    cpython.resume_collector(collecting)
    if status == FAILED:
        cpython.clear_error()
    return cpython.new_int(status)


@out_of_line
@scalar_loops
def _choose_nodes(inputs: PyTuple) -> int:
    if not inputs.length:
        for visit in range(ORDER.visit_count):
            ORDER.visits[visit].is_wanted = True
        return 0
    status = survey.mark_wanted(inputs)
    graph_order.restart_with_wanted()
    return status


@out_of_line
@scalar_loops
def _check_forms() -> int:
    for visit in range(ORDER.visit_count):
        node = ORDER.visits[visit].node
        for index in range(edge_count(node)):
            edge = edge_at(node, index)
            status = _check_form(edge.node.inputs[edge.input_nr]) if edge.node else 0
            if status:
                return status
    return 0


@scalar_loops
def _check_form(form: InputMetadata) -> int:
    options = form.options & OPTIONS_MASK
    numel = 1
    if (options != FACTS.float32 and options != FACTS.float64) or form.sizes.address != form.inline_sizes.address:
        return UNUSUAL
    for dim in range(form.rank):
        numel *= form.sizes[dim]
    return 0 if 0 <= numel <= MAX_NUMEL else TOO_LARGE


@out_of_line
def _schedule() -> int:
    while ORDER.ready_count:
        visit = graph_order.pop_ready()
        wrapper = autograd.wrap_node(visit.owner)
        if not wrapper:
            return FAILED
        kind = survey.kind_of(visit.node)
        status = _add_leaf(visit, wrapper) if kind.treatment == LEAF else _add_node(visit, wrapper, kind)
        cpython.decref(wrapper)
        if status:
            return status
    return _close_segment()


@out_of_line
@scalar_loops
def _add_leaf(visit: Visit, wrapper: Object) -> int:
    leaf = cpython.get_attribute(wrapper, FACTS.variable_name)
    if not leaf:
        return FAILED
    impl = PyTensor(leaf).impl
    form = visit.node.inputs[0]
    is_usual = is_tensor(leaf) and impl.keys == STATE.keys[0].tensor
    is_usual = is_usual and impl.rank == form.rank and libtorch.requires_grad(impl)
    for dim in range(form.rank if is_usual else 0):  # `.data` may have been assigned since
        is_usual &= impl.sizes[dim] == form.sizes[dim]
    is_usual &= STATE.itemsizes[impl.dtype & 0xFF] == (4 if form.options & OPTIONS_MASK == FACTS.float32 else 8)
    if not is_usual:
        cpython.decref(leaf)
        return UNUSUAL
    cpython.incref(wrapper)
    items = on_stack(Words).items
    items[0], items[1], items[2] = leaf, wrapper, cpython.new_int(visit.first_port)
    return survey.append_new(WALK.leaves, tuple_of(items, 3))


@out_of_line
@scalar_loops
def _add_node(visit: Visit, wrapper: Object, kind: Kind) -> int:
    node = visit.node
    is_fused = kind.treatment == PYTHON and fused_node.is_fused(PyFunction(wrapper))
    is_function = kind.treatment == PYTHON and not is_fused
    calls_python = is_function or (is_fused and region_of(PyFunction(wrapper)).calls_python != 0)
    null_edges = 0
    edges = edge_count(node)
    saved_count = region_of(PyFunction(wrapper)).operand_count if is_fused else kind.saved_count
    for index in range(edges):
        null_edges += not edge_at(node, index).node
    operands = node.input_count + edges + saved_count
    can_be_planned = (is_fused and not calls_python) or kind.treatment == PLANNED
    is_opaque = not can_be_planned or null_edges > kind.max_null_edges or operands > MAX_OPERANDS
    is_alone = is_opaque or (not is_fused and max(node.input_count, edges) > MAX_FAN)

    identity = region_of(PyFunction(wrapper)).identity if is_fused else kind.address
    identity = PyObject(wrapper).type if is_function else identity
    fingerprint = _fingerprint(node, identity)
    count = PyList(WALK.nodes).length
    is_full = count == MAX_SEGMENT or WALK.port_count + PyList(WALK.saved).length + operands > MAX_OPERANDS
    repeats = False
    for index in range(count):
        repeats |= WALK.fingerprints[index] == fingerprint
    if (is_alone or is_full or repeats) and _close_segment():
        return FAILED
    if WALK.key_length + WALK.size_count + 16 * operands >= MAX_KEY // 2:
        return TOO_LARGE
    WALK.fingerprints[PyList(WALK.nodes).length] = fingerprint
    if cpython.list_append(WALK.nodes, wrapper):
        return FAILED

    _put_wiring(visit)
    start = WALK.key_length
    _put(0)
    _put(IS_OPAQUE * is_opaque | CALLS_PYTHON * calls_python | IS_FUNCTION * is_function | WALK.flags)
    _put(identity)
    if is_fused:
        status = _put_kept(PyFunction(wrapper), saved_count)
    else:
        status = _put_itself(wrapper) if is_function else _put_saved(node, kind, is_opaque)
    for index in range(0 if is_opaque or status else PyTuple(kind.names).length):
        value = cpython.get_attribute(wrapper, PyTuple(kind.names).items[index])
        status = _put_value(value, kind.size_names >> index & 1) if value else FAILED
        cpython.decref(value)
        if status:
            break
    for index in range(edges):
        edge = edge_at(node, index)
        if edge.node:
            _put_form(edge.node.inputs[edge.input_nr])
    WALK.key[start] = WALK.key_length - start - 1
    return _close_segment() if is_alone and not status else status


@scalar_loops
def _fingerprint(node: Node, identity: int) -> int:
    """Hash a node's class and shape. A segment ends before a repeat, so that a loop gives the same few segments."""
    form = node.inputs[0]
    for dim in range(form.rank if node.input_count and form.sizes.address == form.inline_sizes.address else 0):
        identity = mix(identity, form.sizes[dim])
    return identity


def _put(word: int) -> None:
    WALK.key[WALK.key_length] = word
    WALK.key_length += 1


def _put_size(size: int) -> None:
    WALK.sizes[WALK.size_count] = size
    WALK.size_count += 1


def _put_wiring(visit: Visit) -> None:
    node = visit.node
    _put(node.input_count)
    for port in range(visit.first_port, visit.first_port + node.input_count):
        _put_port(port)
        WALK.ports[port].is_read = True
    _put(edge_count(node))
    for index in range(edge_count(node)):
        edge = edge_at(node, index)
        target = graph_order.visit_of(edge.node) if edge.node else Visit(0)
        if target and target.is_wanted:
            graph_order.count_edge_to(target)
            _put_port(target.first_port + edge.input_nr)
        else:
            _put(NO_PORT)


@out_of_line
def _put_port(index: int) -> None:
    port = WALK.ports[index]
    segment = PyList(WALK.segments).length + 1
    if port.segment != segment:
        has_gradient = port.segment != 0
        port.segment = segment
        port.number = 2 * WALK.port_count + has_gradient
        WALK.open_ports[WALK.port_count] = index
        WALK.port_count += 1
    _put(port.number)


@scalar_loops
def _put_form(form: InputMetadata) -> None:
    _put(form.options & OPTIONS_MASK)
    _put(form.rank)
    for dim in range(form.rank):
        _put_size(form.sizes[dim])


@out_of_line
@scalar_loops
def _put_saved(node: Node, kind: Kind, is_opaque: bool) -> int:
    """List a node's saved tensors, unless it is opaque. The key gets the index of each in the list."""
    count = 0 if is_opaque else kind.saved_count
    _put(count)
    first = WALK.key_length
    for index in range(count):
        saved = SavedVariable(node.address + kind.saved_offsets[index])
        impl = saved.impl
        position = NO_PORT if impl.address == FACTS.undefined else PyList(WALK.saved).length
        for other in range(index):  # a recording could not tell which of the two an op was given
            if SavedVariable(node.address + kind.saved_offsets[other]).impl.address == impl.address:
                position = WALK.key[first + other]
        _put(position)
        if position == PyList(WALK.saved).length:
            value = _number(saved) if kind.takes_numbers else 0
            if survey.append_new(WALK.saved, value or autograd.wrap_tensor(saved.address)):
                return FAILED
    return 0


def _number(saved: SavedVariable) -> Object:
    """Return the float or the integer that a saved tensor wraps, or null."""
    impl = saved.impl
    if not impl.flags & STATE.wrapped_number_bit or STATE.itemsizes[impl.dtype & 0xFF] != WORD:
        return 0
    bits = Word(impl.storage.data).value
    return cpython.new_float(from_bits(0.0, bits)) if impl.dtype == FACTS.double_code else cpython.new_int(bits)


def _put_itself(wrapper: Object) -> int:
    _put(1)
    _put(PyList(WALK.saved).length)
    return FAILED if cpython.list_append(WALK.saved, wrapper) else 0


@scalar_loops
def _put_kept(context: PyFunction, count: int) -> int:
    _put(count)
    _put_size(region_of(context).size)
    for index in range(count):
        _put(PyList(WALK.saved).length)
        if survey.append_new(WALK.saved, autograd.wrap_tensor(context.saved[0].begin + index * FACTS.saved_size)):
            return FAILED
    return 0


@out_of_line
@scalar_loops
def _put_value(value: Object, is_size: int) -> int:
    kind = PyObject(value).type
    _put(kind)
    if kind == STATE.tuple_type and PyTuple(value).length <= MAX_OPERANDS:
        _put(PyTuple(value).length)
        for index in range(PyTuple(value).length):
            if _put_scalar(PyTuple(value).items[index], is_size):
                return UNUSUAL
        return 0
    return _put_scalar(value, is_size)


@out_of_line
def _put_scalar(value: Object, is_size: int) -> int:
    kind = PyObject(value).type
    if kind == STATE.int_type and is_size:
        _put_size(cpython.int_bits(value))
    elif kind == STATE.int_type or kind == STATE.bool_type:
        _put(cpython.int_bits(value))
    elif kind == STATE.float_type:
        _put(to_bits(PyFloat(value).value))
    elif kind == STATE.str_type:
        _put(cpython.hash_of(value))  # it is one of the few words that the op accepts
    elif value != STATE.none:
        return UNUSUAL
    return 0


@out_of_line
@scalar_loops
def _close_segment() -> int:
    """End the open segment, if there is one."""
    if not PyList(WALK.nodes).length:
        return 0
    for index in range(WALK.size_count):
        _put(WALK.sizes[index])
    _put(WALK.size_count)
    items = on_stack(Words).items
    items[0] = cpython.new_bytes(WALK.key, WALK.key_length * WORD)
    items[1], items[2] = _move_to_tuple(WALK.nodes), _move_to_tuple(WALK.saved)
    items[3], items[4] = _ports(True), _ports(False)
    WALK.key_length = WALK.size_count = WALK.port_count = 0
    return survey.append_new(WALK.segments, tuple_of(items, 5))


def _move_to_tuple(items: Object) -> Object:
    """Move a list's items to a new tuple."""
    moved = cpython.new_tuple(PyList(items).length)
    if moved:
        for index in range(PyList(items).length):
            PyTuple(moved).items[index] = PyList(items).items[index]
        PyList(items).length = 0
    return moved


@out_of_line
@scalar_loops
def _ports(are_taken: bool) -> Object:
    """Return the ports that come to the open segment with a gradient, or else those that it leaves to later ones."""
    chosen = WALK.key + WALK.key_length
    count = 0
    for index in range(WALK.port_count):
        port = WALK.ports[WALK.open_ports[index]]
        is_chosen = port.number & 1 if are_taken else not port.is_read
        if is_chosen:
            chosen[count] = cpython.new_int(WALK.open_ports[index])
            count += 1
    return tuple_of(chosen, count)
