"""A stretch of an autograd graph that may recur, and its plans."""

from collections.abc import Sequence
from typing import Any

from smallops.dispatch.function import AS_WRITTEN, UNLIMITED, Dispatcher, Handle, settings_for_plans
from smallops.dispatch.packing import Plan, pack
from smallops.dispatch.values import is_plain
from smallops.engine import recording
from smallops.engine.wiring import Gradients, Wiring, call_node, is_opaque
from smallops.fusion.autograd import plan_for
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.errors import UnrecordableError
from smallops.native.abi.plan import Frame
from smallops.native.interruptions import collector_paused

_MAX_SEGMENTS, _MAX_PLANS = 4096, 8
_MIN_PATIENCE, _MAX_PATIENCE = 12, 200  # a plan costs about as much as a hundred passes save


class UnusualGradientError(Exception):
    """One that is sparse, say. The pass starts again in torch."""


class Segment:
    """Its `replay` takes gradients and then saved values. It returns gradients, or None if no plan fits.

    Attributes:
        wait: How many more times torch's nodes are to run before a plan is made.
    """

    __slots__ = ("_dispatcher", "_key", "_wiring", "has_plan", "replay", "wait")

    def __init__(self, key: bytes, patience: int) -> None:
        self._key, self.has_plan, self.wait = key, False, UNLIMITED if is_opaque(key) else patience
        self.replay: Any = _no_result
        self._wiring: Wiring | None = None
        self._dispatcher: _SegmentDispatcher | None = None

    def in_torch(self, nodes: Sequence[Any], args: Sequence[Any]) -> Gradients:
        wiring = self._wiring = self._wiring or Wiring(self._key, nodes)
        results = wiring.pull_back(nodes, args, call_node)
        if not all(each is None or is_plain(each) for each in results):
            raise UnusualGradientError
        return results

    def make_plan(self, nodes: Sequence[Any], args: Sequence[Any]) -> None:
        """Call it after `in_torch`, which has shown that the nodes raise no error."""
        assert self._wiring
        dispatcher = self._dispatcher = self._dispatcher or _SegmentDispatcher(self._wiring)
        self.wait = UNLIMITED
        dispatcher.learn(nodes, args)
        self.has_plan = any(plan.route != "torch" for plan in dispatcher.plans)
        self.replay, self.wait = dispatcher.quiet, _MIN_PATIENCE << 2 * len(dispatcher.plans)


class Segments(dict[bytes, Segment]):
    """The more plans there have been, the more often a new segment must come to get one."""

    plans_made = 0

    def __missing__(self, key: bytes) -> Segment:
        if len(self) >= _MAX_SEGMENTS:
            self.forget()
        return self.setdefault(key, Segment(key, min(_MIN_PATIENCE + self.plans_made // 2, _MAX_PATIENCE)))

    def forget(self) -> None:
        """Keep the latest of those that have plans."""
        kept = [item for item in self.items() if item[1].has_plan][-_MAX_SEGMENTS // 2 :]
        self.clear()
        self.update(kept)


class _SegmentDispatcher(Dispatcher):
    def __init__(self, wiring: Wiring) -> None:
        super().__init__(None, "backward", _no_result)
        self.plans: list[Plan] = []
        self._wiring, self._learning = wiring, Handle(self)
        self._nodes: Sequence[Any] = ()

    def settings(self) -> dict[str, int]:
        return settings_for_plans(self.plans)

    def learn(self, nodes: Sequence[Any], args: Sequence[Any]) -> None:
        self._nodes = nodes
        try:
            self._learning(*args)
        finally:
            self._nodes = ()

    def on_miss(self, frame: Frame, caller: Handle) -> object:
        if caller is self._learning:
            arguments = Arguments(frame)
            try:
                with collector_paused():  # or what a finalizer does would be recorded too
                    graph = recording.record(self._wiring, self._nodes, arguments)
                plan = plan_for(graph, arguments, self)
            except UnrecordableError as error:
                plan = pack(None, arguments.signature, "torch", str(error))
            self.plans[:] = plan, *self.plans[: _MAX_PLANS - 1]
        return AS_WRITTEN


def _no_result(*_: object) -> None:
    return None
