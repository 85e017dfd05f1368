"""Looks over the graph of a backward pass for anything that could tell a plan from torch's nodes.

A plan does the work of several nodes before any leaf gets its gradient. That shows if Python runs in the pass, if the
pass fails part of the way, or if adding to a `.grad` changes what a later node reads. No Python runs here.
"""

from typing import Annotated

from smallops.compiler.primitives import on_stack, out_of_line, scalar_loops
from smallops.compiler.structs import Inline, Object, Pointer, Struct, Trailing
from smallops.native.abi import autograd, cpython
from smallops.native.abi.autograd import FACTS, AutogradMeta, CopySlices, Edge, Node, PyFunction, SavedVariable, Vector
from smallops.native.abi.cpython import PyObject, PyTuple
from smallops.native.abi.libtorch import PyTensor, TensorImpl
from smallops.native.abi.plan import Words
from smallops.native.abi.state import STATE
from smallops.native.runtime.autograd import graph_order
from smallops.native.runtime.autograd.edges import edge_at, edge_count
from smallops.native.runtime.autograd.fused_node import context_of, is_fused, is_up_to_date, region_of
from smallops.native.runtime.autograd.graph_order import MAX_NODES, ORDER, Visit
from smallops.native.runtime.autograd.node_hooks import node_has_hooks, tensor_has_hooks
from smallops.native.runtime.guards import instance_dict
from smallops.native.runtime.replay import has_form
from smallops.native.runtime.signature import is_tensor, read_thread

# The statuses that say why a pass needs torch's own nodes and engine.
FAILED, HOOKED, UNKNOWN_NODE, UNUSUAL, TOO_LARGE, STALE, ALIASED, PARTIAL, UNREADABLE = range(1, 10)

# The values of `Kind.treatment`.
PLANNED = 0  # a plan can stand for it
OPAQUE = 1  # it is torch's own, but no plan can stand for it
WRAPPER = 2  # `CopySlices`, which is opaque too
LEAF = 3
PYTHON = 4  # it is written in Python: a fused node, or that of one of the program's `Function`s
FOREIGN = 5  # it is from a C++ extension, or is otherwise unknown

KIND_BITS = 12
MAX_COMPARISONS = 1 << 22
MAX_UNCLASSIFIED = 1024
# A node keeps the Python object that it is once given, and torch frees a chain of such nodes by recursion.
MAX_WRAPPED_DEPTH = 10_000


class Kind(Struct):
    """What native code needs to know of one class of node. `node_classes.classify` fills it in."""

    virtual_functions: int  # first, for `graph_order.index_in`
    treatment: int
    takes_numbers: int  # whether the Python numbers that it saves may change
    max_null_edges: int  # with more null edges than this, its work depends on something that it does not show
    names: Object  # a tuple of the names of its saved attributes, other than tensors
    size_names: int  # a bit for each name, set if the attribute holds sizes or strides
    sparse_option: Object  # the name of the attribute, if any, that makes its first gradient sparse
    saved_count: int
    saved_offsets: Annotated[Pointer[int], Trailing]
    list_count: int
    list_offsets: Annotated[Pointer[int], Trailing]  # of its vectors of saved tensors


class Survey(Struct):
    kinds: Annotated[Pointer[Object], Inline(1 << KIND_BITS)]  # by a hash of the virtual functions
    # Set for each pass.
    fused: Object  # a list, which gets the fused nodes
    unclassified: Object  # a list, which gets a node of each class whose `Kind` is not known yet
    unclassified_count: int
    unclassified_tables: Annotated[Pointer[int], Inline(MAX_UNCLASSIFIED)]
    comparisons: int  # how many pairs of tensors `_check_apart` has compared
    gradient_count: int
    gradients: Annotated[Pointer[Object], Inline(MAX_NODES)]  # the `TensorImpl`s that the pass will add to
    schedule: Annotated[Pointer[Object], Inline(MAX_NODES)]  # the visits in running order, for `mark_wanted`


SURVEY = Survey.singleton()


def kind_of(node: Node) -> Kind:
    return Kind(SURVEY.kinds[graph_order.index_in(SURVEY.kinds, KIND_BITS, node.virtual_functions.address)])


def add_kind(kind: Kind) -> int:
    SURVEY.kinds[graph_order.index_in(SURVEY.kinds, KIND_BITS, kind.virtual_functions)] = kind.address
    return 0


@scalar_loops
def survey(_: Object, arguments: Pointer[Object], count: int) -> Object:
    """A builtin that returns zero if the fused nodes of a pass in torch's engine can stay, or else a status.

    It takes the lists `Survey.fused` and `Survey.unclassified`, and tuples of the pass's outputs, of their gradients
    and of its inputs. An output is a tensor or an owner. The status is `UNREADABLE` for anything else.
    """
    collecting = cpython.pause_collector()
    graph_order.begin()
    inputs = PyTuple(arguments[4])
    depth = _min_depth(inputs)
    status = _add_outputs(PyTuple(arguments[2]))
    if not status and not graph_order.discover(max(depth, 0)):
        status = TOO_LARGE
    if not status:
        status = inspect(arguments[0], arguments[1], PyTuple(arguments[3]), False)
    if not status and (depth < 0 or read_thread() < 0):  # as in `vmap`
        status = UNUSUAL
    if not status and inputs.length:
        status = mark_wanted(inputs)
    graph_order.end()
    cpython.resume_collector(collecting)
    return cpython.new_int(status) if status != FAILED else 0


@scalar_loops
def _add_outputs(outputs: PyTuple) -> int:
    for index in range(outputs.length):
        output = outputs.items[index]
        if PyObject(output).type == STATE.int_type:
            owner = cpython.int_bits(output)
        elif _is_readable(output):
            meta = autograd.meta_of(output)
            owner = meta.grad_fn.address if meta and meta.grad_fn[0] else 0
        else:
            return UNREADABLE
        if owner and not graph_order.add(owner):
            return TOO_LARGE
    return 0


@out_of_line
def _is_readable(item: Object) -> bool:
    """Return whether something is a plain tensor, whose node is now up to date."""
    is_readable = is_tensor(item) and read_thread() >= 0 and is_up_to_date(item)
    cpython.clear_error()
    return is_readable


@out_of_line
@scalar_loops
def inspect(fused: Object, unclassified: Object, given: PyTuple, is_thorough: bool) -> int:
    """Look at every node that has been discovered. Return zero, or the first reason to leave the pass to torch.

    In torch's engine only fused nodes change the order of work. So the saved tensors of other nodes matter only for
    a pass by plans, which sets `is_thorough`.
    """
    SURVEY.fused = fused
    SURVEY.unclassified = unclassified
    SURVEY.unclassified_count = SURVEY.gradient_count = SURVEY.comparisons = status = 0
    for index in range(ORDER.visit_count):
        node = ORDER.visits[index].node
        kind = kind_of(node)
        if kind and kind.treatment == LEAF:
            found = _inspect_leaf(autograd.AccumulateGrad(node.address).leaf)
            status = status or found
    for index in range(given.length):
        status = status or _inspect_given(given.items[index])
    for index in range(ORDER.visit_count):
        owner = ORDER.visits[index].owner
        found = 0
        while owner:  # a node, and then any that it wraps
            node = Edge(owner).node
            kind = kind_of(node)
            found = found if found and kind else _inspect_node(owner, kind, is_thorough)
            if not found and kind.treatment == PYTHON and owner != ORDER.visits[index].owner:
                found = UNKNOWN_NODE  # its wrapper would run it
            owner = CopySlices(node.address).wrapped.address if kind and kind.treatment == WRAPPER else 0
            if owner and not Edge(owner).node:
                owner = 0
                found = STALE
        status = status if status and found != FAILED else found
    return status


def _inspect_given(tensor: Object) -> int:
    if tensor == STATE.none:
        return 0
    is_dense = is_tensor(tensor) and bool(PyTensor(tensor).impl.storage)
    return _check_apart(PyTensor(tensor).impl) if is_dense else UNUSUAL


def _inspect_leaf(leaf: TensorImpl) -> int:
    meta = AutogradMeta(leaf.autograd)
    if meta.grad.address != FACTS.undefined:
        if meta.grad.keys != STATE.keys[0].tensor and leaf.keys == STATE.keys[0].tensor:
            return UNUSUAL
        SURVEY.gradients[SURVEY.gradient_count] = meta.grad.address
        SURVEY.gradient_count += 1
    return HOOKED if tensor_has_hooks(meta) else 0


@out_of_line
@scalar_loops
def _inspect_node(owner: int, kind: Kind, is_thorough: bool) -> int:
    node = Edge(owner).node
    status = 0
    if not kind:
        return _note_unclassified(owner)
    if kind.treatment == PYTHON:
        status = _inspect_python_node(owner, is_thorough)
    if status == FAILED:
        return FAILED
    if node_has_hooks(node) or (is_thorough and node.retaining_hooks):
        return HOOKED
    if kind.treatment == FOREIGN:
        return UNKNOWN_NODE
    if kind.sparse_option and _gives_sparse_to_a_node(owner, kind):
        return UNUSUAL
    for index in range(kind.saved_count):
        saved = SavedVariable(node.address + kind.saved_offsets[index])
        status = status or _inspect_saved(saved, is_thorough)
    for index in range(kind.list_count):
        status = status or _inspect_list(Vector(node.address + kind.list_offsets[index]), is_thorough)
    return status


def _gives_sparse_to_a_node(owner: int, kind: Kind) -> bool:
    """Return whether a node may give a sparse gradient to anything but a leaf. Most nodes fail on one."""
    target = edge_at(Edge(owner).node, 0).node
    if not target or (bool(kind_of(target)) and kind_of(target).treatment == LEAF):
        return False
    if Edge(owner).node.topological_nr > MAX_WRAPPED_DEPTH:
        return True
    wrapper = autograd.wrap_node(owner)
    option = cpython.get_attribute(wrapper, kind.sparse_option) if wrapper else 0
    is_sparse = not option or cpython.is_true(option) != 0
    cpython.clear_error()
    cpython.decref(option)
    cpython.decref(wrapper)
    return is_sparse


@scalar_loops
def _inspect_python_node(owner: int, is_thorough: bool) -> int:
    """Inspect a node. In a pass by plans a plan stands for a `Function`'s Python, but in torch's engine that runs."""
    context = context_of(owner)
    if not is_fused(context):
        if not is_thorough or PyObject(context.address).type == FACTS.fused_class:
            return UNKNOWN_NODE
        return _inspect_function(context)
    if cpython.list_append(SURVEY.fused, context.address):
        return FAILED
    region = region_of(context)
    if region.calls_python and not is_thorough:
        return UNKNOWN_NODE
    if context.is_freed or not region.is_sound:
        return STALE
    status = _inspect_list(context.saved[0], True) if region.kept_count else 0
    for index in range(0 if status else region.operand_count):  # `.data` may have been assigned since
        impl = SavedVariable(context.saved[0].begin + index * FACTS.saved_size).impl
        if not has_form(impl, region.forms[index]):
            return UNUSUAL
    return status


@out_of_line
@scalar_loops
def _inspect_function(context: PyFunction) -> int:
    """Inspect the tensors that a `Function` has saved, and those that it has stored as attributes."""
    saved = context.saved[0]
    status = STALE if context.is_freed else _inspect_list(saved, True) if saved.begin != saved.end else 0
    attributes = instance_dict(context.address)
    cells = on_stack(Words).items
    cells[0] = 0
    while not status and attributes != 0 and cpython.dict_next(attributes, cells, cells + 1, cells + 2) != 0:
        status = _inspect_given(cells[2]) if is_tensor(cells[2]) else 0
    return status


@out_of_line
@scalar_loops
def _inspect_list(tensors: Vector, reads_tensors: bool) -> int:
    status = STALE if tensors.begin == tensors.end else 0
    for address in range(tensors.begin, tensors.end, FACTS.saved_size):
        status = status or _inspect_saved(SavedVariable(address), reads_tensors)
    return status


def _inspect_saved(saved: SavedVariable, reads_tensor: bool) -> int:
    impl = saved.impl
    if impl.address == FACTS.undefined:
        return 0 if saved.was_not_needed else STALE
    if not reads_tensor:
        return 0
    if not impl.counter or impl.counter.version != saved.version:
        return STALE
    if saved.is_original and not saved.was_leaf and not _has_history(impl):  # after `detach_`
        return STALE
    return _check_apart(impl) if impl.keys == STATE.keys[0].tensor else UNUSUAL


def _has_history(impl: TensorImpl) -> bool:
    return impl.autograd != 0 and AutogradMeta(impl.autograd).grad_fn[0] != 0


@scalar_loops
def _check_apart(read: TensorImpl) -> int:
    """Make sure that adding to the leaves' gradients changes neither the memory of a tensor nor its version."""
    SURVEY.comparisons += SURVEY.gradient_count
    if SURVEY.comparisons > MAX_COMPARISONS:
        return UNUSUAL
    for index in range(SURVEY.gradient_count):
        written = TensorImpl(SURVEY.gradients[index])
        if written.counter.address == read.counter.address:
            return ALIASED
        one = written.storage
        other = read.storage
        if one and other and one.data < other.data + other.capacity and other.data < one.data + one.capacity:
            return ALIASED
    return 0


@out_of_line
@scalar_loops
def _note_unclassified(owner: int) -> int:
    """List a node for `node_classes.classify`, once for each class in a pass."""
    table = Edge(owner).node.virtual_functions.address
    is_noted = SURVEY.unclassified_count == MAX_UNCLASSIFIED
    for index in range(SURVEY.unclassified_count):
        is_noted |= SURVEY.unclassified_tables[index] == table
    if is_noted:
        return UNKNOWN_NODE
    SURVEY.unclassified_tables[SURVEY.unclassified_count] = table
    SURVEY.unclassified_count += 1
    return FAILED if append_new(SURVEY.unclassified, autograd.wrap_node(owner)) else UNKNOWN_NODE


def append_new(destination: Object, item: Object) -> int:
    """Append a new reference, which may be null, to a list, and drop it. Return zero or `FAILED`."""
    has_failed = not item or cpython.list_append(destination, item) != 0
    cpython.decref(item)
    return FAILED if has_failed else 0


def _node_of(tensor: Object) -> Node:
    """Return a tensor's node. For a leaf it may be null, or dead, so use only its address."""
    meta = autograd.meta_of(tensor)
    if not meta:
        return Node(0)
    return Node(meta.grad_fn[0] if meta.grad_fn[0] else meta.accumulator[0])


@scalar_loops
def _min_depth(inputs: PyTuple) -> int:
    """Return a depth below which torch's engine does not look, since no node there can lead to an input.

    It is negative if an input is an edge, or is unusual.
    """
    depth = 1 << 62 if inputs.length else 0
    for index in range(inputs.length):
        if not _is_readable(inputs.items[index]):
            return -1
        meta = autograd.meta_of(inputs.items[index])
        depth = min(depth, Node(meta.grad_fn[0]).topological_nr if meta and meta.grad_fn[0] else 0)
    return depth


@out_of_line
@scalar_loops
def mark_wanted(inputs: PyTuple) -> int:
    """Mark the nodes of a pass with `inputs`. Return `PARTIAL` if torch would run only part of a fused region."""
    for index in range(inputs.length):
        visit = graph_order.visit_of(_node_of(inputs.items[index]))
        if visit:
            visit.is_wanted = True
    count = status = 0
    while ORDER.ready_count:
        visit = graph_order.pop_ready()
        SURVEY.schedule[count] = visit.address
        count += 1
        for index in range(edge_count(visit.node)):
            target = graph_order.visit_of(edge_at(visit.node, index).node)
            if target:
                graph_order.count_edge_to(target)
    for position in range(count - 1, -1, -1):
        visit = Visit(SURVEY.schedule[position])
        wanted = 0
        for index in range(edge_count(visit.node)):
            target = graph_order.visit_of(edge_at(visit.node, index).node)
            wanted += bool(target) and target.is_wanted != 0
        visit.is_wanted |= wanted != 0
        if visit.is_wanted and wanted < edge_count(visit.node) and kind_of(visit.node).treatment == PYTHON:
            status = PARTIAL if is_fused(context_of(visit.owner)) else status
    return status
