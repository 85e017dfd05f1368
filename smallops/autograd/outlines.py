"""Finds the segments that differ only by one changing size, so that they can share a plan."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from smallops.autograd.cpp import Node
from smallops.autograd.fused_nodes import FusedBackward
from smallops.autograd.many_sizes import Advance, ManySizeSegment
from smallops.autograd.wiring import Wiring
from smallops.compiler.structs import WORD
from smallops.dispatch.patterns import Pattern
from smallops.dispatch.sizes import Domain
from smallops.native.abi.function import SIZES_TO_GENERALIZE

Sizes = tuple[int, ...]

_MAX_SEEN = 64
_MAX_GROUPS = 16


def split_key(key: bytes) -> tuple[bytes, Sizes]:
    """Return a key's outline and its sizes."""
    words = memoryview(key).cast("q")
    start = len(words) - 1 - words[-1]
    return key[: start * WORD], tuple(words[start:-1])


class SizeGroup(NamedTuple):
    """The segments of one outline whose sizes all follow one changing size, and the plans that they share."""

    size_index: int  # where the changing size is among a key's sizes
    pattern: Pattern
    segment: ManySizeSegment


class Outline:
    """The segments whose keys are the same but for their sizes."""

    def __init__(self, patience: int) -> None:
        self.wait = self._pause = patience  # how many more must run without a plan before `advance` is due
        self.has_plans = False
        self._latest: Sizes = ()
        self._seen = collections.deque[Sizes](maxlen=_MAX_SEEN)
        self._groups: list[SizeGroup] = []

    def is_due(self, sizes: Sizes) -> bool:
        """Return whether to call `advance` now. That needs other sizes than the last time."""
        return self.wait <= 0 and len(self._seen) >= SIZES_TO_GENERALIZE and sizes is not self._latest

    def note_sizes(self, sizes: Sizes) -> None:
        self._seen.append(sizes)

    def advance(self, sizes: Sizes, wiring: Wiring, nodes: Sequence[Node], args: Sequence[Any]) -> bool:
        """Work towards a shared plan for a segment's group. Return whether that took a recording."""
        group = self.group_of(sizes) or self._new_group(sizes, nodes)
        outcome = group.segment.advance(sizes[group.size_index], wiring, nodes, args) if group else None
        self.has_plans |= bool(group and group.segment.plans)
        self.wait = self._pause = 0 if outcome else 2 * self._pause + 1
        self._latest = sizes
        return outcome is Advance.RECORDED

    def group_of(self, sizes: Sizes) -> SizeGroup | None:
        return next((each for each in self._groups if each.pattern.fits(sizes[each.size_index], sizes)), None)

    def _new_group(self, sizes: Sizes, nodes: Sequence[Node]) -> SizeGroup | None:
        """Make a group, if enough seen segments differ from this one at the same indices, in step with one size."""
        by_differences = collections.defaultdict[Sizes, list[Sizes]](list)
        for other in self._seen if len(self._groups) < _MAX_GROUPS else ():
            by_differences[tuple(at for at, size in enumerate(sizes) if size != other[at])].append(other)
        regions = [each.region for each in nodes if type(each) is FusedBackward]
        followed = {each.size: each.many_sizes for each in regions if each.many_sizes}
        for differences, others in sorted(by_differences.items(), key=lambda item: -len(item[1])):
            if not differences:
                continue
            index = min([at for at in differences if sizes[at] in followed] or differences, key=sizes.__getitem__)
            if not (source := followed.get(sizes[index]) or Domain.around(sizes[index])):
                continue
            known = source.known if isinstance(source, ManySizeSegment) else ()
            samples = {each[index]: each for each in (*others, sizes) if each[index] in source.values}
            pattern = len(samples) >= SIZES_TO_GENERALIZE and Pattern.through(source.values, known, samples)
            if pattern and pattern.fits(sizes[index], sizes):
                self._groups.append(SizeGroup(index, pattern, ManySizeSegment(source.values, known, pattern)))
                return self._groups[-1]
        return None
