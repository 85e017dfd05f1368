"""Makes results, and hands a dead one out again: that is ten times cheaper than a new tensor.

The pool keeps a *record* of a new result: a copy of its C++ structs, but no reference to it. As the tensor dies,
`on_death` revives it as a *spare* if the copies still match and it has no attribute or weak reference. So nothing
can reach a spare, and a spare keeps nothing alive. The spares of one layout form a stack in a *bucket*. Long
results of nearly one length share a bucket, and a spare is given another shape if its memory will do.

torch lets other threads run while it frees a tensor, so `take` frees none, and `tidy` does once the plan has run.
The GIL guards all of this.
"""

from typing import Annotated

import numpy as np

from smallops.compiler.primitives import (
    add_atomically,
    call_address,
    copy_bytes,
    like,
    out_of_line,
    prefetch,
    same_bytes,
    scalar_loops,
    to_bits,
)
from smallops.compiler.structs import WORD, Inline, Object, Pointer, Struct
from smallops.native.abi import cpython, finalizers, libtorch
from smallops.native.abi.counted import DELETE, Counted
from smallops.native.abi.cpython import PyObject
from smallops.native.abi.libtorch import MAX_IMPL_BYTES, MAX_STORAGE_BYTES, PyTensor, TensorImpl
from smallops.native.abi.plan import CACHE_LINE, Frame, Result, Words
from smallops.native.abi.state import STATE
from smallops.native.runtime.hashing import mix, top_bits

CAPACITY = 24_576  # results
MAX_BYTES = 24 << 20  # with their records
MAX_RESULT_BYTES = 512 << 10
TENSOR_OVERHEAD = 960  # the bytes that a tensor and its record take, beside its elements
VIEW_OVERHEAD = 1536
MAX_EXACT_NUMEL = 256  # longer results share their buckets
_MAX_RESHAPED_RANK = 3  # with more dimensions, a tensor has flags that depend on its shape
_LENGTH_CLASS_SHIFT = 49  # this leaves three bits of a float's mantissa, so lengths in a bucket are within an eighth

BUCKET_BITS = 12
VIEW_BUCKETS = 1 << BUCKET_BITS  # the index of the first of the two buckets for views
CHAIN_BITS = 15
MAX_TRIES = 3  # the spares tried before a new tensor is made
PATIENCE = CAPACITY  # misses in a row after which a bucket's results are taken to be kept for good
RECENT = 256  # a full pool admits a layout that missed within this many of the pool's misses
SAMPLING = 64  # of the results that seem not worth a record, one in this many gets one, to notice if that changes
_WEAK_COUNT = WORD + 4  # its offset in a `Counted`
_COUNT_BITS = 0x7FFF_FFFF  # the top bit is a flag


class Record(Struct):
    """A copy of a tensor's C++ structs as they were when it was handed out.

    It may outlast its tensor, if the collector has already run that tensor's finalizer. That does no harm: another
    tensor at the same address is reused only if it matches the copy.
    """

    next_by_address: "Record"
    tensor: Object  # null while the record is vacant
    impl_address: int
    next: "Record"  # in its bucket, or among the vacant
    link: int  # the address of the `ListLink` that points to it in its bucket; null unless the tensor is a spare
    taken_before: "Record"  # the spare that was handed out before this one; only a hint
    bucket: int
    size: int  # in bytes, as it was allocated
    # Once the result has been reshaped, a weak reference to its storage. `size` may then be more than the copy shows,
    # so no other storage may take that address and pass for this one.
    reshaped: Counted
    view_meta: Pointer[int]  # a tracked view's copy of that, in memory of its own, or null
    impl: Annotated[Pointer[int], Inline(MAX_IMPL_BYTES // WORD)]
    storage: Annotated[Pointer[int], Inline(MAX_STORAGE_BYTES // WORD)]  # of a result


class ListLink(Struct):
    """The word of a list that points to a record: its head, or a field of the record before."""

    record: Record


class Bucket(Struct):
    top: Record
    misses: int  # since its last hit
    last_miss: int  # the value of `Pool.misses` at its latest miss


class Pool(Struct):
    enabled: int
    may_reshape: int  # whether C++ objects are counted and deleted as `Counted` says
    strip_view: int  # the address of `views.strip`
    count: int
    size: int  # in bytes
    misses: int
    vacant: Record
    latest: Record  # the spare that was handed out last
    opened: int  # the records that have ever been used
    eviction_hand: int  # the index of the record that `tidy` looked at last
    chains: Annotated[Pointer[int], Inline(1 << CHAIN_BITS)]  # of records, by their tensor's address
    buckets: Annotated[Pointer[Bucket], Inline(VIEW_BUCKETS + 2)]
    records: Annotated[Pointer[Record], Inline(CAPACITY)]


POOL = Pool.singleton()
NEXT = Record.fields["next"].offset
NEXT_BY_ADDRESS = Record.fields["next_by_address"].offset
_RECORD_LINES = Record.nbytes // CACHE_LINE
TOP = Bucket.fields["top"].offset


def take(result: Result, frame: Frame) -> Object:
    """Return a new reference to a tensor with the result's layout, or null with an exception set."""
    tensor = _reuse_or_allocate(result, frame)
    if tensor and PyTensor(tensor).impl.counter:
        PyTensor(tensor).impl.counter.version = result.version
    return tensor


@scalar_loops
def _reuse_or_allocate(result: Result, frame: Frame) -> Object:
    sizes = result.sizes
    strides = result.strides
    numel = result.numel
    if result.polymorphic:
        sizes = frame.model.sizes
        strides = frame.model.strides
        numel = frame.length
    may_reshape = numel > MAX_EXACT_NUMEL and result.rank <= _MAX_RESHAPED_RANK
    shape = numel * 31 + (sizes[0] if result.rank else 0)
    if may_reshape:
        shape = to_bits(np.float64(numel)) >> _LENGTH_CLASS_SHIFT
    bucket_index = top_bits(mix((shape * 32 + result.dtype) * 16 + result.rank * 2, frame.inference), BUCKET_BITS)
    bucket = POOL.buckets[bucket_index]

    spare = bucket.top if result.is_pooled else Record(0)
    keys = STATE.keys[frame.inference].tensor
    tries = 0
    while spare and tries < MAX_TRIES:
        impl = TensorImpl(spare.impl_address)
        is_alike = impl.dtype == result.dtype and impl.rank == result.rank and impl.keys == keys
        if is_alike and (_has_layout(impl, sizes, strides) or (may_reshape and _reshape(spare, sizes, strides, numel))):
            bucket.misses = 0
            return _hand_out(spare)
        spare = spare.next
        tries += 1

    tensor = _allocate(result, sizes, strides, frame)
    if tensor and result.is_pooled and POOL.enabled and admits(bucket, _size(tensor)):
        _remember_result(tensor, bucket_index)
    return tensor


def _hand_out(spare: Record) -> Object:
    unstack(spare)
    if spare.next:
        _prefetch(spare.next, spare.next.next)
    spare.taken_before = POOL.latest
    POOL.latest = spare
    finalizers.rearm(spare.tensor)
    cpython.track(spare.tensor)
    return spare.tensor


def on_death(tensor: Object) -> int:
    """Revive a dying tensor as a spare, if it can be one. This is the finalizer of `Tensor`.

    The collector calls it too, for a tensor that a dead cycle still refers to.
    """
    record = _link_to(tensor).record
    is_spare = record.address != 0 and PyObject(tensor).references == 1 and _is_unchanged(record)
    if is_spare:
        cpython.untrack(tensor)  # or `gc.get_objects` would expose it
    if is_spare and record.bucket >= VIEW_BUCKETS:
        is_spare = call_address(POOL.strip_view, record) != 0
        record = _link_to(tensor).record  # it may have been forgotten meanwhile
        if not (is_spare and record):
            cpython.track(tensor)
    if is_spare and record:
        PyObject(tensor).references += 1
        _stack(record)
        if record.taken_before and not record.taken_before.link:  # a list drops its last item first
            _prefetch(record.taken_before, record.taken_before.taken_before)
    elif record:
        _forget(record)
    return 0


def _prefetch(record: Record, after: Record) -> None:
    """Start loading the structs that are likely to be needed next, and the record that will lead to those after."""
    copied = TensorImpl(record.impl.address)
    _prefetch_lines(record.tensor - CACHE_LINE // 2, 2)
    _prefetch_lines(record.impl_address, 3)
    _prefetch_lines(copied.storage.address, 2)
    _prefetch_lines(copied.counter.address, 1)
    _prefetch_lines(libtorch.StorageImpl(record.storage.address).data, 1)
    _prefetch_lines(after.address, _RECORD_LINES)


def _prefetch_lines(address: int, count: int) -> None:
    for line in range(count):
        prefetch(Words(address + line * CACHE_LINE).items)


def admits(bucket: Bucket, size: int) -> bool:
    """Count a miss, and return whether its result is likely to be reused."""
    bucket.misses += 1
    POOL.misses += 1
    recurs = POOL.misses - bucket.last_miss <= RECENT
    bucket.last_miss = POOL.misses
    if bucket.misses >= PATIENCE:
        return bucket.misses % SAMPLING == 0
    # Ever new layouts would push each other out unused, which costs more than having no pool.
    has_room = POOL.count + 1 < CAPACITY and POOL.size + size <= MAX_BYTES
    return has_room or recurs or POOL.misses % SAMPLING == 0


def _size(tensor: Object) -> int:
    return PyTensor(tensor).impl.storage.capacity + TENSOR_OVERHEAD


def _is_unchanged(record: Record) -> bool:
    """Return whether a result differs from a new one in its values and version at most."""
    tensor = PyTensor(record.tensor)
    if PyObject(record.tensor).type != STATE.tensor_type or tensor.weak_references:
        return False
    if tensor.attributes or tensor.inline_attributes or tensor.impl.address != record.impl_address:
        return False
    impl = tensor.impl
    # The structs hold their own reference counts, so these also notice views and exports.
    if not same_bytes(impl, record.impl):
        return False
    if record.bucket >= VIEW_BUCKETS:
        return True
    is_counter_shared = impl.counter.address != 0 and impl.counter.references != STATE.unshared_counter
    return same_bytes(impl.storage, record.storage) and not is_counter_shared


@scalar_loops
def _has_layout(impl: TensorImpl, sizes: Pointer[int], strides: Pointer[int]) -> bool:
    for dim in range(impl.rank):
        if impl.sizes[dim] != sizes[dim] or impl.strides[dim] != strides[dim]:
            return False
    return True


@out_of_line
@scalar_loops
def _reshape(spare: Record, sizes: Pointer[int], strides: Pointer[int], numel: int) -> bool:
    """Give a contiguous spare another contiguous shape, if that fits its memory. Return whether it did."""
    impl = TensorImpl(spare.impl_address)
    nbytes = numel * STATE.itemsizes[impl.dtype]
    if not (POOL.may_reshape and nbytes <= spare.size - TENSOR_OVERHEAD <= 2 * nbytes):
        return False
    if not (_is_contiguous(impl.rank, sizes, strides) and _is_contiguous(impl.rank, impl.sizes, impl.strides)):
        return False
    if not spare.reshaped:
        spare.reshaped = Counted(impl.storage.address)
        add_atomically(impl.storage.address + _WEAK_COUNT, 1)
    for dim in range(impl.rank):
        impl.sizes[dim] = sizes[dim]
        impl.strides[dim] = strides[dim]
    impl.numel = numel
    impl.storage.capacity = nbytes
    copy_bytes(impl, spare.impl)
    copy_bytes(impl.storage, spare.storage)
    return True


@scalar_loops
def _is_contiguous(rank: int, sizes: Pointer[int], strides: Pointer[int]) -> bool:
    expected = 1
    for dim in range(rank - 1, -1, -1):
        if strides[dim] != expected:
            return False
        expected *= sizes[dim]
    return True


@out_of_line
def _allocate(result: Result, sizes: Pointer[int], strides: Pointer[int], frame: Frame) -> Object:
    handle = frame.temporary
    if libtorch.empty_strided(result.rank, sizes, strides, result.dtype, libtorch.CPU, 0, handle):
        cpython.raise_error(STATE.runtime_error, STATE.out_of_memory)
        return 0
    # A collection would run finalizers, which could change the arguments that were just read.
    collecting = cpython.pause_collector()
    tensor = libtorch.wrap_handle(handle[0])
    cpython.resume_collector(collecting)
    libtorch.delete_handle(handle[0])
    return tensor


@out_of_line
def _remember_result(tensor: Object, bucket_index: int) -> None:
    record = remember(tensor, bucket_index, _size(tensor))
    if record:
        copy_bytes(PyTensor(tensor).impl.storage, record.storage)


def remember(tensor: Object, bucket_index: int, size: int) -> Record:
    """Return a new record, whose `storage` or `view_meta` is yet to be filled in, or null if there is no room."""
    impl = PyTensor(tensor).impl
    if _link_to(tensor).record:
        _forget(_link_to(tensor).record)
    if size > MAX_RESULT_BYTES + TENSOR_OVERHEAD or POOL.count == CAPACITY:
        return Record(0)
    record = POOL.vacant
    if record:
        POOL.vacant = record.next
    else:
        record = POOL.records[POOL.opened]
        POOL.opened += 1
    record.next_by_address = Record(0)
    _link_to(tensor).record = record
    record.tensor = tensor
    record.impl_address = impl.address
    record.bucket = bucket_index
    record.size = size
    copy_bytes(impl, record.impl)
    POOL.count += 1
    POOL.size += size
    return record


@out_of_line
def _forget(record: Record) -> None:
    _link_to(record.tensor).record = record.next_by_address
    record.tensor = 0
    cpython.free(record.view_meta)
    record.view_meta = like(record.view_meta, 0)
    record.next = POOL.vacant
    POOL.vacant = record
    POOL.count -= 1
    POOL.size -= record.size
    storage = record.reshaped
    record.reshaped = Counted(0)
    if storage and add_atomically(storage.address + _WEAK_COUNT, -1) & _COUNT_BITS == 1:
        call_address(storage.virtual_functions[DELETE], storage)


@scalar_loops
def _link_to(tensor: Object) -> ListLink:
    """Return the link to a tensor's record, or else the null one at the end of its chain."""
    link = ListLink(POOL.chains.address + WORD * (tensor >> 6 & (1 << CHAIN_BITS) - 1))  # neighbours stay near
    while link.record and link.record.tensor != tensor:
        link = ListLink(link.record.address + NEXT_BY_ADDRESS)
    return link


def _stack(record: Record) -> None:
    bucket = POOL.buckets[record.bucket]
    record.link = bucket.address + TOP
    record.next = bucket.top
    bucket.top = record
    if record.next:
        record.next.link = record.address + NEXT


def unstack(record: Record) -> None:
    ListLink(record.link).record = record.next
    if record.next:
        record.next.link = record.link
    record.link = 0


def needs_tidying() -> bool:
    return POOL.count == CAPACITY or POOL.size > MAX_BYTES


@out_of_line
def tidy() -> None:
    """Forget results, and free those that are spares, until there is room. Other threads may run meanwhile."""
    while needs_tidying():
        POOL.eviction_hand = (POOL.eviction_hand + 1) % POOL.opened
        record = POOL.records[POOL.eviction_hand]
        tensor = record.tensor
        is_spare = record.link != 0
        if is_spare:
            unstack(record)
        if tensor:
            _forget(record)
        if is_spare:
            cpython.decref(tensor)
