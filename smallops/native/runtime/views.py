"""Makes views, such as `x[3]`, out of ones that have died.

torch makes the first ones, and the pool keeps a record of each. If one dies unchanged, it lets go of its memory, its
version counter and its base, and becomes a spare. A later call points it at another tensor. A *tracked* view has
autograd's record of its base. An *alias*, as `detach` gives, has none.
"""

from smallops.compiler.primitives import (
    add_atomically,
    call_address,
    copy_bytes,
    like,
    on_stack,
    out_of_line,
    same_bytes,
    scalar_loops,
)
from smallops.compiler.structs import WORD, Object, Pointer, Struct
from smallops.native.abi import cpython, finalizers, libtorch, tags
from smallops.native.abi.counted import DELETE, Counted, TensorHandle
from smallops.native.abi.cpython import PyObject, PyTuple
from smallops.native.abi.function import Function
from smallops.native.abi.libtorch import MAX_META_BYTES, PyTensor, TensorImpl
from smallops.native.abi.plan import Slot, Words
from smallops.native.abi.state import STATE
from smallops.native.abi.views import VIEW_FACTS, ViewMeta, copy_handle, set_layout
from smallops.native.runtime import pool
from smallops.native.runtime.arguments import read_tensor
from smallops.native.runtime.pool import POOL, Record
from smallops.native.runtime.signature import is_tensor, read_thread
from smallops.native.runtime.turns import let_others_run
from smallops.native.runtime.view_layouts import DETACH, INDEX, LIMIT, ViewLayout, lay_out

_SAVING = 300  # nanoseconds, for the allowance
_STRONG = 0xFFFFFFFF  # the part of `Counted.references` that counts owners
_TO_TORCH = 0  # instead of a bucket
_TRACKED = pool.VIEW_BUCKETS
_ALIAS = pool.VIEW_BUCKETS + 1


class Views(Struct):
    made: int  # how many spares have been handed out


VIEWS = Views.singleton()


def call_view(function: Function, arguments: Pointer[Object], count: int, keywords: Object) -> Object:
    """Make a view by the rule in the function's `identity`. This is a CPython vectorcall function."""
    layout = on_stack(ViewLayout)
    positional = count & cpython.ARGUMENT_COUNT
    bucket = _TO_TORCH
    if positional and (not keywords or _are_in_order(function, positional, keywords)):
        rest = positional - 1 + (PyTuple(keywords).length if keywords else 0)
        bucket = _choose_bucket(function.identity, arguments[0], arguments + 1, rest, layout)
    if not bucket:
        return cpython.vectorcall(function.reference, arguments, count, keywords)
    if POOL.buckets[bucket].top:
        return _revive(bucket, PyTensor(arguments[0]).impl, layout)
    return _remember(cpython.vectorcall(function.reference, arguments, count, keywords), bucket)


def index_view(tensor: Object, index: Object, torch_get: int) -> Object:
    """Return `tensor[index]`, given torch's C function for that."""
    layout = on_stack(ViewLayout)
    arguments = on_stack(Words).items
    arguments[0] = index
    bucket = _choose_bucket(INDEX, tensor, arguments, 1, layout)
    if not bucket:
        return call_address(torch_get, tensor, index)
    if POOL.buckets[bucket].top:
        return _revive(bucket, PyTensor(tensor).impl, layout)
    return _remember(call_address(torch_get, tensor, index), bucket)


@scalar_loops
def _are_in_order(function: Function, positional: int, keywords: Object) -> bool:
    """Return whether some keywords name the parameters that come next, so that they can be read as positional."""
    names = PyTuple(function.vocabulary)
    given = PyTuple(keywords)
    in_order = positional + given.length <= names.length
    for index in range(given.length if in_order else 0):
        in_order = in_order and given.items[index] == names.items[positional + index]
    return in_order


@out_of_line
def _choose_bucket(rule: int, tensor: Object, arguments: Pointer[Object], count: int, layout: ViewLayout) -> int:
    """Fill in a view's layout, and return the bucket of the spares that could be it."""
    let_others_run()
    thread = read_thread()
    if thread < 0 or not _is_plain(tensor, thread & tags.GRAD if rule != DETACH else 0):
        return _TO_TORCH
    source = PyTensor(tensor).impl
    is_inference = not source.counter
    in_inference = thread & tags.INFERENCE != 0
    if is_inference != in_inference and (is_inference or rule == DETACH):
        return _TO_TORCH
    if libtorch.thread_state().modes & VIEW_FACTS.replay_bit or not lay_out(rule, source, arguments, count, layout):
        return _TO_TORCH
    STATE.allowance += _SAVING  # even if there is no spare, which depends on when the collector ran
    return _ALIAS if is_inference or rule == DETACH else _TRACKED


@scalar_loops
def _is_plain(tensor: Object, grad_mode: int) -> bool:
    slot = on_stack(Slot)
    slot.object = tensor
    if not is_tensor(tensor) or read_tensor(slot, LIMIT, grad_mode) < 0 or not slot.impl.numel:
        return False
    if (slot.impl.keys == STATE.keys[1].tensor) != (not slot.impl.counter):  # as after assigning to `.data`
        return False
    for dim in range(slot.impl.rank):
        if slot.impl.strides[dim] >= LIMIT:
            return False
    meta = ViewMeta(slot.impl.autograd)
    if not meta or meta.virtual_functions == VIEW_FACTS.plain_meta:
        return True
    return meta.virtual_functions == VIEW_FACTS.view_meta and meta.is_shared == 1 and not meta.view_function


@out_of_line
def _revive(bucket: int, source: TensorImpl, layout: ViewLayout) -> Object:
    record = POOL.buckets[bucket].top
    pool.unstack(record)
    POOL.buckets[bucket].misses = 0
    impl = TensorImpl(record.impl_address)
    no_offset = on_stack(Words).items
    no_offset[0] = no_offset[1] = 0
    set_layout(impl, layout.sizes, layout.rank, layout.strides, layout.rank, no_offset)
    impl.offset = layout.offset
    impl.dtype = source.dtype
    impl.keys = source.keys
    impl.storage = source.storage
    impl.counter = source.counter
    add_atomically(source.storage.address + WORD, 1)
    if source.counter:
        add_atomically(source.counter.address + WORD, 1)
    if bucket == _TRACKED:
        _set_base(ViewMeta(impl.autograd), source, layout.creation)
        copy_bytes(ViewMeta(impl.autograd), record.view_meta)
    copy_bytes(impl, record.impl)
    finalizers.rearm(record.tensor)
    cpython.track(record.tensor)
    VIEWS.made += 1
    return record.tensor


def _set_base(meta: ViewMeta, source: TensorImpl, given_creation: int) -> None:
    """Make autograd's record that of a view of `source`. A view of a view inherits its base and limits on writing."""
    modes = libtorch.thread_state().modes
    outer = ViewMeta(source.autograd)
    creation = VIEW_FACTS.with_grad if modes & STATE.grad_bit else VIEW_FACTS.without_grad
    if modes & STATE.inference_bit:
        creation = VIEW_FACTS.in_inference
    if given_creation >= 0:
        creation = given_creation
    base = source
    if outer and outer.virtual_functions == VIEW_FACTS.view_meta:
        base = outer.base
        if creation == VIEW_FACTS.with_grad or outer.creation == VIEW_FACTS.in_inference:
            creation = outer.creation
    meta.creation = creation
    meta.version = source.counter.version
    meta.base = base
    _count_through_a_handle(base, TensorImpl(VIEW_FACTS.undefined))


def _count_through_a_handle(gaining: TensorImpl, losing: TensorImpl) -> None:
    """Give one tensor an owner, and take one from another. torch sees to what that means for their Python objects."""
    words = on_stack(Words).items
    words[0] = gaining.address
    copy_handle(words, words + 1)
    TensorHandle(words[1]).impl = losing
    libtorch.delete_handle(words[1])


@out_of_line
def _remember(view: Object, bucket: int) -> Object:
    """Keep a record of what torch has returned. Other threads ran meanwhile, so it is looked at afresh."""
    if not view or PyObject(view).references != 1 or not pool.admits(POOL.buckets[bucket], pool.VIEW_OVERHEAD):
        return view
    meta = ViewMeta(PyTensor(view).impl.autograd)
    is_tracked = meta.address != 0 and meta.virtual_functions == VIEW_FACTS.view_meta
    if _is_plain(view, read_thread() & tags.GRAD) and (is_tracked if bucket == _TRACKED else not meta):
        room = cpython.malloc(MAX_META_BYTES) if meta else 0
        record = pool.remember(view, bucket, pool.VIEW_OVERHEAD) if room or not meta else Record(0)
        if record and meta:
            record.view_meta = like(record.view_meta, room)
            copy_bytes(meta, record.view_meta)
        else:
            cpython.free(room)
        if pool.needs_tidying():
            pool.tidy()
    return view


def strip(record: Record) -> int:
    """Have a dying view let go of all that it holds. Return whether it can be a spare. Any code may run meanwhile."""
    impl = TensorImpl(record.impl_address)
    meta = ViewMeta(impl.autograd)
    storage = impl.storage
    counter = impl.counter
    if meta and not same_bytes(meta, record.view_meta):
        return False
    if counter and not _release(Counted(counter.address), 1):
        return False
    impl.counter = libtorch.VersionCounter(0)
    is_slow_to_free = storage.capacity > pool.MAX_RESULT_BYTES and Counted(storage.address).references & _STRONG == 1
    if is_slow_to_free or not _release(Counted(storage.address), 2 if storage.python_object else 1):
        return False
    impl.storage = libtorch.StorageImpl(0)
    if meta:
        base = meta.base
        meta.base = TensorImpl(VIEW_FACTS.undefined)
        _count_through_a_handle(meta.base, base)
    return True


def _release(target: Counted, least: int) -> bool:
    """Take an owner away, if that frees the object or leaves it `least` owners or more. Return whether it did."""
    if target.references == STATE.unshared_counter and least == 1:
        target.references = 0
        call_address(target.virtual_functions[DELETE], target)
        return True
    if target.references & _STRONG <= least:
        return False
    if add_atomically(target.address + WORD, -1) > least:
        return True
    add_atomically(target.address + WORD, 1)  # a thread without the GIL has just let go too
    return False
