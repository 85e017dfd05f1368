"""The plans of one fused function."""

from smallops.capture.transcript import Transcript
from smallops.dispatch.function import Dispatcher, Handle
from smallops.dispatch.packing import Plan
from smallops.dispatch.trees import Args, Kwargs
from smallops.fusion.budget import MAX_ALIKE, MAX_RECORDINGS
from smallops.fusion.recording import recording_of, summary_of
from smallops.native.abi.function import UNTIL_EFFECTS
from smallops.system.logs import get_logger

_log = get_logger(__name__)


class Store:
    """Holds a fused function's plans, in lists that the entry reads directly.

    Attributes:
        plans: The plans that replay a call, followed by those that refuse one.
        candidates: The plans of first captures. The entry tries their guards, but never runs their steps.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._name = dispatcher.name
        self.plans: list[Plan] = []
        self.candidates: list[Plan] = []
        self._dormant: list[Plan] = []  # from before the latest restart
        self._of_candidates, self._of_dormant = (
            Handle(dispatcher, dry=UNTIL_EFFECTS, recordings=id(each)) for each in (self.candidates, self._dormant)
        )

    def fitting_candidate(self, args: Args, kwargs: Kwargs) -> Plan | None:
        """Return a candidate whose guards hold for a call. It may have branched otherwise than the call will."""
        return self._of_candidates(*args, **kwargs).plan if self.candidates else None

    def fitting_dormant(self, args: Args, kwargs: Kwargs) -> Plan | None:
        return self._of_dormant(*args, **kwargs).plan if self._dormant else None

    def alike(self, signature: list[int]) -> list[Plan]:
        return [each for each in (*self.candidates, *self.plans) if each.signature == signature]

    def take_candidates(self, signature: list[int], transcript: Transcript) -> bool:
        """Remove the candidates with a signature and a transcript, and return whether there were any."""
        count = len(self.candidates)
        self.candidates[:] = [
            each
            for each in self.candidates
            if not (each.signature == signature and (summary := summary_of(each)) and summary.transcript == transcript)
        ]
        return len(self.candidates) < count

    def keep(self, plan: Plan, as_candidate: bool = False) -> int:
        """Add a plan, and return how many others had to go."""
        if dropped := _add(self.candidates if as_candidate else self.plans, plan):
            _log.info(
                "%s: dropped %d of its recordings, since it has too many or thresholds have changed",
                self._name,
                dropped,
            )
        return dropped

    def replace_all(self, plan: Plan) -> None:
        """Replace all the plans of a signature by one."""
        self.plans[:] = [each for each in self.plans if each.signature != plan.signature]
        self.keep(plan)

    def drop_many_sizes(self, signature: list[int]) -> None:
        self.plans[:] = [each for each in self.plans if not (each.domain and each.signature == signature)]

    def restart(self) -> None:
        """Make the plans dormant, so that each has to be earned again."""
        for plan in self.plans:
            if (recording := recording_of(plan)) and not plan.domain:  # one for many sizes would wake too early
                recording.restart()
                _add(self._dormant, plan)
        self.plans.clear()
        self.candidates.clear()


def _add(plans: list[Plan], plan: Plan) -> int:
    """Add a plan, and return how many older ones had to go."""
    signature = plan.signature
    # The second word is the thresholds' epoch.
    current = [each for each in plans if each.signature[:2] == signature[:2] and each is not plan]
    spare = set(map(id, [each for each in current if each.signature == signature][MAX_ALIKE - 1 :]))
    kept = [plan, *(each for each in current if id(each) not in spare)][:MAX_RECORDINGS]
    dropped = len({id(plan), *map(id, plans)}) - len(kept)
    plans[:] = sorted(kept, key=_precedence)
    return dropped


def _precedence(plan: Plan) -> float:
    """Sort refusals last, since they guard less. Sort long paths first, since one that fails rules out most others."""
    summary = summary_of(plan)
    return -len(summary.transcript.path) if summary else 0
