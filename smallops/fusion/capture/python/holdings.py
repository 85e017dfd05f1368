"""What a recording notes of the objects that it finds, so that afterwards it need not keep them alive."""

from collections.abc import Callable

from smallops.fusion.graph.references import Reference


class Holdings:
    """A `Table` is made from this.

    Attributes:
        references: By id, the one to each object that has any.
        owners: By id, what some objects are part of for life.
        fixed: By id, those for which no other will do, since the call comes to them unguarded or takes their `id`.
        compared: By id, those whose identity it has compared with that of others.
    """

    def __init__(self, source_of: Callable[[object], str]) -> None:
        self._source_of = source_of
        self.references: dict[int, Reference] = {}
        self.owners: dict[int, object] = {}
        self.fixed: dict[int, object] = {}
        self.compared: dict[int, object] = {}

    def refer(self, item: object) -> Reference:
        if id(item) not in self.references:
            self.references[id(item)] = Reference(item, self._source_of(item))
        return self.references[id(item)]
