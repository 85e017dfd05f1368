"""Decisions: where a call went and why, in words. They are counted while a profile is open."""

import contextlib
import enum
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

from smallops.dispatch import active_recording
from smallops.dispatch.obstacles import Code
from smallops.dispatch.packing import Plan
from smallops.native.abi import tags
from smallops.native.abi.libtorch import MAX_RANK
from smallops.native.abi.plan import DECLINED
from smallops.system import tables, trust

trust.declare(__file__, trust.Trust.OPAQUE)  # it only counts for a profile

T = TypeVar("T", bound="Tally")


class Reason(enum.Enum):
    """Why a call goes to torch although no plan says so: the entry's status, and the words for it."""

    WATCHED = (
        tags.WATCHED,
        "a torch mode, a tracer, a profiler, autocast, a function transform, the flushing of denormals "
        "or another default device is active",
    )
    DEBUGGED = tags.DEBUGGED, "a debugger or another trace function is active"
    UNKNOWN_TYPE = (
        tags.UNKNOWN_TYPE,
        "an argument is of a kind that smallops leaves alone, such as a subclass or another dtype",
    )
    UNKNOWN_WORD = tags.UNKNOWN_WORD, "a keyword or an option is not one that smallops knows"
    UNUSUAL_TENSOR = tags.UNUSUAL_TENSOR, "a tensor is not a plain, dense CPU tensor"
    UNUSUAL_DTYPE = tags.UNUSUAL_DTYPE, "a tensor has a dtype for which there are no kernels"
    UNUSUAL_STORAGE = tags.UNUSUAL_STORAGE, "a tensor's storage is copy-on-write, misaligned, too short or missing"
    UNUSUAL_ARRAY = tags.UNUSUAL_ARRAY, "a NumPy array is misaligned, reversed or of a dtype without kernels"
    NEEDS_GRAD = tags.NEEDS_GRAD, "a tensor requires grad, and grad mode is on"
    FORWARD_AD = tags.FORWARD_AD, "forward-mode AD is active, and a tensor may have a tangent"
    TOO_LARGE = tags.TOO_LARGE, "a tensor is above the op's size threshold"
    TOO_MANY_DIMENSIONS = tags.TOO_MANY_DIMENSIONS, f"a tensor has more than {MAX_RANK} dimensions"
    TOO_MANY_ARGUMENTS = tags.TOO_MANY_ARGUMENTS, "the call has too many arguments"
    HUGE_INTEGER = tags.HUGE_INTEGER, "an integer does not fit in 64 bits"
    EVER_CHANGING = tags.EVER_CHANGING, "the op has met so many signatures that planning for more would not pay"
    OVERLAP = tags.OVERLAP, "the tensor that is written overlaps another argument"
    UNRECORDED = tags.UNRECORDED, "no recording fits the call"
    FROZEN = tags.FROZEN, "no plan fits the call, and smallops is frozen"
    DECLINED = DECLINED, "a value is one that torch must handle: it may be an error"

    def __init__(self, status: int, text: str) -> None:
        self.status = status
        self.text = text


_BY_STATUS = {each.status: each for each in Reason}


class RoutedOp(NamedTuple):
    op: str
    route: str
    reason: str  # why it goes to torch, if it does


@runtime_checkable
class Described(Protocol):
    """What a `Decision` asks of the recording behind a fused function's plan."""

    def routes(self) -> tuple[RoutedOp, ...]: ...
    def listing(self) -> str: ...


@dataclass(frozen=True)
class Decision:
    """Where a call goes, and why. `reason` is for people. If a fused function runs as written, `code` says why."""

    route: str
    reason: str
    plan: Plan | None = field(default=None, compare=False, repr=False)
    cause: Reason | None = field(default=None, compare=False, repr=False)
    code: Code | None = field(default=None, compare=False, repr=False)
    recordings: Mapping[str, int] = field(default_factory=dict, compare=False, repr=False)  # counts, by reason

    @classmethod
    def refusal(cls, cause: Reason, plan: Plan | None = None) -> "Decision":
        return cls("torch", cause.text, plan, cause)

    @property
    def steps(self) -> tuple[RoutedOp, ...]:
        """For a fused function, each op that it makes and where that runs."""
        return self._recording.routes() if self._recording else ()

    def listing(self) -> str:
        """For a fused function, its graph and the steps of its plan. The form may change."""
        return self._recording.listing() if self._recording else str(self)

    def __str__(self) -> str:
        lines = (f"  {step.route:5}  {step.op}" + f": {step.reason}" * bool(step.reason) for step in self.steps)
        in_torch = Counter((step.op, step.reason) for step in self.steps if step.route == "torch")
        summary = [f"  torch makes {count} x {op}: {reason}" for (op, reason), count in in_torch.most_common()]
        summary += (f"  recorded {count} x: {reason}" for reason, count in self.recordings.items())
        return "\n".join([f"{self.route}: {self.reason}", *summary, *["steps:"] * bool(summary and self.steps), *lines])

    def _repr_html_(self) -> str:
        recorded = [(f"recorded {count} x", "", reason) for reason, count in self.recordings.items()]
        return tables.as_html(RoutedOp._fields, [("the call", self.route, self.reason), *recorded, *self.steps])

    @property
    def _recording(self) -> Described | None:
        return self.plan.recording if self.plan and isinstance(self.plan.recording, Described) else None


class Tally:
    """The counts of calls behind a profile."""

    def __init__(self) -> None:
        self.calls: Counter[tuple[str, str, str]] = Counter()  # by op, route and reason

    def count(self, name: str, decision: Decision) -> None:
        self.calls[name, decision.route, decision.reason] += 1


tallies: list[Tally] = []  # one for each open profile; the entry reports while there are any


@contextlib.contextmanager
def counted_in(tally: T) -> Iterator[T]:
    tallies.append(tally)
    try:
        yield tally
    finally:
        tallies.remove(tally)


def decide(plan: Plan | None, status: int) -> Decision:
    if plan and plan.route == "cuda" and status == DECLINED:
        return Decision("torch", "the GPU did not take it: it is full, TF32 is allowed, or the call is an error", plan)
    if plan is None or (status in _BY_STATUS and plan.route != "torch"):
        return Decision.refusal(_BY_STATUS[status], plan)
    return Decision(plan.route, plan.reason, plan, code=plan.code)


def record(name: str, decision: Decision) -> None:
    """Count a call, unless it is part of a fused call that is being recorded."""
    if active_recording.THREAD.is_counted and not active_recording.THREAD.recorder:
        for tally in tuple(tallies):
            tally.count(name, decision)
