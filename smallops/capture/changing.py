"""Chooses the size that a recording follows, among those of its arguments and of its variables."""

from collections.abc import Hashable
from typing import Any

from smallops.capture.shapes import Part
from smallops.dispatch.signature import layout_indices
from smallops.dispatch.sizes import Domain, domain_of
from smallops.graph.ir import Variable
from smallops.observer.variables import ValueHistory


class ChangingSize:
    """The size that a recording follows: the signature's, or else a variable's least size that has had two values.

    Attributes:
        signature: The call's signature, with a `Size` for each word that depends on the size.
        parts: By slot, the layout of each argument and variable that depends on the size.
        source: The slot and the dimension of the variable from which a plan reads the size, if it does.
    """

    def __init__(self, signature: list[Any], history: ValueHistory, in_variables: bool) -> None:
        self._history = history
        self._in_variables = in_variables
        self.domain = domain_of(signature)
        self.signature = signature
        self.parts: dict[int, Part] = {}
        self.source: tuple[int, int] | None = None
        for slot, indices in layout_indices(signature).items() if self.domain else ():
            layout = signature[indices.start : indices.stop]
            self._add(slot, layout[::2], layout[1::2])

    def note(self, variable: Variable) -> None:
        """Note a variable that holds a tensor. Its changed sizes and strides follow the size, if they are multiples."""
        rank = variable.form["rank"]
        words = [*variable.form["sizes"], *variable.form["strides"]]
        changed = [index for index, word in enumerate(words) if self._has_changed((variable.name, index), word)]
        dim = min((index for index in changed if index < rank), key=words.__getitem__, default=None)
        if not self.domain and self._in_variables and dim is not None:
            self.domain = Domain.around(words[dim])
            self.source = (variable.slot, dim)
        if domain := self.domain:
            for index in changed:
                if not words[index] % domain.recorded_size:
                    words[index] = words[index] // domain.recorded_size * domain.size
        self._add(variable.slot, words[:rank], words[rank:])

    def _has_changed(self, where: Hashable, value: int) -> bool:
        return self._history.has_changed(("size", where), value) and value > 1

    def _add(self, slot: int, shape: list[Any], strides: list[Any]) -> None:
        if any(type(each) is not int for each in (*shape, *strides)):
            self.parts[slot] = Part(tuple(shape), tuple(strides), 0)
