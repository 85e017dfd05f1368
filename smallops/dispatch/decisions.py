"""Puts the entry's verdicts into words, and counts them while a profile is open."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from smallops.dispatch import recording
from smallops.dispatch.assembler import Plan
from smallops.native.abi import tags as verdicts
from smallops.native.abi.libtorch import MAX_RANK
from smallops.native.abi.plan import DECLINED

REASONS = {
    verdicts.WATCHED: "a torch mode, a tracer, autocast, a function transform or another default device is active",
    verdicts.UNKNOWN_TYPE: "an argument is of a kind that smallops leaves alone, such as a subclass or another dtype",
    verdicts.UNKNOWN_WORD: "a keyword or an option is not one that smallops knows",
    verdicts.UNUSUAL_TENSOR: "a tensor is not a plain, dense CPU tensor",
    verdicts.UNUSUAL_DTYPE: "a tensor has a dtype for which there are no kernels",
    verdicts.UNUSUAL_STORAGE: "a tensor's storage is copy-on-write, misaligned, too short or missing",
    verdicts.UNUSUAL_ARRAY: "a NumPy array is misaligned, reversed or of a dtype without kernels",
    verdicts.NEEDS_GRAD: "a tensor requires grad, and grad mode is on",
    verdicts.FORWARD_AD: "forward-mode AD is active, and a tensor may have a tangent",
    verdicts.TOO_LARGE: "a tensor is above the op's size threshold",
    verdicts.TOO_MANY_DIMENSIONS: f"a tensor has more than {MAX_RANK} dimensions",
    verdicts.TOO_MANY_ARGUMENTS: "the call has too many arguments",
    verdicts.HUGE_INTEGER: "an integer does not fit in 64 bits",
    verdicts.EVER_CHANGING: "the op has met so many signatures that planning for more would not pay",
    verdicts.OVERLAP: "the tensor that is written overlaps another argument",
    verdicts.UNRECORDED: "no recording fits the call",
    DECLINED: "a value is one that torch must handle: it may be an error",
}


@dataclass(frozen=True)
class Decision:
    """Where a call goes, and why."""

    route: str
    reason: str
    _plan: Any = field(default=None, compare=False, repr=False)

    @property
    def steps(self) -> "tuple[Step, ...]":
        """For a fused function, each op that it makes and where that runs."""
        return self._plan.recording.steps if self._plan and self._plan.recording else ()

    def __str__(self) -> str:
        lines = (f"  {step.route:5}  {step.op}" + f": {step.reason}" * bool(step.reason) for step in self.steps)
        return "\n".join([f"{self.route}: {self.reason}", *lines])


class Step(NamedTuple):
    op: str
    route: str
    reason: str  # for going to torch


class Tally:
    def __init__(self) -> None:
        self.calls: Counter[tuple[str, str, str]] = Counter()  # by op, route and reason


tallies: list[Tally] = []  # one for each open profile; the entry reports while there are any


def decide(plan: Plan | None, verdict: int) -> Decision:
    if plan is None:
        return Decision("torch", REASONS[verdict])
    if verdict in REASONS and plan.route != "torch":
        return Decision("torch", REASONS[verdict], plan)
    return Decision(plan.route, plan.reason, plan)


def record(name: str, decision: Decision) -> None:
    """Count a call, unless it is part of a fused call that is being recorded."""
    for tally in () if recording.THREAD.recorder else tuple(tallies):
        tally.calls[name, decision.route, decision.reason] += 1
