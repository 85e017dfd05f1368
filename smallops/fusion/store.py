"""The plans of one fused function."""

from smallops.capture.transcript import Transcript
from smallops.dispatch.function import Dispatcher, Handle
from smallops.dispatch.packing import Plan
from smallops.dispatch.trees import Args, Kwargs
from smallops.fusion.budget import MAX_ALIKE, MAX_RECORDINGS
from smallops.fusion.recording import recording_of, summary_of
from smallops.native.abi.function import UNTIL_EFFECTS


class Store:
    """The entry reads these lists in place.

    Attributes:
        plans: Those that replay a call, and then those that refuse it.
        candidates: Those that have had one run. The entry tries their guards, but never runs their steps.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.plans: list[Plan] = []
        self.candidates: list[Plan] = []
        self._dormant: list[Plan] = []  # from before the latest restart
        self._of_candidates, self._of_dormant = (
            Handle(dispatcher, dry=UNTIL_EFFECTS, recordings=id(each)) for each in (self.candidates, self._dormant)
        )

    def fitting_candidate(self, args: Args, kwargs: Kwargs) -> Plan | None:
        """Return one whose guards hold. It may be for another path."""
        return self._of_candidates(*args, **kwargs).plan if self.candidates else None

    def fitting_dormant(self, args: Args, kwargs: Kwargs) -> Plan | None:
        return self._of_dormant(*args, **kwargs).plan if self._dormant else None

    def alike(self, signature: list[int]) -> list[Plan]:
        return [each for each in (*self.candidates, *self.plans) if each.signature == signature]

    def take_candidates(self, signature: list[int], transcript: Transcript) -> bool:
        """Remove those that did just the same, and return whether there were any."""
        count = len(self.candidates)
        self.candidates[:] = [
            each
            for each in self.candidates
            if not (each.signature == signature and (draft := summary_of(each)) and draft.transcript == transcript)
        ]
        return len(self.candidates) < count

    def keep(self, plan: Plan, as_candidate: bool = False) -> None:
        _add(self.candidates if as_candidate else self.plans, plan)

    def replace_all(self, plan: Plan) -> None:
        """Have a plan take the place of all of its signature."""
        self.plans[:] = [each for each in self.plans if each.signature != plan.signature]
        self.keep(plan)

    def drop_general(self, signature: list[int]) -> None:
        self.plans[:] = [each for each in self.plans if not (each.domain and each.signature == signature)]

    def restart(self) -> None:
        """Have every plan be earned again."""
        for plan in self.plans:
            if (recording := recording_of(plan)) and not plan.domain:  # which would be found at other calls
                recording.restart()
                _add(self._dormant, plan)
        self.plans.clear()
        self.candidates.clear()


def _add(plans: list[Plan], plan: Plan) -> None:
    signature = plan.signature
    # The second word is the thresholds' epoch.
    current = [each for each in plans if each.signature[:2] == signature[:2] and each is not plan]
    spare = set(map(id, [each for each in current if each.signature == signature][MAX_ALIKE - 1 :]))
    kept = [plan, *(each for each in current if id(each) not in spare)][:MAX_RECORDINGS]
    plans[:] = sorted(kept, key=_precedence)


def _precedence(plan: Plan) -> float:
    """A refusal guards less, so it would shadow the others. A long path tells which way all its branches went."""
    draft = summary_of(plan)
    return -len(draft.transcript.path) if draft else 0
