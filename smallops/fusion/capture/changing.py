"""Chooses the size that a recording follows, among those of its arguments and of its variables."""

from collections.abc import Hashable, Sequence
from typing import Any

from smallops.dispatch.signature import layout_places
from smallops.dispatch.sizes import Domain
from smallops.fusion.capture.python.variables import History
from smallops.fusion.capture.shapes import Part
from smallops.fusion.graph.ir import Variable


class Changing:
    """The least of the sizes and strides that have had two values is followed, and so are its multiples among them.

    Attributes:
        signature: The call's, with a `Size` for each word that follows.
        parts: By slot, each argument and variable that has any such.
        source: If a plan is to read the size from a variable, that one's slot and dimension.
    """

    def __init__(self, signature: list[int], history: History, in_arguments: bool, in_variables: bool) -> None:
        self._history, self._in_variables = history, in_variables
        self.domain: Domain | None = None
        self.signature: list[Any] = list(signature)
        self.parts: dict[int, Part] = {}
        self.source: tuple[int, int] | None = None
        places = layout_places(signature)
        changed = [
            at for its in places.values() for at in its if self._has_changed((len(signature), at), signature[at])
        ]
        if changed and in_arguments:
            self.domain = Domain.around(min(signature[at] for at in changed))
            self._follow(self.signature, changed)
            for slot, its in places.items():
                words = self.signature[its.start : its.stop]
                self._add(slot, words[::2], words[1::2])

    def note(self, variable: Variable) -> None:
        """Be told of one that holds a tensor."""
        rank, words = variable.form["rank"], [*variable.form["sizes"], *variable.form["strides"]]
        changed = [at for at, word in enumerate(words) if self._has_changed((variable.name, at), word)]
        dim = min((at for at in changed if at < rank), key=words.__getitem__, default=None)
        if not self.domain and self._in_variables and dim is not None:
            self.domain, self.source = Domain.around(words[dim]), (variable.slot, dim)
        self._follow(words, changed)
        self._add(variable.slot, words[:rank], words[rank:])

    def _has_changed(self, where: Hashable, value: int) -> bool:
        return self._history.has_changed(("size", where), value) and value > 1

    def _follow(self, words: list[Any], changed: Sequence[int]) -> None:
        if domain := self.domain:
            size = domain.values[domain.example]
            for at in (each for each in changed if not words[each] % size):
                words[at] = words[at] // size * domain.size

    def _add(self, slot: int, shape: list[Any], strides: list[Any]) -> None:
        if any(type(each) is not int for each in (*shape, *strides)):
            self.parts[slot] = Part(tuple(shape), tuple(strides), 0)
