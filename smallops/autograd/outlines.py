"""Finds the stretches of autograd's graphs that differ in one size, so that they can share a plan."""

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
_MAX_SEGMENTS = 16


def split_key(key: bytes) -> tuple[bytes, Sizes]:
    """Return a key's outline and its sizes."""
    words = memoryview(key).cast("q")
    start = len(words) - 1 - words[-1]
    return key[: start * WORD], tuple(words[start:-1])


class Kin(NamedTuple):
    """Some stretches of one outline. `place` is where their sizes have the one that the others follow."""

    place: int
    pattern: Pattern
    segment: ManySizeSegment


class Outline:
    """The stretches whose keys are the same but for their sizes.

    Attributes:
        wait: How many more of them are to run without a plan before the next step towards one that they share.
    """

    def __init__(self, patience: int) -> None:
        self.wait = self._pause = patience
        self.has_plans = False
        self._latest: Sizes = ()
        self._seen = collections.deque[Sizes](maxlen=_MAX_SEEN)
        self._kin: list[Kin] = []

    def is_due(self, sizes: Sizes) -> bool:
        """Each step needs another size than the one before."""
        return self.wait <= 0 and len(self._seen) >= SIZES_TO_GENERALIZE and sizes is not self._latest

    def meet(self, sizes: Sizes) -> None:
        self._seen.append(sizes)

    def learn(self, sizes: Sizes, wiring: Wiring, nodes: Sequence[Node], args: Sequence[Any]) -> bool:
        """Take a step towards a plan for a stretch and its kin. Return whether that took a recording."""
        kin = self.kin_of(sizes) or self._find_kin(sizes, nodes)
        step = kin.segment.learn(sizes[kin.place], wiring, nodes, args) if kin else None
        self.has_plans |= bool(kin and kin.segment.plans)
        self.wait = self._pause = 0 if step else 2 * self._pause + 1
        self._latest = sizes
        return step is Advance.RECORDED

    def kin_of(self, sizes: Sizes) -> Kin | None:
        return next((each for each in self._kin if each.pattern.fits(sizes[each.place], sizes)), None)

    def _find_kin(self, sizes: Sizes, nodes: Sequence[Node]) -> Kin | None:
        """Look for enough others that differ from a stretch in the same places, and in step with one size."""
        by_places = collections.defaultdict[Sizes, list[Sizes]](list)
        for other in self._seen if len(self._kin) < _MAX_SEGMENTS else ():
            by_places[tuple(at for at, size in enumerate(sizes) if size != other[at])].append(other)
        regions = [each.region for each in nodes if type(each) is FusedBackward]
        followed = {each.size: each.general for each in regions if each.general}
        for places, others in sorted(by_places.items(), key=lambda item: -len(item[1])):
            if not places:
                continue
            place = min([at for at in places if sizes[at] in followed] or places, key=sizes.__getitem__)
            if not (values := followed.get(sizes[place]) or Domain.around(sizes[place])):
                continue
            known = values.known if isinstance(values, ManySizeSegment) else ()
            samples = {each[place]: each for each in (*others, sizes) if each[place] in values.values}
            pattern = len(samples) >= SIZES_TO_GENERALIZE and Pattern.through(values.values, known, samples)
            if pattern and pattern.fits(sizes[place], sizes):
                self._kin.append(Kin(place, pattern, ManySizeSegment(values.values, known, pattern)))
                return self._kin[-1]
        return None
