"""Makes results, and hands a dropped one out again: that is ten times cheaper than a new tensor.

The pool keeps a reference to each result that it tracks, and a copy of its C++ structs as they
were when new. A result is reused only if nothing else refers to it and the copies still match.

Results of one layout form a ring in a *bucket*. Its cursor rests on the latest one handed out, so
that it tries that one first (a temporary) and then the oldest (a rollout dropped all at once).

Letting go of a tensor can run any Python code, so `take` only marks spares as doomed, and `tidy`
releases them once the plan has run. The GIL guards all of this.
"""

from typing import Annotated

from smallops.native.abi import cpython, libtorch
from smallops.native.abi.cpython import PyObject
from smallops.native.abi.libtorch import MAX_IMPL_BYTES, MAX_STORAGE_BYTES, PyTensor, TensorImpl
from smallops.native.abi.plan import Frame, Result
from smallops.native.abi.state import STATE
from smallops.native.compiler.primitives import copy_bytes, out_of_line, same_bytes, scalar_loops
from smallops.native.compiler.structs import WORD, Inline, Object, Pointer, Struct
from smallops.native.runtime import scratch
from smallops.native.runtime.hashing import mix, top_bits

CAPACITY = 4096  # results
MAX_BYTES = 5 << 20  # results of ever new sizes fragment the heap to several times this
MAX_RESULT_BYTES = 512 << 10
TENSOR_OVERHEAD = 640  # the bytes that a tensor takes beside its elements


BUCKET_BITS = 12
LOOKS = 3  # the spares tried before a new tensor is made
WATCHED = 8
PATIENCE = 2048  # misses in a row after which a bucket's results are taken to be kept for good
LOOKING = 8  # from then on, one call in this many looks for a spare: old ones are seldom in the cache
RECENT = 256  # a full pool admits a layout that missed within so many of its misses
SAMPLING = 64  # of the results that seem not worth tracking, one in this many is, to notice if that changes
YOUNG_SWEEP = 64  # young collections are frequent, so each looks at only this many results


class Spare(Struct):
    tensor: Object  # null while the record is vacant
    bucket: int  # -1 once doomed
    previous: "Spare"
    next: "Spare"  # on its ring, or among the vacant or the doomed
    size: int
    watched: bool
    impl: Annotated[Pointer[int], Inline(MAX_IMPL_BYTES // WORD)]
    storage: Annotated[Pointer[int], Inline(MAX_STORAGE_BYTES // WORD)]


class Bucket(Struct):
    cursor: Spare
    misses: int
    last_miss: int


class Pool(Struct):
    enabled: int
    count: int
    size: int  # in bytes
    misses: int
    vacant: Spare
    doomed: Spare
    opened: int  # the records that have ever been used
    eviction_hand: int
    sweep_hand: int
    watch_hand: int
    watched: Annotated[Pointer[int], Inline(WATCHED)]
    buckets: Annotated[Pointer[Bucket], Inline(1 << BUCKET_BITS)]
    spares: Annotated[Pointer[Spare], Inline(CAPACITY)]


POOL = Pool.singleton()


def take(result: Result, frame: Frame) -> Object:
    """Return a new reference to a tensor with the result's layout, or null with an exception set."""
    tensor = _reuse_or_allocate(result, frame)
    if tensor and PyTensor(tensor).impl.counter:
        PyTensor(tensor).impl.counter.version = result.version
    return tensor


@scalar_loops
def _reuse_or_allocate(result: Result, frame: Frame) -> Object:
    sizes, strides, numel = result.sizes, result.strides, result.numel
    if result.polymorphic:
        sizes, strides, numel = frame.model.sizes, frame.model.strides, frame.length
    layout = ((numel * 31 + (sizes[0] if result.rank else 0)) * 32 + result.dtype) * 16 + result.rank * 2
    place = top_bits(mix(layout, frame.inference), BUCKET_BITS)
    bucket = POOL.buckets[place]

    is_worth_a_look = result.is_pooled and (bucket.misses < PATIENCE or bucket.misses % LOOKING == 0)
    spare, looks = bucket.cursor if is_worth_a_look else Spare(0), 0
    if spare and _is_held(spare) and not _is_held(spare.previous):
        spare = spare.previous  # in `x = f(x)`, two results take turns
    while spare and looks < LOOKS:
        following, impl = spare.next, PyTensor(spare.tensor).impl
        dropped = not _is_held(spare)
        if dropped and not _is_unchanged(spare):
            _doom(spare)
            spare = following if bucket.cursor else bucket.cursor
        elif dropped and _has_layout(impl, result, sizes, strides, frame):
            if looks:
                bucket.cursor = spare
            bucket.misses = 0
            PyObject(spare.tensor).references += 1
            if not spare.watched:
                _watch(spare)
            return spare.tensor
        else:
            bucket.cursor, spare, looks = spare, following, looks + 1

    tensor = _allocate(result, sizes, strides, frame)
    if tensor and result.is_pooled and POOL.enabled and _admits(bucket, _size(tensor)):
        _track(tensor, place)
    return tensor


def _admits(bucket: Bucket, size: int) -> bool:
    """Count a miss, and return whether its result is likely to be reused."""
    bucket.misses += 1
    POOL.misses += 1
    recurs, bucket.last_miss = POOL.misses - bucket.last_miss <= RECENT, POOL.misses
    if bucket.misses >= PATIENCE:
        return bucket.misses % SAMPLING == 0
    # Ever new layouts would push each other out unused, which costs more than having no pool.
    has_room = POOL.count + 1 < CAPACITY and POOL.size + size <= MAX_BYTES
    return has_room or recurs or POOL.misses % SAMPLING == 0


def _size(tensor: Object) -> int:
    return PyTensor(tensor).impl.storage.capacity + TENSOR_OVERHEAD


def _is_held(spare: Spare) -> bool:
    return PyObject(spare.tensor).references > 1


def _is_unchanged(spare: Spare) -> bool:
    """Return whether a result differs from a new one in its values and version at most."""
    tensor = PyTensor(spare.tensor)
    if PyObject(spare.tensor).type != STATE.tensor_type or tensor.weak_references:
        return False
    if tensor.attributes or tensor.inline_attributes:
        return False
    impl = tensor.impl
    # The structs hold their own reference counts, so these also notice views and exports.
    if not (same_bytes(impl, spare.impl) and same_bytes(impl.storage, spare.storage)):
        return False
    return not impl.counter or impl.counter.references == STATE.unshared_counter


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
def _track(tensor: Object, place: int) -> None:
    impl = PyTensor(tensor).impl
    if impl.storage.capacity > MAX_RESULT_BYTES or POOL.count == CAPACITY:
        return
    spare = POOL.vacant
    if spare:
        POOL.vacant = spare.next
    else:
        spare = POOL.spares[POOL.opened]
        POOL.opened += 1
    PyObject(tensor).references += 1
    spare.tensor, spare.bucket, spare.size = tensor, place, _size(tensor)
    copy_bytes(impl, spare.impl)
    copy_bytes(impl.storage, spare.storage)
    POOL.count += 1
    POOL.size += spare.size

    bucket = POOL.buckets[place]
    spare.previous = bucket.cursor if bucket.cursor else spare
    spare.next = bucket.cursor.next if bucket.cursor else spare
    spare.previous.next = spare.next.previous = bucket.cursor = spare
    if not spare.watched:
        _watch(spare)


@out_of_line
def _watch(spare: Spare) -> None:
    """Queue a result for one more look soon, in case its bucket is never visited again."""
    POOL.watch_hand = (POOL.watch_hand + 1) % WATCHED
    oldest = Spare(POOL.watched[POOL.watch_hand])
    POOL.watched[POOL.watch_hand], spare.watched = spare.address, True
    if oldest:
        oldest.watched = False
        if oldest.tensor and not _is_only_lent(oldest):
            _doom_if_changed(oldest)


def _is_only_lent(spare: Spare) -> bool:
    """Return whether a result is in use and pins nothing else. As a `.grad`, it differs from a new one just for now."""
    tensor = PyTensor(spare.tensor)
    is_bare = not (tensor.attributes or tensor.inline_attributes or tensor.impl.autograd)
    return is_bare and _is_held(spare) and same_bytes(tensor.impl.storage, spare.storage)


def _doom_if_changed(spare: Spare) -> None:
    # A changed result can pin much more than itself: a whole autograd graph, say.
    if spare.tensor and spare.bucket >= 0 and not _is_unchanged(spare):
        _doom(spare)


@out_of_line
def _doom(spare: Spare) -> None:
    bucket = POOL.buckets[spare.bucket]
    spare.previous.next, spare.next.previous = spare.next, spare.previous
    if bucket.cursor.address == spare.address:
        bucket.cursor = Spare(0) if spare.next.address == spare.address else spare.previous
    spare.bucket, spare.next, POOL.doomed = -1, POOL.doomed, spare


def needs_tidying() -> bool:
    return bool(POOL.doomed) or POOL.count == CAPACITY or POOL.size > MAX_BYTES


@out_of_line
def tidy() -> None:
    """Release the doomed, and others until there is room. Any Python code may run meanwhile."""
    while needs_tidying():
        spare = POOL.doomed
        if spare:
            tensor = spare.tensor
            POOL.doomed, spare.tensor, spare.next, POOL.vacant = spare.next, 0, POOL.vacant, spare
            POOL.count -= 1
            POOL.size -= spare.size
            cpython.decref(tensor)
        else:
            POOL.eviction_hand = (POOL.eviction_hand + 1) % POOL.opened
            if POOL.spares[POOL.eviction_hand].tensor:
                _doom(POOL.spares[POOL.eviction_hand])


def sweep(count: int) -> int:
    """Look at the next `count` records, and release the changed results."""
    for _ in range(min(count, POOL.opened)):
        POOL.sweep_hand = (POOL.sweep_hand + 1) % POOL.opened
        _doom_if_changed(POOL.spares[POOL.sweep_hand])
    tidy()
    return 0


def on_collection(start: Object, generation: Object, oldest: Object, phase: Object, info: Object) -> int:
    """A callback of `gc`, after three constants. It sweeps first, so that the collection frees what results held."""
    if cpython.compare(phase, start, cpython.EQUAL) != 1:
        return 0
    is_full = cpython.dict_get(info, generation) == oldest
    if is_full:
        scratch.release()
    return sweep(CAPACITY if is_full else YOUNG_SWEEP)
