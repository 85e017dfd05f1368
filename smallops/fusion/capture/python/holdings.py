"""What a recording notes of the objects that it finds, so that afterwards it need not keep them alive."""

import gc
import operator
import types
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.fusion.capture.python.objects import PLAIN_ATOMS
from smallops.fusion.graph.references import Reference

_MAX_SEARCHED = 20_000  # objects
_NOTICED = (torch.nn.Module, torch.Tensor, np.ndarray, np.void, torch.Generator)
_WRAPPERS = (slice, operator.itemgetter, operator.methodcaller, types.MethodWrapperType, Iterator)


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
        self._is_refused = False

    def refer(self, item: object) -> Reference:
        if id(item) not in self.references:
            self.references[id(item)] = Reference(item, self._source_of(item))
        return self.references[id(item)]

    def keep(self, item: object) -> None:
        """Note that the graph has this very object in it, as it has the keys of dicts."""
        self.check([item])
        self.fixed[id(item)] = item

    def let_go(self) -> None:
        """Empty the references for which no table is in use. A graph has cycles, so it outlasts the call."""
        for reference in self.references.values():
            if self._is_refused or not reference.cell:
                reference.get = lambda: None

    def check(self, kept: list[object]) -> None:
        """Raise `UnrecordableError` if the program could tell that a recording keeps some objects alive."""
        if name := self._what_would_stay_alive(kept):
            self._is_refused = True
            raise UnrecordableError(Code.KEEPS_ALIVE, f"a recording of it would keep {name} alive")

    def _what_would_stay_alive(self, kept: list[object]) -> str | None:
        """Name a module, a tensor, an array or a generator that the kept objects lead to, if there is one."""
        found, seen = [each for each in kept if type(each) not in PLAIN_ATOMS], set[int]()
        for item in found:  # it grows meanwhile
            if issubclass(type(item), _NOTICED) or _may_gain_anything(item):
                source, kind = self._source_of(item), f"a {type(item).__name__}"
                return kind if source == kind else f"`{source}`"
            if len(seen) > _MAX_SEARCHED:
                return "thousands of objects"
            if id(item) not in seen:
                seen.add(id(item))
                found += [each for each in _held_by(item) if type(each) not in PLAIN_ATOMS]
        return None


def _may_gain_anything(item: object) -> bool:
    """Return whether the program could later put a tensor where a kept object would keep it."""
    if not issubclass(type(item), _WRAPPERS):
        return issubclass(type(item), BaseException)
    parts = gc.get_referents(item)
    for part in parts:  # it grows meanwhile
        if type(part) is tuple or (type(part) is dict and type(item) is operator.methodcaller):  # its own keywords
            parts += gc.get_referents(part)
        elif type(part) not in (*PLAIN_ATOMS, object) and not callable(part):
            return True
    return False


def _held_by(item: object) -> Iterable[object]:
    """Classes and Python's modules outlive any recording, so what they hold does not count."""
    is_globals = type(item) is dict and ("__builtins__" in item or "__spec__" in item)
    return () if is_globals or issubclass(type(item), type | types.ModuleType) else gc.get_referents(item)
