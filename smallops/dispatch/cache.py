"""The plan cache. The entry reads it directly, so each change is one atomic store."""

from smallops.dispatch.packing import Plan
from smallops.native.abi.cpython import PyList
from smallops.native.abi.state import BUCKET_BITS, STATE
from smallops.native.compiler.structs import keep_forever

MAX_BYTES = 8 << 20
_PLAN_OVERHEAD = 640  # the bytes of Python objects around a plan's words
_PROGRAM_OVERHEAD = 4  # the size of a program, for each byte of its packed form

_buckets: list[tuple[Plan, ...]] = [()] * (1 << BUCKET_BITS)  # never resized, so its items never move
_size = 0


def connect() -> None:
    STATE.buckets = PyList(id(_buckets)).items
    keep_forever(_buckets)


def add(bucket: int, plan: Plan) -> None:
    """Add a plan. A full cache starts afresh: the plans still in use are soon made again."""
    global _size
    if _size > MAX_BYTES:
        _empty()
    _size += len(plan) * (1 + _PROGRAM_OVERHEAD * bool(plan.program)) + _PLAN_OVERHEAD
    _buckets[bucket] = (*_buckets[bucket], plan)


def invalidate() -> None:
    """Outdate every plan, including those that other threads are making."""
    STATE.epoch += 1
    _empty()


def _empty() -> None:
    global _size
    _size = 0
    for bucket in range(len(_buckets)):
        _buckets[bucket] = ()
