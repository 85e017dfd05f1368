"""Patterns, which say how the words of a signature or of a key follow one size."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from smallops.dispatch.signature import layout_indices
from smallops.dispatch.sizes import Domain, Table


class Pattern(NamedTuple):
    """How some words follow a size: each is a plain integer, or a table with an entry for each of the `values`."""

    values: range
    words: tuple[int | Table, ...]

    @classmethod
    def through(cls, values: range, known: Sequence[Table], samples: Mapping[int, Sequence[int]]) -> "Pattern | None":
        """Guess a pattern from the words at some sizes. Each is constant, a `known` table or a multiple of the size."""
        columns = [size - values[0] for size in samples]
        words = list[int | Table]()
        for seen in zip(*samples.values(), strict=True):
            if len(set(seen)) == 1:
                words.append(seen[0])
                continue
            tables = *known, np.array(values) * min(seen[0] // values[columns[0]], 1 << 32)
            if (table := next((each for each in tables if tuple(each[columns].tolist()) == seen), None)) is None:
                return None
            words.append(table)
        return cls(values, tuple(words))

    def at(self, size: int) -> list[int]:
        return [each if isinstance(each, int) else each.item(size - self.values[0]) for each in self.words]

    def fits(self, size: int, words: Sequence[int]) -> bool:
        return size in self.values and self.at(size) == list(words)

    def within(self, domain: Domain) -> list[Any]:
        return [each if isinstance(each, int) else domain.tabulated(each) for each in self.words]


class SignaturePattern(NamedTuple):
    """The pattern of some signatures. `size_index` is the index of the word that holds the size which it follows."""

    pattern: Pattern
    size_index: int

    @classmethod
    def find(cls, signature: list[int], others: Iterable[list[int]]) -> "SignaturePattern | None":
        """Look for another signature whose layouts differ from this one's in proportion to one size.

        The least of the sizes that differ is followed, or else the least stride.
        """
        layouts = layout_indices(signature).values()
        start = min((each.start for each in layouts), default=len(signature))
        shapes = {at for indices in layouts for at in indices[::2]}
        for other in others:
            if len(other) != len(signature) or other[:start] != signature[:start] or other == signature:
                continue
            changed = [at for at in range(start, len(signature)) if signature[at] != other[at]]
            size_index = min(shapes.intersection(changed) or changed, key=lambda at: (signature[at], at))
            size = signature[size_index]
            domain = Domain.around(size, is_a_stride=size_index not in shapes)
            if domain and all(
                not signature[at] % size and signature[at] // size * other[size_index] == other[at] for at in changed
            ):
                words = (
                    domain.size.table * (word // size) if at in changed else word for at, word in enumerate(signature)
                )
                return cls(Pattern(domain.values, tuple(words)), size_index)
        return None

    def fits(self, signature: list[int]) -> bool:
        return len(signature) == len(self.pattern.words) and self.pattern.fits(signature[self.size_index], signature)

    def with_sizes(self, signature: list[int]) -> tuple[list[Any], Domain]:
        """Return a fitting signature with `Size`s for the words that vary, and the new domain of those sizes."""
        domain = Domain(self.pattern.values, signature[self.size_index])
        return self.pattern.within(domain), domain
