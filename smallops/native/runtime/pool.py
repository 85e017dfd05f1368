"""Makes results, and hands a dead one out again: that is ten times cheaper than a new tensor.

The pool keeps a *record* of a new result: a copy of its C++ structs, but no reference to it. As the tensor dies,
`on_death` revives it as a *spare* if the copies still match and it has no attribute or weak reference. So nothing
can reach a spare, and a spare keeps nothing alive. The spares of one layout form a stack in a *bucket*.

torch lets other threads run while it frees a tensor, so `take` frees none, and `tidy` does once the plan has run.
The GIL guards all of this.
"""

from typing import Annotated

from smallops.compiler.primitives import call_address, copy_bytes, out_of_line, same_bytes, scalar_loops
from smallops.compiler.structs import WORD, Inline, Object, Pointer, Struct
from smallops.native.abi import cpython, finalizers, libtorch
from smallops.native.abi.cpython import PyObject
from smallops.native.abi.libtorch import MAX_IMPL_BYTES, MAX_META_BYTES, PyTensor, TensorImpl
from smallops.native.abi.plan import Frame, Result
from smallops.native.abi.state import STATE
from smallops.native.runtime.hashing import mix, top_bits

CAPACITY = 4096  # results
MAX_BYTES = 5 << 20  # results of ever new sizes fragment the heap to several times this
MAX_RESULT_BYTES = 512 << 10
TENSOR_OVERHEAD = 640  # the bytes that a tensor takes beside its elements
VIEW_OVERHEAD = 768

BUCKET_BITS = 12
VIEW_BUCKETS = 1 << BUCKET_BITS  # the index of the first of the two buckets for views
CHAIN_BITS = 13
MAX_TRIES = 3  # the spares tried before a new tensor is made
PATIENCE = 2048  # misses in a row after which a bucket's results are taken to be kept for good
RECENT = 256  # a full pool admits a layout that missed within this many of the pool's misses
SAMPLING = 64  # of the results that seem not worth a record, one in this many gets one, to notice if that changes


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
    bucket: int
    size: int
    impl: Annotated[Pointer[int], Inline(MAX_IMPL_BYTES // WORD)]
    other: Annotated[Pointer[int], Inline(MAX_META_BYTES // WORD)]  # a result's storage, or a view's `ViewMeta`


class ListLink(Struct):
    """The word of a list that points to a record: its head, or a field of the record before."""

    record: Record


class Bucket(Struct):
    top: Record
    misses: int  # since its last hit
    last_miss: int  # the value of `Pool.misses` at its latest miss


class Pool(Struct):
    enabled: int
    strip_view: int  # the address of `views.strip`
    count: int
    size: int  # in bytes
    misses: int
    vacant: Record
    opened: int  # the records that have ever been used
    eviction_hand: int  # the index of the record that `tidy` looked at last
    chains: Annotated[Pointer[int], Inline(1 << CHAIN_BITS)]  # of records, by the hash of their tensor's address
    buckets: Annotated[Pointer[Bucket], Inline(VIEW_BUCKETS + 2)]
    records: Annotated[Pointer[Record], Inline(CAPACITY)]


POOL = Pool.singleton()
NEXT = Record.fields["next"].offset
NEXT_BY_ADDRESS = Record.fields["next_by_address"].offset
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
    layout = ((numel * 31 + (sizes[0] if result.rank else 0)) * 32 + result.dtype) * 16 + result.rank * 2
    bucket_index = top_bits(mix(layout, frame.inference), BUCKET_BITS)
    bucket = POOL.buckets[bucket_index]

    spare = bucket.top if result.is_pooled else Record(0)
    tries = 0
    while spare and tries < MAX_TRIES:
        if _has_layout(TensorImpl(spare.impl_address), result, sizes, strides, frame):
            unstack(spare)
            bucket.misses = 0
            finalizers.rearm(spare.tensor)
            cpython.track(spare.tensor)
            return spare.tensor
        spare = spare.next
        tries += 1

    tensor = _allocate(result, sizes, strides, frame)
    if tensor and result.is_pooled and POOL.enabled and admits(bucket, _size(tensor)):
        _remember_result(tensor, bucket_index)
    return tensor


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
    elif record:
        _forget(record)
    return 0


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
    return same_bytes(impl.storage, record.other) and not is_counter_shared


@scalar_loops
def _has_layout(impl: TensorImpl, result: Result, sizes: Pointer[int], strides: Pointer[int], frame: Frame) -> bool:
    if impl.dtype != result.dtype or impl.rank != result.rank or impl.keys != STATE.keys[frame.inference].tensor:
        return False
    for dim in range(result.rank):
        if impl.sizes[dim] != sizes[dim] or impl.strides[dim] != strides[dim]:
            return False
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
    if collecting:
        cpython.resume_collector()
    libtorch.delete_handle(handle[0])
    return tensor


@out_of_line
def _remember_result(tensor: Object, bucket_index: int) -> None:
    record = remember(tensor, bucket_index, _size(tensor))
    if record:
        copy_bytes(PyTensor(tensor).impl.storage, record.other)


def remember(tensor: Object, bucket_index: int, size: int) -> Record:
    """Return a new record, whose `other` is yet to be filled in, or null if there is no room."""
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
    record.next = POOL.vacant
    POOL.vacant = record
    POOL.count -= 1
    POOL.size -= record.size


@scalar_loops
def _link_to(tensor: Object) -> ListLink:
    """Return the link to a tensor's record, or else the null one at the end of its chain."""
    link = ListLink(POOL.chains.address + WORD * top_bits(mix(0, tensor), CHAIN_BITS))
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
