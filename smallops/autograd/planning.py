"""Decides which segments get plans, and whether a pass has enough plans to be faster than in torch's engine."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from smallops.autograd import cpp
from smallops.autograd.aliasing import Aliases, Held, aliases_among
from smallops.autograd.cpp import Node
from smallops.autograd.functions import Contents
from smallops.autograd.fused_nodes import FusedBackward
from smallops.autograd.outlines import Outline, Sizes, split_key
from smallops.autograd.rehearsing import calls_python
from smallops.autograd.segments import Plans, Segment
from smallops.autograd.wiring import Gradients, Wiring, call_node, flags_of
from smallops.dispatch import allowance
from smallops.dispatch.freezing import is_frozen
from smallops.dispatch.function import UNLIMITED
from smallops.dispatch.values import UnsupportedError, is_plain
from smallops.native.runtime.autograd.walk import CALLS_PYTHON, IS_FUNCTION, IS_OPAQUE

_MAX_SEGMENTS = 4096
_SPENT_PER_PATIENCE = 8_000_000  # nanoseconds
_WAIT_FOR_SHARED_PLAN = 200  # how much longer a segment waits for a plan of its own, if its group may get one
_RESERVE = allowance.START // 3  # for recordings of modules, which replace the nodes that plans would be for
_OPS_PER_NODE = 2
_INSTRUCTIONS_PER_NODE = 50  # if some are written in Python
_LATEST_WEIGHT = 1 / 32  # the weight of the latest call in a hit rate

# The microseconds that are saved or lost, compared with torch's engine.
_SAVED_BY_NODE = 2
_SAVED_BY_FUSED = 12
_SAVED_BY_FUNCTION = 10
_SAVED_BY_NOT_EXPANDING = 1000
_LOST_BY_NODE = 4  # if it has no plan
_LOST_BY_SEGMENT = 3
_ELEMENTS_PER_MICROSECOND = 4000  # torch's engine adds gradients in place, where `_node_by_node` makes new tensors

# A segment as the walk gives it: its key, its nodes, their saved values, and the ports that it takes and gives.
Walked = tuple[bytes, tuple[Node, ...], tuple[Any, ...], tuple[int, ...], tuple[int, ...]]


class SegmentState:
    """What is known of the segments that have one key.

    Attributes:
        replay: Takes a segment's arguments, and returns its gradients, or None if no plan fits.
        aliases: Those that torch's nodes have made, in its calls or in the recordings of its plans.
        hit_rate: About what share of the latest calls a plan has fitted.
        wait: How many more times torch's nodes are to run before a plan is made, besides the planner's patience.
    """

    calls_python = False
    obstacle = ""

    __slots__ = (
        "_adopts",
        "_key",
        "_outline",
        "_sizes",
        "_stakes",
        "_wiring",
        "aliases",
        "hit_rate",
        "replay",
        "segment",
        "wait",
    )

    def __init__(self, key: bytes, segment: Segment | None, outline: Outline, sizes: Sizes) -> None:
        self._key = key
        self._outline = outline
        self._sizes = sizes
        self._wiring = segment.wiring if segment else None
        self._stakes: tuple[int, int] | None = None  # what a plan saves, and what is lost without one
        self._adopts = True  # whether it will take its group's plan; False once it has been given any
        self.segment = segment
        self.aliases = Aliases()
        self.hit_rate = 0.0
        self.replay: Callable[..., Gradients | None] = lambda *_: None
        self.wait = UNLIMITED
        if not flags_of(key) & IS_OPAQUE:
            group = outline.group_of(sizes)
            self.wait = _WAIT_FOR_SHARED_PLAN if group and not group.segment.has_given_up else 0
            outline.note_sizes(sizes)
        self.adopt_shared_plan()

    def is_due(self, patience: int, can_pay: bool) -> bool:
        return can_pay and (self.wait + patience <= 0 or (self._outline.is_due(self._sizes) and self.hit_rate < 1))

    def count_without_plan(self, times: int) -> None:
        self.wait -= times
        self._outline.wait -= times

    def note_hit(self) -> None:
        self.hit_rate = min(self.hit_rate * (1 - _LATEST_WEIGHT) + 1.01 * _LATEST_WEIGHT, 1)  # so that it can reach 1

    def adopt_shared_plan(self) -> None:
        if self._adopts and self._outline.has_plans:
            group = self._outline.group_of(self._sizes)
            if group and group.segment.plans:
                self._adopts = False
                self.replay = group.segment.replay_at(self._sizes[group.size_index])
                self._share_aliases(group.segment)
                self.hit_rate = 1.0

    def _share_aliases(self, plans: Plans) -> None:
        plans.aliases.add_all(self.aliases)
        self.aliases = plans.aliases

    def gain(self, nodes: Sequence[Node]) -> float:
        """Return roughly how many microseconds are saved by not leaving the nodes to torch's engine."""
        if self._stakes is None:
            fused = sum(type(each) is FusedBackward for each in nodes)
            forms = (cpp.form_at(edge) for node in nodes for edge in cpp.edges_of(node) if edge[0] is not None)
            adding = sum(math.prod(each.shape) for each in forms) // _ELEMENTS_PER_MICROSECOND
            others = len(nodes) - fused
            self._stakes = _SAVED_BY_FUSED * fused + _SAVED_BY_NODE * others, _LOST_BY_NODE * others + adding
        saving, loss = self._stakes
        return saving * self.hit_rate - loss * (1 - self.hit_rate) - _LOST_BY_SEGMENT

    def can_run(self, is_due: Callable[["SegmentState"], bool]) -> bool:
        """Return whether the engine is likely to get the segment's gradients, by a plan or without."""
        return True

    def on_miss(self, nodes: Sequence[Node], args: Sequence[Any], try_to_plan: Callable[[], None]) -> Gradients:
        """Return the gradients for arguments that no plan fits."""
        results = self._node_by_node(nodes, args)
        try_to_plan()
        return results

    def _node_by_node(self, nodes: Sequence[Node], args: Sequence[Any]) -> Gradients:
        self._wiring = self._wiring or Wiring.of_key(self._key, nodes)
        held = Held()
        results = self._wiring.pull_back(nodes, args, functools.partial(_call, held))
        if not all(each is None or is_plain(each) for each in results):
            raise UnsupportedError("a gradient is not plain and dense")  # the pass starts again in torch
        self.aliases.add_all(aliases_among(args[: len(self._wiring.taken)], results, held))
        return results

    def plan(self, nodes: Sequence[Node], args: Sequence[Any], min_patience: int) -> bool:
        """Work towards a shared plan if that is due, or else make a plan. Return whether that took a recording.

        Call it once the nodes have run without an error.
        """
        assert self._wiring
        if self._outline.is_due(self._sizes):
            has_recorded = self._outline.advance(self._sizes, self._wiring, nodes, args)
            self.adopt_shared_plan()
            return has_recorded
        self._adopts = False
        segment = self.segment = self.segment or Segment(self._wiring)
        self._share_aliases(segment)
        self.wait = UNLIMITED  # in case planning raises an error
        segment.add_plan(nodes, args)
        self.hit_rate = 1.0 if segment.reason else 0.0
        self.replay = segment.quiet
        self.wait = min_patience << 2 * len(segment.plans)
        return True


class PythonState(SegmentState):
    """The state of a node that would run the program's Python. That could do anything, so only a plan may stand for it.

    Attributes:
        obstacle: Why the latest try gave no plan, or nothing.
    """

    calls_python = True

    __slots__ = ("_is_function", "_tries", "obstacle")

    def __init__(self, key: bytes, segment: Segment | None, outline: Outline, sizes: Sizes) -> None:
        super().__init__(key, segment, outline, sizes)
        self._is_function = bool(flags_of(key) & IS_FUNCTION)
        self._tries = self.wait = 0
        self.obstacle = ""

    def is_due(self, patience: int, can_pay: bool) -> bool:
        """A fused node cannot wait, since it would expand meanwhile. Its recording has paid for a plan."""
        return super().is_due(patience, can_pay) if self._is_function else self.wait <= 0

    def gain(self, nodes: Sequence[Node]) -> float:
        return _SAVED_BY_FUNCTION if self._is_function else _SAVED_BY_NOT_EXPANDING

    def can_run(self, is_due: Callable[[SegmentState], bool]) -> bool:
        return self.hit_rate > 1 / 2 or is_due(self)

    def on_miss(self, nodes: Sequence[Node], args: Sequence[Any], try_to_plan: Callable[[], None]) -> Gradients:
        try_to_plan()
        if (results := self.replay(*args)) is None:
            self.obstacle = self.obstacle or "none fits what it is given, or what it reads"
            raise UnsupportedError(self.obstacle)  # the pass starts again in torch
        return results

    def plan(self, nodes: Sequence[Node], args: Sequence[Any], min_patience: int) -> bool:
        segment = self.segment = self.segment or Segment(Wiring.of_key(self._key, nodes))
        self._share_aliases(segment)
        self.wait = 8 * (8**self._tries - 1)  # the second plan can follow a number that has changed since the first
        self._tries += 1
        if self._is_function:
            self.replay = lambda *args: segment.quiet(*args[:-1], Contents.of(args[-1]))
            args = *args[:-1], Contents.of(args[-1])
        else:
            self.replay = segment.quiet
        segment.add_plan(nodes, args)
        latest = segment.plans[0] if segment.plans else None
        self.hit_rate = float(latest is not None and latest.route != "torch")
        self.obstacle = latest.reason if latest and not self.hit_rate else ""
        return True


class Planner(dict[bytes, SegmentState]):
    """The state of each segment, by its key.

    A segment gets a plan once it has come `_patience` times without one. That grows with the cost of the plans so far.
    """

    def __init__(self, dormant: dict[bytes, Segment], is_asked: bool, min_patience: int, max_patience: int) -> None:
        for each in dormant.values():
            each.restart()
        self._dormant = dormant
        self._is_asked = is_asked
        self._patience = self._min_patience = min_patience
        self._max_patience = max_patience
        self.spent = 0
        self._outlines: dict[bytes, Outline] = {}

    def __missing__(self, key: bytes) -> SegmentState:
        if len(self) >= _MAX_SEGMENTS:  # keep the latest of those that have plans
            planned = [(its_key, each) for its_key, each in self.items() if each.segment and each.segment.reason]
            self.clear()
            self.update(planned[-_MAX_SEGMENTS // 2 :])
            outlines = [item for item in self._outlines.items() if item[1].has_plans]
            self._outlines = dict(outlines[-_MAX_SEGMENTS // 2 :])
        words, sizes = split_key(key)
        outline = self._outlines.get(words) or self._outlines.setdefault(words, Outline(self._patience))
        make = PythonState if flags_of(key) & CALLS_PYTHON else SegmentState
        return self.setdefault(key, make(key, self._dormant.pop(key, None), outline, sizes))

    def segments(self) -> dict[bytes, Segment]:
        """Return the latest segments that have been planned, for the planner that comes after a restart."""
        found = self._dormant | {key: each.segment for key, each in self.items() if each.segment}
        return dict(list(found.items())[-_MAX_SEGMENTS // 2 :])

    def is_worth_running(self, states: list[SegmentState], segments: list[Walked], passes: int) -> bool:
        """Return whether a pass gains by its plans, or is due to get one. If not, count it as so many `passes`."""
        if all(each.hit_rate == 1 for each in states):
            return True
        for each in states:
            each.adopt_shared_plan()
        balance = sum(each.gain(walked[1]) for each, walked in zip(states, segments, strict=True))
        can_run = all(each.can_run(self._is_due) for each in states)
        if can_run and (balance >= 0 or any(map(self._is_due, states))):
            return True
        for each in states:
            each.count_without_plan(passes if each.hit_rate < 1 else 0)
        return False

    def on_miss(self, state: SegmentState, nodes: Sequence[Node], args: Sequence[Any], may_plan: bool) -> Gradients:
        """Return the gradients of a segment that no plan fits, and plan it if that is allowed and due."""
        return state.on_miss(nodes, args, lambda: self._note_miss(state, nodes, args) if may_plan else None)

    def _note_miss(self, state: SegmentState, nodes: Sequence[Node], args: Sequence[Any]) -> None:
        state.hit_rate *= 1 - _LATEST_WEIGHT
        if not self._is_due(state):
            state.count_without_plan(1)
        elif state.plan(nodes, args, self._min_patience):
            price = _price_of(nodes)
            self.spent += price
            self._patience = min(self._min_patience + self.spent // _SPENT_PER_PATIENCE, self._max_patience)
            allowance.spend(0 if self._is_asked else price)

    def _is_due(self, state: SegmentState) -> bool:
        can_pay = self._is_asked or allowance.balance() >= _RESERVE
        return state.is_due(self._patience, can_pay) and not is_frozen()


def _price_of(nodes: Sequence[Node]) -> int:
    count = sum(len(each.region.template.nodes) if type(each) is FusedBackward else 1 for each in nodes)
    work = allowance.Work(_OPS_PER_NODE * count, _INSTRUCTIONS_PER_NODE * count * calls_python(nodes[0]))
    return work.price_of_capture + work.price_of_lowering


def _call(held: Held, node: Node, gradients: Gradients, saved: list[Any]) -> Gradients:
    if type(node) is not FusedBackward:
        return held.noting(gradients, call_node(node, gradients))
    results = held.noting(gradients, node.pull_back(gradients, saved))
    held.noting(node.region.held_among(results), ())
    return results
