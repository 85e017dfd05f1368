"""Runs a step in *chunks* on torch's threads, where that is quicker.

A chunk is a call of the step's own kernel for some of its *units*, such as rows. Each element is worked out by the same
instructions as in one call, so the bits do not depend on the chunks. That is why the clock may choose them.
"""

from typing import Annotated

from smallops.compiler.primitives import add_atomically, call_address, on_stack, out_of_line, scalar_loops
from smallops.compiler.structs import Inline, Int32, Pointer, Struct, Trailing
from smallops.native.abi.clock import now
from smallops.native.abi.openmp import OPENMP
from smallops.native.abi.plan import DONE, Frame, PackedPlan, Slot, StepArgument, Words
from smallops.native.runtime import races, team
from smallops.native.runtime.denormals import flushes_denormals

MAX_ARGUMENTS = 64
BY_THE_CLOCK = -1  # instead of a `serial_work`

_MAX_CHUNKS = 128
_CHUNKS_PER_THREAD = 4  # several, so that a thread which comes late or runs slowly gets less
_TIMED_RUNS = 2  # on one thread, before any other is used. The first has cold caches.
_CACHE_GAIN = 3  # a chunk may run this many times as fast as the whole, by fitting in the cache

# In nanoseconds on one thread.
_LEAST_CHUNK = 2000
_LEAST_STEP = 2500
_WAKING_A_THREAD = 400  # added to `_LEAST_STEP` for each thread of the team


class PackedSplit(Struct):
    """A step that can run in chunks. It lies in a plan's constants, and notes there how quick its kernel is."""

    kernel: int
    first_argument: int
    argument_count: int
    moves: Annotated[Pointer[int], Trailing]  # what each unit that a chunk skips adds to each argument
    units_argument: int  # the index of the argument that counts the units
    grain: int  # each chunk begins at a multiple of this
    work_per_unit: int
    serial_work: int  # work up to this stays on one thread. With zero it is split even during a pause.
    take_chunks: int  # the address of that function
    timed_runs: int
    pace: float  # the least nanoseconds for each element of work that one thread has taken


class Job(Struct):
    """What the threads share while they run a step."""

    split: PackedSplit
    arguments: Pointer[StepArgument]
    slots: Pointer[Slot]
    units: int
    chunks: int
    threads: int  # how many of the team take chunks
    status: int
    own_units: int  # those that the calling thread has done
    own_time: int  # the nanoseconds that they took
    # A chunk belongs to the thread that raises its count from zero.
    claims: Annotated[Pointer[Int32], Inline(_MAX_CHUNKS)]


class ChunkArguments(Struct):
    items: Annotated[Pointer[StepArgument], Inline(MAX_ARGUMENTS)]


def run_split(frame: Frame, words: Pointer[int]) -> int:
    split = PackedSplit(words.address)
    arguments = PackedPlan(frame.plan).arguments + split.first_argument
    counted = arguments[split.units_argument]
    units = Words(frame.slots.address + counted.base).items[0] + counted.offset
    work = units * split.work_per_unit
    is_timed = split.timed_runs >= _TIMED_RUNS
    expected = int(work * split.pace)
    by_the_clock = split.serial_work == BY_THE_CLOCK
    if (is_timed and expected < _LEAST_STEP) if by_the_clock else work <= split.serial_work:
        return call_address(split.kernel, arguments, frame.slots)

    began = now()
    size = team.size()
    most_chunks = min(units // split.grain, _MAX_CHUNKS)
    if split.serial_work != 0:
        # A call that is above its `serial` threshold may have short steps too.
        least = _LEAST_STEP + size * _WAKING_A_THREAD if by_the_clock else _LEAST_CHUNK
        pays = is_timed and expected >= least and not team.is_paused(began)
        pays = pays and size > 1 and races.allows_threads(frame, began, work)
        most_chunks = min(most_chunks, max(expected // _LEAST_CHUNK, 2)) if pays else 1
    threads = min(size, most_chunks)
    if threads <= 1:
        status = call_address(split.kernel, arguments, frame.slots)
        _note_pace(split, (now() - began) / max(work, 1))
        split.timed_runs += 1
        return status

    job = on_stack(Job)
    job.split = split
    job.arguments = arguments
    job.slots = frame.slots
    job.units = units
    job.threads = threads
    job.chunks = threads * min(most_chunks // threads, _CHUNKS_PER_THREAD)
    return _run_on_team(job, size, began)


def _run_on_team(job: Job, size: int, began: int) -> int:
    split = job.split
    job.status = DONE
    for chunk in range(job.chunks):
        job.claims[chunk] = 0
    call_address(OPENMP.run_on_team, split.take_chunks, job, size, 0)
    ended = now()
    own_pace = job.own_time / (job.own_units * split.work_per_unit) if job.own_units else split.pace
    _note_pace(split, _CACHE_GAIN * own_pace)  # in case the timed runs were disturbed
    spared = int((job.units - job.own_units) * split.work_per_unit * min(split.pace, own_pace))
    waited = ended - began - job.own_time
    team.note_region(spared - waited if split.serial_work else 0, size, ended)
    return job.status


@scalar_loops
def take_chunks(job: Job) -> int:
    """Run this thread's share of the chunks, and then any that the others have yet to begin.

    A thread has the same share at each call, so it may find that memory in its cache.
    """
    thread = call_address(OPENMP.thread_index) & 0xFFFF_FFFF
    if thread >= job.threads or flushes_denormals():  # a thread keeps the switch that its creator had
        return 0
    share = job.chunks // job.threads
    first = thread * share
    began = now()
    units = 0
    for chunk in range(first, first + share):
        units += _take(job, chunk)
    for behind in range(1, job.chunks - share + 1):  # backwards, away from where the owners are
        units += _take(job, (first - behind) % job.chunks)
    if thread == 0:
        job.own_units = units
        job.own_time = now() - began
    return 0


@out_of_line
@scalar_loops
def _take(job: Job, chunk: int) -> int:
    """Run a chunk unless another thread has claimed it. Return the number of units that were done."""
    if job.claims[chunk] or add_atomically((job.claims + chunk).address, 1):
        return 0
    split = job.split
    grains = job.units // split.grain
    start = grains * chunk // job.chunks * split.grain
    end = job.units if chunk == job.chunks - 1 else grains * (chunk + 1) // job.chunks * split.grain
    arguments = on_stack(ChunkArguments).items
    for index in range(split.argument_count):
        arguments[index].base = job.arguments[index].base
        arguments[index].offset = job.arguments[index].offset + start * split.moves[index]
    arguments[split.units_argument].offset += end - start - job.units
    status = call_address(split.kernel, arguments, job.slots)
    if status != DONE:
        job.status = status
    return end - start


def _note_pace(split: PackedSplit, pace: float) -> None:
    if split.pace == 0 or pace < split.pace:
        split.pace = pace
