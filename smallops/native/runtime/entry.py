"""The native routine behind every function: it finds the call's plan and runs it, and knows no op."""

from smallops.compiler.primitives import on_stack, out_of_line, scalar_loops
from smallops.compiler.structs import Object, Pointer, Struct
from smallops.native.abi import cpython, libtorch, tags
from smallops.native.abi.clock import CLOCK, now
from smallops.native.abi.cpython import PyBytes, PyList, PyTuple, hold, release
from smallops.native.abi.function import CALL_COUNTERS, SIZES_TO_GENERALIZE, UNTIL_PLANNED, BudgetRecord, Function
from smallops.native.abi.libtorch import PyTensor
from smallops.native.abi.plan import (
    CACHE_LINE,
    DECLINED,
    DONE,
    FAILED,
    FIRST_ARGUMENT,
    FRAME_SLOT,
    LENGTH_SLOT,
    PLAN_SLOT,
    SCRATCH_SLOT,
    STACK_SCRATCH,
    STALE,
    ZERO_SLOT,
    Frame,
    PackedPlan,
    Words,
)
from smallops.native.abi.state import BUCKET_BITS, STATE
from smallops.native.abi.tags import EVER_CHANGING, NEEDS_GRAD, OVERLAP, PLANNED_FOR_TORCH, UNRECORDED
from smallops.native.runtime import journal, pool, races, scratch
from smallops.native.runtime.builtins import REDIRECTIONS
from smallops.native.runtime.hashing import mix, top_bits
from smallops.native.runtime.resizing import resize
from smallops.native.runtime.signature import read_call
from smallops.native.runtime.steps import count_writes, take_step
from smallops.native.runtime.ticks import TICKS
from smallops.native.runtime.turns import let_others_run

PLAN_PRICE = 2000  # making a plan takes as long as about a tenth of this many torch calls
REPLAY_CREDIT = 4  # what a replay adds to its function's `BudgetRecord.credit`
_SHARE_OF_A_CALL = 60  # nanoseconds that a call left to torch adds to the allowance: 3% of the least that it takes
_WITH_BACKWARD = 3  # a call that needs grad takes this many times as long, with its part of the backward pass
_FOR_TORCH = 1  # in place of a result: no object has that address


class Outcome(Struct):
    """The references that an attempt hands back. Either may be null."""

    plan: Object
    result: Object


def entry(function: Function, arguments: Pointer[Object], count: int, keywords: Object) -> Object:
    """Make a call, as a CPython vectorcall function. One for torch goes there by a jump, which leaves no C frame."""
    if TICKS.is_on:
        return _timed(function, arguments, count, keywords)
    result = _call(function, arguments, count & cpython.ARGUMENT_COUNT, keywords)
    if result == _FOR_TORCH:
        return cpython.vectorcall(function.reference, arguments, count, keywords)
    return result


@out_of_line
def _timed(function: Function, arguments: Pointer[Object], count: int, keywords: Object) -> Object:
    """Make a call. If the profiler's clock ticks meanwhile, have the sample taken at once, while the call is known."""
    if TICKS.is_due and cpython.make_pending_calls():  # one that came earlier
        return 0
    start = now() if CLOCK.read else 0
    result = _call(function, arguments, count & cpython.ARGUMENT_COUNT, keywords)
    status = TICKS.status if result == _FOR_TORCH else DONE
    TICKS.native_calls += status == DONE
    TICKS.torch_calls += status != DONE and not function.recordings
    if result == _FOR_TORCH:
        result = cpython.vectorcall(function.reference, arguments, count, keywords)
    if result and TICKS.is_due and (status == DONE or not function.recordings):
        TICKS.function = function.address
        TICKS.status = status
        TICKS.nanoseconds = now() - start if CLOCK.read else 0
        if cpython.make_pending_calls():
            cpython.decref(result)
            result = 0
        TICKS.function = 0
    return result


@out_of_line  # torch may call back into the entry, by which time the frame should be off the stack
@scalar_loops
def _call(function: Function, arguments: Pointer[Object], count: int, keywords: Object) -> Object:
    let_others_run()
    outcome = on_stack(Outcome)
    outcome.plan = outcome.result = 0
    status = _attempt(function, arguments, count, keywords, outcome)
    if (PyList(STATE.tallies).length or function.dry) and status != FAILED and (outcome.plan or status != DONE):
        status = _report(function, outcome, status)
    if outcome.plan:
        release(outcome.plan)
    if status != DONE and status != FAILED:
        _count_torchs_call(function.overhead * (_WITH_BACKWARD if status == NEEDS_GRAD else 1))
        TICKS.status = status
        return _FOR_TORCH
    return outcome.result


def _count_torchs_call(weight: int) -> None:
    STATE.allowance += _SHARE_OF_A_CALL * weight
    if weight > _WITH_BACKWARD and REDIRECTIONS.countdown > 1:  # samples should fall where the time goes
        REDIRECTIONS.countdown = max(REDIRECTIONS.countdown - weight, 1)


@scalar_loops
def _attempt(function: Function, arguments: Pointer[Object], count: int, keywords: Object, outcome: Outcome) -> int:
    """Find or make the call's plan, and run it. Return a step's status, or one of the reasons in `tags`."""
    frame = on_stack(Frame)
    frame.wrong_turn = frame.next_plan = 0
    while True:
        # The planner and some steps are Python, which lets other code change the arguments: read them each time.
        refusal = read_call(function, arguments, count, keywords, frame)
        if refusal:
            return refusal
        outcome.plan = _find_plan(function, frame)
        if outcome.plan:
            hold(outcome.plan)  # a step may run code that empties the cache
            status = _try_plan(_layout_of(outcome.plan), function, frame, outcome)
            if status != STALE:
                STATE.allowance += _layout_of(outcome.plan).saving if status == DONE else 0
                if function.account:
                    function.account.credit += REPLAY_CREDIT if status == DONE else 1
                return status
            release(outcome.plan)
            outcome.plan = 0
        elif STATE.freezes:
            return tags.FROZEN
        elif function.recordings:
            return _record(function, frame, outcome)
        elif _may_plan(function):
            planned = _call_back(STATE.planner, function, STATE.none, frame.address)
            if not planned:
                return FAILED
            cpython.decref(planned)
            if planned == STATE.planner:  # the planner returns itself to mean "no plan"
                return UNRECORDED
            frame.next_plan = 0
        else:
            return EVER_CHANGING


def _try_plan(plan: PackedPlan, function: Function, frame: Frame, outcome: Outcome) -> int:
    if not plan.returned_slot:
        return PLANNED_FOR_TORCH
    if function.dry == UNTIL_PLANNED:
        return DONE
    if _overlaps(plan, frame):
        return OVERLAP
    plan.users += 1
    status = _run(plan, frame, function.dry, outcome)
    plan.users -= 1
    return status


def _record(function: Function, frame: Frame, outcome: Outcome) -> int:
    """Hand Python a fused function's call that no plan fits. Recording makes the call, so Python gives the result."""
    frame.bucket = _repeatable_bucket(frame)
    if function.account and not _is_worth_asking(function.account, frame):
        return UNRECORDED
    outcome.result = _call_back(STATE.planner, function, STATE.none, frame.address)
    if outcome.result == STATE.planner:  # the planner returns itself to mean "no plan"
        cpython.decref(outcome.result)
        outcome.result = 0
        return UNRECORDED
    return DONE if outcome.result else FAILED


def _is_worth_asking(account: BudgetRecord, frame: Frame) -> bool:
    """Count a call that no recording fits, and return whether Python should hear of it."""
    calls = account.call_counts + frame.bucket % CALL_COUNTERS
    account.unconfirmed += calls[0] == 0
    account.credit += 1
    calls[0] += 1
    account.misses += 1
    account.is_due = account.credit >= 0 and STATE.allowance >= account.min_allowance and _is_common(account, calls[0])
    return account.is_due != 0 or account.unconfirmed >= account.alarm


@scalar_loops
def _repeatable_bucket(frame: Frame) -> int:
    """Hash the signature in a way that is the same in every run, since signatures that collide are due sooner.

    It leaves out the function's identity, the epoch, and the address of a class that follows each tuple's tag.
    """
    mixed = previous = 0
    for index in range(tags.HEADER_LENGTH - 1, frame.signature_length):
        word = frame.signature[index]
        if previous & 0xFF != tags.TUPLE or previous >> tags.PAYLOAD_SHIFT != 1:
            mixed = mix(mixed ^ mixed >> 32, word)
        previous = word
    return top_bits(mixed, BUCKET_BITS)


def _is_common(account: BudgetRecord, calls: int) -> bool:
    """Return whether one of several signatures has come often enough to be worth a plan."""
    if account.misses >= account.misses_for_any and account.unconfirmed >= SIZES_TO_GENERALIZE:
        return True
    others = max(account.unconfirmed - 1, 0)
    patience = min(max(others * others - 1, account.min_patience), account.max_patience)
    return calls > patience or (calls >= 8 and 4 * calls >= account.misses)


def _may_plan(function: Function) -> bool:
    """Once a function's budget is spent, plan only one in `PLAN_PRICE` of its new signatures."""
    if function.stands_in:
        return STATE.allowance >= 0
    function.budget += 1
    if function.budget < PLAN_PRICE:
        return False
    function.budget -= PLAN_PRICE
    return True


def _layout_of(plan: Object) -> PackedPlan:
    return PackedPlan(PyBytes(plan).content.address)


@scalar_loops
def _find_plan(function: Function, frame: Frame) -> Object:
    if function.recordings:
        count, plans = PyList(function.recordings).length, PyList(function.recordings).items
    else:
        # Unlike the right bucket, the latest one can be loaded while the arguments are still being read.
        latest = PyTuple(STATE.buckets[function.latest_bucket])
        if latest.length and not _layout_of(latest.items[0]).size_index and _fits(_layout_of(latest.items[0]), frame):
            return latest.items[0]
        frame.bucket = function.latest_bucket = _bucket_of(frame)
        count, plans = PyTuple(STATE.buckets[frame.bucket]).length, PyTuple(STATE.buckets[frame.bucket]).items
    for index in range(frame.next_plan, count):
        if _fits(_layout_of(plans[index]), frame):
            frame.next_plan = index + 1
            return plans[index]
    return 0


@scalar_loops
def _bucket_of(frame: Frame) -> int:
    signature = frame.signature
    length = frame.signature_length
    mixed = 0
    other = 0
    for index in range(0, length - 1, 2):  # two hashes, so that the CPU can overlap their multiplications
        mixed = mix(mixed, signature[index])
        other = mix(other, signature[index + 1])
    return top_bits(mix(mixed + signature[length - 1], other >> 1), BUCKET_BITS)


@scalar_loops
def _fits(plan: PackedPlan, frame: Frame) -> bool:
    if plan.signature_length != frame.signature_length or not plan.min_length <= frame.length <= plan.max_length:
        return False
    differing = int(plan.size_index != 0 and not resize(plan, frame.signature[plan.size_index], 0))
    for at in range(frame.signature_length):
        differing |= plan.signature[at] ^ frame.signature[at]
    return not differing and (plan.threads == 0 or plan.threads == libtorch.thread_count())


@scalar_loops
def _overlaps(plan: PackedPlan, frame: Frame) -> bool:
    for index in range(plan.separation_count):
        pair = plan.separations[index]
        first, second = frame.slots[pair.first], frame.slots[pair.second]
        meet = (first.data < second.end) & (second.data < first.end)
        if meet and not (pair.may_coincide and first.data == second.data):
            return True
    return False


@scalar_loops
def _run(plan: PackedPlan, frame: Frame, dry: int, outcome: Outcome) -> int:
    slots = frame.slots
    objects = frame.slots + frame.argument_end
    memory = scratch.take(plan.scratch_size) if plan.scratch_size > STACK_SCRATCH else frame.scratch.address
    if not memory:
        cpython.raise_error(STATE.runtime_error, STATE.out_of_memory)
        return FAILED
    slots[ZERO_SLOT].data = 0
    slots[LENGTH_SLOT].data = frame.length
    slots[PLAN_SLOT].data = plan.constants.address
    slots[SCRATCH_SLOT].data = (memory + CACHE_LINE - 1) & -CACHE_LINE
    slots[FRAME_SLOT].data = frame.address
    frame.plan = frame.uncounted = plan.address
    frame.journal = frame.has_backups = frame.has_released_gil = frame.settled = 0
    frame.threading = races.UNDECIDED

    status = DONE
    for index in range(plan.object_count):
        objects[index].object = 0
        if index < plan.result_count and status == DONE:
            tensor = objects[index].object = pool.take(plan.results[index], frame)
            if tensor:
                objects[index].data = PyTensor(tensor).impl.storage.data
            else:
                status = FAILED

    frame.next_step = 0
    step_count = plan.harmless_step_count if dry else plan.step_count
    while status == DONE and frame.next_step < step_count:
        frame.next_step += 1
        status = take_step(plan, frame.next_step - 1, frame)
        if status == DECLINED and plan.has_fallback:
            status = take_step(plan, plan.step_count, frame)

    if frame.threading != races.UNDECIDED and frame.lap_began and status == DONE:
        races.end_lap(plan, frame)
    if status != DONE and plan.has_fallback:
        status = journal.abandon(plan, frame, status)
    if not dry and (status == DONE or (status != STALE and frame.next_step > plan.harmless_step_count + 1)):
        count_writes(frame)
    if status == DONE and not dry:
        outcome.result = slots[plan.returned_slot].object
        hold(outcome.result)
    if frame.has_released_gil:
        _after_releasing_gil(plan, frame, status)
    for index in range(plan.object_count):
        if objects[index].object:
            release(objects[index].object)
    if plan.scratch_size > STACK_SCRATCH:
        scratch.give_back(memory, pool.POOL.enabled)
    if status != FAILED and pool.needs_tidying():
        pool.tidy()
    return status


@out_of_line
def _after_releasing_gil(plan: PackedPlan, frame: Frame, status: int) -> None:
    plan.keeps_gil |= status == DECLINED
    for index in range(FIRST_ARGUMENT, frame.argument_end):
        release(frame.slots[index].object)


@out_of_line
def _report(function: Function, outcome: Outcome, status: int) -> int:
    """Tell Python how the call went. In a dry call, its answer becomes the result."""
    report = _call_back(STATE.reporter, function, outcome.plan or STATE.none, status)
    if function.dry or not report:
        cpython.decref(outcome.result)
        outcome.result = report
        return DONE if report else FAILED
    cpython.decref(report)
    return status


@out_of_line
def _call_back(callback: Object, function: Function, plan: Object, number: int) -> Object:
    arguments = on_stack(Words).items
    arguments[0] = function.address
    arguments[1] = plan
    arguments[2] = cpython.new_int(number)
    result = cpython.vectorcall(callback, arguments, 3, 0) if arguments[2] else 0
    cpython.decref(arguments[2])
    return result
