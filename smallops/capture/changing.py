"""Chooses the size that a recording follows, among those of its arguments and of its variables."""

from collections.abc import Hashable, Sequence
from typing import Any

from smallops.capture.shapes import Part
from smallops.dispatch.signature import layout_indices
from smallops.dispatch.sizes import Domain, domain_of
from smallops.graph.ir import Variable
from smallops.observer.variables import ValueHistory


class Changing:
    """The signature's `Size`s are followed. Without any, the least size of a variable that has had two values may be.

    Attributes:
        signature: The call's, with a `Size` for each word that follows.
        parts: By slot, each argument and variable that has any such.
        source: If a plan is to read the size from a variable, that one's slot and dimension.
    """

    def __init__(self, signature: list[Any], history: ValueHistory, in_variables: bool) -> None:
        self._history = history
        self._in_variables = in_variables
        self.domain = domain_of(signature)
        self.signature = signature
        self.parts: dict[int, Part] = {}
        self.source: tuple[int, int] | None = None
        for slot, places in layout_indices(signature).items() if self.domain else ():
            layout = signature[places.start : places.stop]
            self._add(slot, layout[::2], layout[1::2])

    def note(self, variable: Variable) -> None:
        """Be told of one that holds a tensor."""
        rank = variable.form["rank"]
        words = [*variable.form["sizes"], *variable.form["strides"]]
        changed = [at for at, word in enumerate(words) if self._has_changed((variable.name, at), word)]
        dim = min((at for at in changed if at < rank), key=words.__getitem__, default=None)
        if not self.domain and self._in_variables and dim is not None:
            self.domain = Domain.around(words[dim])
            self.source = (variable.slot, dim)
        self._follow(words, changed)
        self._add(variable.slot, words[:rank], words[rank:])

    def _has_changed(self, where: Hashable, value: int) -> bool:
        return self._history.has_changed(("size", where), value) and value > 1

    def _follow(self, words: list[Any], changed: Sequence[int]) -> None:
        if domain := self.domain:
            size = domain.recorded_size
            for at in (each for each in changed if not words[each] % size):
                words[at] = words[at] // size * domain.size

    def _add(self, slot: int, shape: list[Any], strides: list[Any]) -> None:
        if any(type(each) is not int for each in (*shape, *strides)):
            self.parts[slot] = Part(tuple(shape), tuple(strides), 0)
