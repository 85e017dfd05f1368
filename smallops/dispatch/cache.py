"""The plan cache. The entry reads it directly, so each change is one atomic store."""

import collections

from smallops.compiler.structs import keep_forever
from smallops.dispatch.many_sizes import Patterns
from smallops.dispatch.packing import Plan
from smallops.native.abi.cpython import PyList
from smallops.native.abi.state import BUCKET_BITS, STATE

MAX_BYTES = 8 << 20
_PLAN_OVERHEAD = 640  # the bytes of Python objects around a plan's words
_PROGRAM_OVERHEAD = 4  # the size of a program, for each byte of its packed form

_buckets: list[tuple[Plan, ...]] = [()] * (1 << BUCKET_BITS)  # never resized, so its items never move
_dormant: dict[int, list[Plan]] = {}  # by bucket, the plans from before the latest restart
_standing_in: set[int] = set()  # the buckets that hold plans for torch's own functions
_size = 0  # the estimated bytes of all plans

patterns = collections.defaultdict[int, Patterns](Patterns)  # by the identity of a function


def connect() -> None:
    STATE.buckets = PyList(id(_buckets)).items
    keep_forever(_buckets)


def add(bucket: int, plan: Plan) -> None:
    """Add a plan. A full cache starts afresh: the plans still in use are soon made again."""
    global _size
    if _size > MAX_BYTES:
        _empty()
    _size += len(plan) * (1 + _PROGRAM_OVERHEAD * bool(plan.program)) + _PLAN_OVERHEAD
    insert(bucket, plan)


def restart() -> None:
    """Make the plans of torch's own functions dormant, so that they must be earned again as in a new process."""
    patterns.clear()
    while _standing_in:
        plans = _buckets[bucket := _standing_in.pop()]
        _buckets[bucket] = tuple(each for each in plans if not each.stands_in)
        _dormant.setdefault(bucket, []).extend(each for each in plans if each.stands_in and not each.domain)


def wake(bucket: int, signature: list[int], length: int, threads: int) -> bool:
    """Bring back the dormant plan that fits a call. Return whether there was one."""
    for plan in (plans := _dormant.get(bucket, [])).copy():
        layout = plan.layout
        if (
            plan.signature == signature
            and layout.min_length <= length <= layout.max_length
            and layout.threads in (0, threads)
        ):
            plans[:] = (each for each in plans if each is not plan)
            insert(bucket, plan)
            return True
    return False


def insert(bucket: int, plan: Plan) -> None:
    """Put a plan in a bucket without counting its bytes. A plan for many sizes is in several buckets."""
    _buckets[bucket] = (*_buckets[bucket], plan)
    if plan.stands_in:
        _standing_in.add(bucket)


def invalidate() -> None:
    """Outdate every plan, including those that other threads are making."""
    STATE.epoch += 1
    _empty()


def _empty() -> None:
    global _size
    _size = 0
    _dormant.clear()
    patterns.clear()
    for bucket in range(len(_buckets)):
        _buckets[bucket] = ()
