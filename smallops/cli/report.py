"""The report that `smallops run --profile` prints at exit: the routes of all calls, and which stayed slow."""

import atexit
import contextlib
import multiprocessing
import os
import sys
from collections import Counter
from collections.abc import Iterator

from smallops.dispatch.decisions import Decision, Reason, tallies
from smallops.dispatch.diagnostics import Profile
from smallops.observer.libraries import is_library
from smallops.patching.switch import SWITCH

_MAX_ENTRIES = 5
_OPS_PER_PASS = 50  # about how many calls take as long as a backward pass

_ADVICE = {
    Reason.NEEDS_GRAD: "If they need no gradient, use `torch.no_grad()`. If they do, move them into a function with "
    "`@smallops.fuse`, or into a method of a module.",
    Reason.WATCHED: "Leave that mode out of the loop if you can.",
    Reason.TOO_LARGE: "That is arithmetic, not overhead. `smallops tune` may move the threshold.",
    Reason.UNRECORDED: "Keep the shapes of its arguments and the module's attributes the same from call to call.",
    Reason.UNKNOWN_TYPE: "Give them plain tensors and numbers.",
    Reason.UNUSUAL_DTYPE: "Use float32, float64, int64, int32, uint8 or bool.",
    Reason.UNUSUAL_TENSOR: "Tiny work is quickest on the CPU.",
}
_FOR_BACKWARD = "Avoid that, or put `@smallops.fuse` on the whole training step."
_OTHERWISE = "Within a function with `@smallops.fuse`, the ops around them would still be fast."

Location = tuple[str, int, str]  # a function's file, first line and name


class Report(Profile):
    """A profile that also notes where the slow calls were made."""

    def __init__(self) -> None:
        super().__init__()
        self._slow: dict[tuple[Location, str, str], Counter[str]] = {}  # each op's calls, by caller, reason and advice

    def count(self, name: str, decision: Decision) -> None:
        super().count(name, decision)
        if decision.route == "torch":
            advice = _FOR_BACKWARD if name == "backward" else _ADVICE.get(decision.cause or Reason.DECLINED, _OTHERWISE)
            self._slow.setdefault((_caller(), decision.reason, advice), Counter())[name] += 1

    def __str__(self) -> str:
        total = self.routes.total()
        summary = f"smallops: {total - self.routes['torch']:,} of the {total:,} calls that it saw went fast."
        return "\n".join([summary, super().__str__(), *self._ranking(), *_declined()])

    def _ranking(self) -> Iterator[str]:
        ranked = sorted(self._slow.items(), key=lambda item: -item[1].total() - _OPS_PER_PASS * item[1]["backward"])
        if ranked:
            yield "\nWhat stayed slow, the most first:"
        for rank, (((file, line, function), reason, advice), calls) in enumerate(ranked[:_MAX_ENTRIES], 1):
            names = ", ".join(name for name, _ in calls.most_common(3)) + " and others" * (len(calls) > 3)
            yield f"{rank}. {calls.total():,} x {names}, in {function} ({os.path.basename(file)}, line {line})"
            yield f"   Why: {reason}.\n   {advice}"


def print_at_exit() -> None:
    """Count all calls from now on. A process that `fork` or `multiprocessing` makes prints nothing."""
    tallies.append(report := Report())
    process = os.getpid()

    @atexit.register
    def _print() -> None:
        tallies.remove(report)
        if process == os.getpid() and not multiprocessing.parent_process():
            with contextlib.suppress(ValueError, OSError):  # the program may have closed it
                sys.stdout.flush()
            print(f"\n{report}", file=sys.stderr)


def _declined() -> Iterator[str]:
    if declined := list(SWITCH.hook_table.declined.items()):
        yield "\nMethods that are called often, but were not recorded:"
    for name, (_, reason, source, _) in declined[:_MAX_ENTRIES]:
        yield f"   {name}: {reason}" + (f" ({os.path.basename(source[0])}, line {source[1]})" if source else "")


def _caller() -> Location:
    """Return the innermost function that is not torch's, smallops' or Python's."""
    frame = sys._getframe(1)
    while frame.f_back and is_library(frame.f_code):
        frame = frame.f_back
    code = frame.f_code
    return code.co_filename, frame.f_lineno if code.co_name == "<module>" else code.co_firstlineno, code.co_qualname
