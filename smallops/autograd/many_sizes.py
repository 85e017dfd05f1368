"""Backward plans that serve a segment at many sizes."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from smallops.autograd import capturing, cpp
from smallops.autograd.cpp import Node
from smallops.autograd.segments import MAX_PLANS, NO_PLAN, PlanningHandle, Plans
from smallops.autograd.wiring import Gradients, Wiring
from smallops.capture.arguments import Arguments
from smallops.capture.transcript import Transcript
from smallops.dispatch.function import AS_WRITTEN, Handle
from smallops.dispatch.patterns import Pattern
from smallops.dispatch.signature import layout_indices
from smallops.dispatch.sizes import Domain, Table
from smallops.native.abi.plan import FIRST_ARGUMENT, Frame

_MAX_FAILURES = 3
_MAX_COINCIDENCES = 8


class Advance(enum.Enum):
    """What a call has done towards a plan."""

    NOTED = enum.auto()
    RECORDED = enum.auto()


@dataclasses.dataclass
class _Call:
    """The latest call of one kind that had no plan, and its pattern and transcript if it was recorded."""

    size: int
    signature: list[int]
    pattern: Pattern | None = None
    transcript: Transcript | None = None


class ManySizeSegment(Plans):
    """The plans of a segment, each of which serves a range of sizes.

    Their first argument is a tensor whose length is the size, since the other arguments need not show it.
    Calls whose signatures differ only in layouts are of one *kind*. A kind gets its plan at its third size: two sizes
    show how the signature follows the size, and two recordings at different sizes must agree.
    """

    def __init__(self, values: range, known: Sequence[Table], sizes: Pattern | None = None) -> None:
        """`known` has the tables of the sizes known to occur in the nodes. `sizes` is the pattern of those in a key."""
        super().__init__()
        self.values = values
        self.known = known
        self._sizes = sizes
        self._latest: dict[tuple[int, ...], _Call] = {}
        self._failures = self._coincidences = 0

    @property
    def has_given_up(self) -> bool:
        has_failed = self._failures >= _MAX_FAILURES or self._coincidences >= _MAX_COINCIDENCES
        return has_failed or len(self.plans) >= MAX_PLANS

    def replay_at(self, size: int) -> Callable[..., Gradients | None]:
        return functools.partial(self.quiet, _of_length(size))

    def advance(self, size: int, wiring: Wiring, nodes: Sequence[Node], args: Iterable[Any]) -> Advance | None:
        """Note or record a call that no plan fits. Return None if it brings a plan no nearer."""
        outcome = None if self.has_given_up else PlanningHandle(self, wiring, nodes)(_of_length(size), *args)
        return outcome if isinstance(outcome, Advance) else None

    def on_miss(self, frame: Frame, caller: Handle) -> object:
        return self._advance(caller, Arguments(frame)) if isinstance(caller, PlanningHandle) else AS_WRITTEN

    def _advance(self, handle: PlanningHandle, arguments: Arguments) -> Advance | None:
        signature = arguments.signature
        size = len(arguments.tensors[FIRST_ARGUMENT])
        kind = tuple(signature[: layout_indices(signature)[FIRST_ARGUMENT].start])
        earlier = self._latest.get(kind)
        now = _Call(size, signature)
        if earlier and earlier.size == size:
            return None
        self._latest[kind] = now
        if not earlier:
            return Advance.NOTED
        is_confirming = earlier.pattern is not None and earlier.pattern.fits(size, signature)
        samples = {earlier.size: earlier.signature, size: signature}
        pattern = earlier.pattern if is_confirming else Pattern.through(self.values, self.known, samples)
        self._failures += pattern is None or (earlier.pattern is not None and not is_confirming)
        if not pattern:
            return Advance.NOTED
        now.pattern = pattern
        cpp.in_clean_thread(lambda: self._record(handle, arguments, now, earlier if is_confirming else None))
        return Advance.RECORDED

    def _record(self, handle: PlanningHandle, arguments: Arguments, now: _Call, earlier: _Call | None) -> None:
        assert now.pattern
        domain = Domain(self.values, now.size)
        arguments.signature = now.pattern.within(domain)
        try:
            sizes = self._sizes.within(domain) if self._sizes else []
            recorded = capturing.record(handle.wiring, handle.nodes, arguments, sizes, skipped=1)
            now.transcript = recorded.transcript
            if not (earlier and earlier.transcript):
                return
            if earlier.transcript != now.transcript:
                self._failures += 1
                return
            domain.confirm(earlier.size)
            self.plans.insert(0, self.plan_of(recorded, arguments, domain))
            domain.is_closed = True
            now.pattern = now.transcript = None
        except capturing.CoincidenceError:
            self._coincidences += 1
        except (*NO_PLAN, TypeError):
            self._failures += 1


@functools.lru_cache(maxsize=1024)
def _of_length(size: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), dtype=torch.float32, device="cpu").expand(size)
