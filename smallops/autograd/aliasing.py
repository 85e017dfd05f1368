"""Finds the passes after which torch would leave a `.grad` sharing memory with another tensor.

torch takes a gradient for a leaf's `.grad`, without a copy, if nothing else holds that tensor object. Two views of one
gradient are two objects, so `a.view(-1) + b.view(-1)` gives `a` and `b` the same memory. Likewise the gradients of
`cat([a, b])` are parts of one storage. The engine's plans give each gradient memory of its own, so such a pass must be
torch's.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from smallops.autograd.wiring import Gradients
from smallops.graph.ir import Layout
from smallops.torch_internals import cpp_address_of

PROGRAMS = -1  # the source of memory that no `.grad` has to itself: a saved tensor's, or a part of a storage


class Alias(NamedTuple):
    """A gradient that a segment gives, and that is in the same memory as another or has overlapping elements.

    Attributes:
        index: Its index among the gradients that are taken and then those that are given.
        source: The first such index with that memory, or `PROGRAMS`.
        is_view: Whether it is another tensor object than its source.
        is_compact: Whether its elements have no gaps or overlaps. If they have, torch copies it for a `.grad`.
        is_held: Whether a later node takes it too. Then torch copies it as well.
    """

    index: int  # type: ignore[assignment]
    source: int
    is_view: bool
    is_compact: bool
    is_held: bool


class Held(dict[int, Tensor]):
    """The gradients, by id, that a node has taken since the last one that gave them."""

    def noting(self, taken: Gradients, given: Gradients) -> Gradients:
        """Note the call of a node, and return what it gave."""
        self.update((id(each), each) for each in taken if each is not None)
        for each in given:
            self.pop(id(each), None)
        return given


class Aliases(set[Alias]):
    """The aliases that torch's nodes have made in a segment, at any of the calls that were looked at."""

    has_views = False

    def add_all(self, aliases: Iterable[Alias]) -> None:
        self.update(aliases)
        self.has_views = any(each.is_view for each in self)


class _Identity(NamedTuple):
    """Stands for a gradient that a pass would have in torch."""

    memory: object
    tensor: object
    is_compact: bool = True
    is_held: bool = False


_OF_THE_PROGRAM = _Identity(object(), object())


def aliases_among(taken: Gradients, given: Gradients, held: Held, saved: Iterable[Tensor] = ()) -> list[Alias]:
    """Return the aliases among the gradients that torch's nodes have given."""
    found = []
    first_on: dict[int, tuple[int, Tensor]] = {}  # by storage
    for index, tensor in itertools.chain(zip(itertools.repeat(PROGRAMS), saved), enumerate((*taken, *given))):
        if tensor is None:
            continue
        storage = tensor.untyped_storage()
        source, first = first_on.setdefault(cpp_address_of(storage), (index, tensor))
        if index < len(taken):
            continue
        layout = Layout.of(tensor)
        is_view = first is not tensor or (source == index and 0 in layout.strides and not tensor.is_contiguous())
        if layout.nbytes < storage.nbytes():
            source, is_view = PROGRAMS, True
        if is_view or source != index or id(tensor) in held:
            found.append(Alias(index, source, is_view, layout.is_compact, id(tensor) in held))
    return found


def would_share(
    start: int, segments: Iterable[tuple[Aliases, Sequence[int], Sequence[int]]], ends: Iterable[int]
) -> bool:
    """Return whether torch could leave a `.grad` sharing memory.

    Args:
        start: The port of the program's own gradient.
        segments: For each segment, its aliases and the ports that it takes and gives.
        ends: The ports of the leaves that have no `.grad` yet.
    """
    shared: dict[int, Any] = {start: _OF_THE_PROGRAM}
    for aliases, taken, given in segments:
        known = {index: shared.pop(port) for index, port in enumerate(taken) if port in shared}
        known[PROGRAMS] = _OF_THE_PROGRAM
        for alias in sorted(aliases):
            origin = known.setdefault(alias.source, _Identity(object(), object()))
            tensor = _Identity(origin.memory, object(), alias.is_compact) if alias.is_view else origin
            known[alias.index] = tensor._replace(is_held=alias.is_held)
        shared.update((given[index - len(taken)], each) for index, each in known.items() if index >= len(taken))
    tensors = {
        _OF_THE_PROGRAM,
        *(each for each in map(shared.get, ends) if each and each.is_compact and not each.is_held),
    }
    return len({each.memory for each in tensors}) < len(tensors)
