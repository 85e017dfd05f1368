"""Cuts an autograd graph into segments, in the order of `graph_order`, and writes down the key of each.

A segment's *key* is all that its work depends on besides its tensors. For each node it has three runs of words, each
after its length: the ports of the inputs, the ports of the edges, and the rest. Ports are numbered within the segment,
so that its key is the same wherever it recurs. All sizes are left out of those runs, which are the key's *outline*.
They come last, followed by their count.
"""

from typing import Annotated

from smallops.compiler.primitives import on_stack, out_of_line, scalar_loops, to_bits
from smallops.compiler.structs import WORD, Inline, Object, Pointer, Struct
from smallops.native.abi import cpython, libtorch
from smallops.native.abi.autograd import (
    FACTS,
    OPTIONS_MASK,
    AutogradMeta,
    InputMetadata,
    Node,
    PyFunction,
    SavedVariable,
    wrap_node,
    wrap_tensor,
)
from smallops.native.abi.cpython import PyFloat, PyList, PyObject, PyTuple
from smallops.native.abi.libtorch import PyTensor
from smallops.native.abi.state import STATE
from smallops.native.runtime.autograd import graph_order, survey
from smallops.native.runtime.autograd.edges import edge_at, edge_count
from smallops.native.runtime.autograd.fused_node import region_of
from smallops.native.runtime.autograd.graph_order import MAX_PORTS, ORDER, Visit
from smallops.native.runtime.autograd.survey import FAILED, LEAF, PLANNED, PYTHON, TOO_LARGE, UNUSUAL, Kind
from smallops.native.runtime.hashing import mix

MAX_NUMEL = 1 << 19  # beyond that, arithmetic is all that counts, and torch frees memory sooner
MAX_KEY = 1 << 16
MAX_SEGMENT = 64
MAX_OPERANDS = 200
MAX_FAN = 16
NO_PORT = -1


class Port(Struct):
    segment: int  # the latest that has used it, counted from one
    number: int  # twice its place in that one, plus one if it came with a gradient
    is_read: int


class Wrapped(Struct):
    """The element of a tensor that stands for a Python number."""

    real: float
    whole: int


Wrapped.place(whole=0)


class Items(Struct):
    items: Annotated[Pointer[Object], Inline(5)]


class Walk(Struct):
    variable: Object  # that name
    # Set for each pass.
    segments: Object  # a list, which gets tuples: a key, nodes, saved values, the ports that it takes and that it gives
    leaves: Object  # one that gets tuples: a tensor, its node and its port

    nodes: Object  # lists for the segment that is open
    saved: Object
    port_count: int
    key_length: int
    size_count: int
    sizes: Annotated[Pointer[int], Inline(MAX_KEY)]
    likenesses: Annotated[Pointer[int], Inline(MAX_SEGMENT)]
    open_ports: Annotated[Pointer[int], Inline(MAX_KEY)]
    key: Annotated[Pointer[int], Inline(MAX_KEY)]
    ports: Annotated[Pointer[Port], Inline(MAX_PORTS)]


WALK = Walk.singleton()


@scalar_loops
def walk(_: Object, arguments: Pointer[Object], count: int) -> Object:
    """A builtin that returns zero, or why torch must make a pass.

    It takes a tensor, a tuple of its gradient, and six lists to fill: two for the `Survey`, and four for the `Walk`.
    The tensor's port is its `output_nr`.
    """
    root = AutogradMeta(PyTensor(arguments[0]).impl.autograd)
    WALK.segments, WALK.leaves, WALK.nodes, WALK.saved = arguments[4], arguments[5], arguments[6], arguments[7]
    WALK.port_count = WALK.key_length = WALK.size_count = 0
    collecting = cpython.pause_collector()
    graph_order.begin()
    is_shallow = Node(root.grad_fn[0]).topological_nr <= survey.MAX_WRAPPED_DEPTH
    has_room = is_shallow and bool(graph_order.add(root.grad_fn.address)) and graph_order.discover(0)
    verdict = _check_forms() if has_room else TOO_LARGE
    if not verdict:
        verdict = survey.inspect(arguments[2], arguments[3], PyTuple(arguments[1]), True)
    if not verdict:
        for port in range(ORDER.port_total):
            WALK.ports[port].segment = WALK.ports[port].is_read = 0
        WALK.ports[root.output_nr].segment = -1
        verdict = _schedule()
    graph_order.end()
    if collecting:
        cpython.resume_collector()
    if verdict == FAILED:
        cpython.clear_error()
    return cpython.new_int(verdict)


@out_of_line
@scalar_loops
def _check_forms() -> int:
    for visit in range(ORDER.visit_count):
        node = ORDER.visits[visit].node
        for place in range(edge_count(node)):
            edge = edge_at(node, place)
            refusal = _check_form(edge.node.inputs[edge.input_nr]) if edge.node else 0
            if refusal:
                return refusal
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
        wrapper = wrap_node(visit.owner)
        verdict = _take(visit, wrapper) if wrapper else FAILED
        cpython.decref(wrapper)
        if verdict:
            return verdict
    return _close()


def _take(visit: Visit, wrapper: Object) -> int:
    kind = survey.kind_of(visit.node)
    return _add_leaf(visit, wrapper) if kind.treatment == LEAF else _add_node(visit, wrapper, kind)


@out_of_line
@scalar_loops
def _add_leaf(visit: Visit, wrapper: Object) -> int:
    leaf = cpython.get_attribute(wrapper, WALK.variable)
    if not leaf:
        return FAILED
    impl = PyTensor(leaf).impl
    form = visit.node.inputs[0]
    kind = PyObject(leaf).type
    is_usual = (kind == STATE.tensor_type or kind == STATE.parameter_type) and impl.keys == STATE.keys[0].tensor
    is_usual = is_usual and impl.rank == form.rank and libtorch.requires_grad(impl)
    for dim in range(form.rank if is_usual else 0):  # `.data` may have been assigned since
        is_usual &= impl.sizes[dim] == form.sizes[dim]
    is_usual &= STATE.itemsizes[impl.dtype & 0xFF] == (4 if form.options & OPTIONS_MASK == FACTS.float32 else 8)
    if not is_usual:
        cpython.decref(leaf)
        return UNUSUAL
    cpython.incref(wrapper)
    items = on_stack(Items).items
    items[0], items[1], items[2] = leaf, wrapper, cpython.new_int(visit.first_port)
    return _append_tuple(WALK.leaves, items, 3)


@out_of_line
@scalar_loops
def _add_node(visit: Visit, wrapper: Object, kind: Kind) -> int:
    node = visit.node
    is_fused = kind.treatment == PYTHON
    idle = 0
    edges = edge_count(node)
    saved_count = region_of(PyFunction(wrapper)).operand_count if is_fused else kind.saved_count
    for place in range(edges):
        idle += not edge_at(node, place).node
    operands = node.input_count + edges + saved_count
    is_opaque = not (is_fused or kind.treatment == PLANNED) or idle > kind.max_idle_edges or operands > MAX_OPERANDS
    is_alone = is_opaque or (not is_fused and max(node.input_count, edges) > MAX_FAN)

    identity = region_of(PyFunction(wrapper)).identity if is_fused else kind.address
    likeness = _likeness(node, identity)
    count = PyList(WALK.nodes).length
    is_full = count == MAX_SEGMENT or WALK.port_count + PyList(WALK.saved).length + operands > MAX_OPERANDS
    repeats = False
    for place in range(count):
        repeats |= WALK.likenesses[place] == likeness
    if (is_alone or is_full or repeats) and _close():
        return FAILED
    if WALK.key_length + WALK.size_count + 16 * operands >= MAX_KEY // 2:
        return TOO_LARGE
    WALK.likenesses[PyList(WALK.nodes).length] = likeness
    if cpython.list_append(WALK.nodes, wrapper):
        return FAILED

    _put_wiring(visit)
    start = WALK.key_length
    _put(0)
    _put(is_opaque)
    _put(identity)
    verdict = _put_kept(PyFunction(wrapper), saved_count) if is_fused else _put_saved(node, kind, is_opaque)
    for place in range(0 if is_opaque or verdict else PyTuple(kind.names).length):
        value = cpython.get_attribute(wrapper, PyTuple(kind.names).items[place])
        verdict = _put_value(value, kind.size_names >> place & 1) if value else FAILED
        cpython.decref(value)
        if verdict:
            break
    for place in range(edges):
        if edge_at(node, place).node:
            _put_form(edge_at(node, place).node.inputs[edge_at(node, place).input_nr])
    WALK.key[start] = WALK.key_length - start - 1
    return _close() if is_alone and not verdict else verdict


@scalar_loops
def _likeness(node: Node, identity: int) -> int:
    """A segment ends before a node like one that it has, so that the turns of a loop give the same few segments."""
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
    for place in range(edge_count(node)):
        edge = edge_at(node, place)
        if edge.node:
            target = graph_order.visit_of(edge.node)
            graph_order.follow(target)
            _put_port(target.first_port + edge.input_nr)
        else:
            _put(NO_PORT)


@out_of_line
def _put_port(place: int) -> None:
    port = WALK.ports[place]
    segment = PyList(WALK.segments).length + 1
    if port.segment != segment:
        is_fed = port.segment != 0
        port.segment = segment
        port.number = 2 * WALK.port_count + is_fed
        WALK.open_ports[WALK.port_count] = place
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
    """List a node's saved tensors, unless it is opaque. The key gets the place of each in the list."""
    count = 0 if is_opaque else kind.saved_count
    _put(count)
    first = WALK.key_length
    for place in range(count):
        saved = SavedVariable(node.address + kind.saved_offsets[place])
        impl = saved.impl
        position = NO_PORT if impl.address == FACTS.undefined else PyList(WALK.saved).length
        for other in range(place):  # a recording could not tell which of the two an op was given
            if SavedVariable(node.address + kind.saved_offsets[other]).impl.address == impl.address:
                position = WALK.key[first + other]
        _put(position)
        if position == PyList(WALK.saved).length:
            value = _number(saved) if kind.takes_numbers else 0
            if _list_saved(value if value else wrap_tensor(saved.address)):
                return FAILED
    return 0


def _list_saved(value: Object) -> bool:
    """Take over a reference, which may be null. Return whether that failed."""
    has_failed = not value or cpython.list_append(WALK.saved, value) != 0
    cpython.decref(value)
    return has_failed


def _number(saved: SavedVariable) -> Object:
    """Return the float or the integer that a saved tensor wraps, or null."""
    impl = saved.impl
    if not impl.flags & STATE.wrapped_number_bit or STATE.itemsizes[impl.dtype & 0xFF] != WORD:
        return 0
    number = Wrapped(impl.storage.data)
    return cpython.new_float(number.real) if impl.dtype == FACTS.double_code else cpython.new_int(number.whole)


@scalar_loops
def _put_kept(context: PyFunction, count: int) -> int:
    _put(count)
    _put_size(region_of(context).size)
    for place in range(count):
        _put(PyList(WALK.saved).length)
        if _list_saved(wrap_tensor(context.saved[0].begin + place * FACTS.saved_size)):
            return FAILED
    return 0


@out_of_line
@scalar_loops
def _put_value(value: Object, is_size: int) -> int:
    kind = PyObject(value).type
    _put(kind)
    if kind == STATE.tuple_type and PyTuple(value).length <= MAX_OPERANDS:
        _put(PyTuple(value).length)
        for place in range(PyTuple(value).length):
            if _put_scalar(PyTuple(value).items[place], is_size):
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
def _close() -> int:
    """End the open segment, if there is one."""
    if not PyList(WALK.nodes).length:
        return 0
    for place in range(WALK.size_count):
        _put(WALK.sizes[place])
    _put(WALK.size_count)
    items = on_stack(Items).items
    items[0] = cpython.new_bytes(WALK.key, WALK.key_length * WORD)
    items[1], items[2] = _emptied(WALK.nodes), _emptied(WALK.saved)
    items[3], items[4] = _ports(True), _ports(False)
    WALK.key_length = WALK.size_count = WALK.port_count = 0
    return _append_tuple(WALK.segments, items, 5)


def _emptied(items: Object) -> Object:
    """Move a list's items to a new tuple."""
    moved = cpython.new_tuple(PyList(items).length)
    if moved:
        for place in range(PyList(items).length):
            PyTuple(moved).items[place] = PyList(items).items[place]
        PyList(items).length = 0
    return moved


@out_of_line
@scalar_loops
def _ports(are_taken: bool) -> Object:
    """Return the ports that come to the open segment with a gradient, or else those that it leaves to later ones."""
    chosen = WALK.key + WALK.key_length
    count = 0
    for place in range(WALK.port_count):
        port = WALK.ports[WALK.open_ports[place]]
        if port.number & 1 if are_taken else 1 - port.is_read:
            chosen[count] = cpython.new_int(WALK.open_ports[place])
            count += 1
    return _tuple_of(chosen, count)


@out_of_line
@scalar_loops
def _tuple_of(items: Pointer[Object], count: int) -> Object:
    """Take over some references. If one is null, return null."""
    made = cpython.new_tuple(count)
    is_whole = made != 0
    for place in range(count):
        is_whole &= items[place] != 0
        if made:
            PyTuple(made).items[place] = items[place]
        else:
            cpython.decref(items[place])
    if not is_whole:
        cpython.decref(made)
    return made if is_whole else 0


def _append_tuple(destination: Object, items: Pointer[Object], count: int) -> int:
    made = _tuple_of(items, count)
    has_failed = not made or cpython.list_append(destination, made) != 0
    cpython.decref(made)
    return FAILED if has_failed else 0
