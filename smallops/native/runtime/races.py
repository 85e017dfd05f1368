"""Races a plan on several threads against itself on one, now and then, and keeps to the winner.

A step that gains from threads leaves its result in other cores' caches, which may cost the next step more than that.
A *race* is a few calls each way. Each is timed from its first step that could be split to its end.
"""

from smallops.compiler.primitives import out_of_line
from smallops.native.abi.clock import now
from smallops.native.abi.plan import Frame, PackedPlan

UNDECIDED, SEVERAL, ONE = range(3)  # the values of `Frame.threading`

_LAPS = 3  # the calls each way. The best one counts, since the first has to move the memory.
_FIRST_RACE = 16  # calls
_LEAST_INTERVAL = 100  # calls
_CALLS_PER_LOST_CALL = 100  # so that the slower way's calls cost about a hundredth of the time


def allows_threads(frame: Frame, time: int, work: int) -> bool:
    """Return whether this call may split its steps. The first step that asks decides, and gives its `work`."""
    if frame.threading == UNDECIDED:
        plan = PackedPlan(frame.plan)
        plan.lap += 1
        lap = plan.lap - _FIRST_RACE
        frame.threading = ONE if (plan.prefers_one_thread != 0) != (lap > _LAPS) else SEVERAL
        frame.lap_began = time if lap > 0 else 0
        frame.lap_work = work
    return frame.threading == SEVERAL


@out_of_line
def end_lap(plan: PackedPlan, frame: Frame) -> None:
    """Note the time of a call that is in a race. After the last one, choose."""
    pace = (now() - frame.lap_began) / frame.lap_work
    if frame.threading == ONE:
        plan.pace_on_one = min(plan.pace_on_one, pace) if plan.pace_on_one else pace
    else:
        plan.pace_on_several = min(plan.pace_on_several, pace) if plan.pace_on_several else pace
    if plan.lap >= _FIRST_RACE + 2 * _LAPS:
        quicker = min(plan.pace_on_one, plan.pace_on_several)  # zero if calls have failed, or have overlapped
        lost_calls = _LAPS * abs(plan.pace_on_one - plan.pace_on_several) / quicker if quicker else 0.0
        plan.prefers_one_thread = plan.pace_on_one == quicker != 0
        plan.lap = _FIRST_RACE - _LEAST_INTERVAL - int(min(lost_calls, 100.0) * _CALLS_PER_LOST_CALL)
        plan.pace_on_one = plan.pace_on_several = 0.0
