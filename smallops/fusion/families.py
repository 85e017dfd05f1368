"""Plans for sizes that were never recorded, worked out from the recordings of three others.

One size may change, in any number of tensors and dimensions. What Python and torch's views made of it in the three runs
is done again for the new size, and has to come out as the line through those runs says.
"""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from smallops.dispatch.modes import Unwatched
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.python.facts import Fact
from smallops.fusion.capture.sizes import facts_of
from smallops.fusion.graph import interpreter
from smallops.fusion.graph.arithmetic import Arithmetic
from smallops.fusion.graph.fitting import Fit, Maker, MisfitError, Size
from smallops.fusion.graph.ir import Graph, Variable, expect
from smallops.fusion.recording import Blueprint
from smallops.native.interruptions import raise_if_from_a_signal

Sizes = tuple[int, ...]  # of all the dimensions of a call's arguments and variables

_MAX_FAMILIES, _MAX_MISFITS = 16, 3
_MIN_LOOP = 5  # a shorter one may well equal a size by chance


class Sample(NamedTuple):
    """A run that noted its facts."""

    blueprint: Blueprint
    facts: Sequence[Fact]
    sizes: Sizes
    signature: list[int]


class Family:
    """Raises `MisfitError` unless the samples differ in just one size."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        dims = list(zip(*(each.sizes for each in samples), strict=True))
        changing = [place for place, dim in enumerate(dims) if len(set(dim)) == len(samples)]
        if not changing or any(each.blueprint.draft.guards.first_broken() is not None for each in samples):
            raise MisfitError
        self._place = min(changing, key=lambda place: max(dims[place]) - min(dims[place]))  # others may be multiples
        fit, self._last = Fit(dims[self._place]), samples[-1].blueprint
        facts = [[*each.facts, *facts_of(each.blueprint.graph.nodes)] for each in samples]
        if fit.varying([each.blueprint.circumstances.fixed for each in samples]) or len(set(map(len, facts))) > 1:
            raise MisfitError
        self._sizes = fit.maker([each.sizes for each in samples])
        self._signature = fit.maker([each.signature for each in samples], may_curve=True)
        graphs = [_with_numbers_of(self._last.graph, each.blueprint.graph) for each in samples]
        self._graph = fit.maker(graphs)
        self._history = fit.maker([each.blueprint.history for each in samples])
        with Unwatched():
            self._checks = list(_checks(fit, zip(*facts, strict=True)))

    def sizes_of(self, arguments: Arguments) -> Sizes:
        return sizes_of(arguments.objects.values(), self._last.graph.variables)

    def blueprint(self, arguments: Arguments) -> Blueprint | None:
        """Return the one for a call, if it is of this family. The plan's own guards will have the last word."""
        sizes = self.sizes_of(arguments)
        try:
            size = Size(sizes[self._place], {})
            if (
                self._sizes(size) != sizes
                or self._signature(size) != arguments.signature
                or self._last.draft.guards.first_broken() is not None
            ):
                return None
            with Unwatched():
                if not all(
                    _is_close(function(*operands(size)), result(size)) for function, operands, result in self._checks
                ):
                    return None
            return self._last._replace(graph=self._graph(size), history=self._history(size))
        except Exception as error:  # such as torch's for a view, which the call as written will raise too
            raise_if_from_a_signal(error)
            return None


class Families:
    """Those of one function, and the samples that are waiting for others.

    Attributes:
        are_likely: Whether the runs at different sizes so far have been alike.
    """

    def __init__(self) -> None:
        self.found: collections.deque[Family] = collections.deque(maxlen=_MAX_FAMILIES)
        self.variables: Sequence[Variable] = ()  # of the latest run
        self._samples: dict[object, list[Sample]] = {}  # by what they did
        self._first: tuple[Sizes, int] | None = None  # the first run's sizes, and its number of ops
        self._looped: dict[int, int] = {}  # by place, the sizes that the first run may have looped over
        self._misfits, self._seems_to_loop = 0, False

    @property
    def are_likely(self) -> bool:
        return self._misfits < _MAX_MISFITS and not self._seems_to_loop

    def wants_a_sample(self, arguments: Arguments) -> bool:
        sizes = sizes_of(arguments.objects.values(), self.variables)
        return (
            self.are_likely
            and self._first is not None
            and self._first[0] != sizes
            and len(self._first[0]) == len(sizes)
        )

    def note_loops(self, sizes: Sizes, lengths: frozenset[int]) -> None:
        """Be told of a run's arguments and loops, whatever came of it."""
        if self._first is None:
            self._looped = {place: size for place, size in enumerate(sizes) if size >= _MIN_LOOP and size in lengths}

    def note_run(self, graph: Graph, sizes: Sizes) -> None:
        self.variables, length = graph.variables, len(graph.nodes) + len(graph.arithmetic.operations)
        if self._first is None or len(self._first[0]) != len(sizes):
            self._first = sizes, length
        elif self._first[0] != sizes and not (self.found or any(node.op is expect for node in graph.nodes)):
            growth = max(abs(new - old) for new, old in zip(sizes, self._first[0], strict=True))
            self._looped, self._seems_to_loop = {}, False
            if abs(length - self._first[1]) > max(growth, 4):  # it must loop over a size
                self._misfits = _MAX_MISFITS

    def finds_a_loop(self, arguments: Arguments) -> bool:
        """Return whether this call is the first to differ in a size that the first run seemed to loop over."""
        sizes = dict(enumerate(sizes_of(arguments.objects.values(), ())))
        if self._seems_to_loop or self._looped.items() <= sizes.items():
            return False
        self._seems_to_loop = True
        return True

    def add(self, sample: Sample) -> None:
        transcript = sample.blueprint.draft.transcript
        key = (
            transcript.path[:-1],
            transcript.reads[0],
            len(sample.signature),
            tuple(name for name, _ in transcript.ops),
        )
        samples = [*(each for each in self._samples.pop(key, ()) if each.sizes != sample.sizes), sample]
        samples = [each for each in samples if not any(_is_degenerate(each, other) for other in samples)][-3:]
        if len(samples) == 3:
            try:
                self.found.appendleft(Family(samples))
                return
            except MisfitError:
                self._misfits += 1
        self._samples[key] = samples
        for old in list(self._samples)[: -_MAX_FAMILIES if self.are_likely else None]:
            del self._samples[old]


def sizes_of(arguments: Iterable[object], variables: Sequence[Variable]) -> Sizes:
    found = interpreter.with_variables(variables, {}).values()
    shaped: list[Any] = [
        each for each in (*arguments, *found) if type(each) in (torch.Tensor, torch.nn.Parameter, np.ndarray)
    ]
    return tuple(size for each in shaped if not getattr(each, "is_nested", False) for size in each.shape)


def _is_degenerate(sample: Sample, other: Sample) -> bool:
    return any(size < min(2, others) for size, others in zip(sample.sizes, other.sizes, strict=False))


def _with_numbers_of(model: Graph, graph: Graph) -> Graph:
    """The values of changing numbers are only examples, unless the run relied on them."""
    arithmetic: Arithmetic = graph.arithmetic
    changing = arithmetic.stages()[1].keys()
    used = {place for each in arithmetic.operations for place in each.operands}
    if len(arithmetic.values) != len(model.arithmetic.values) or any(
        arithmetic.values[each] is None for each in changing & used
    ):
        raise MisfitError  # nothing would check the shapes that NumPy gives
    free = changing - set(arithmetic.outcomes)
    values = tuple(
        (model if place in free else graph).arithmetic.values[place] for place in range(len(arithmetic.values))
    )
    return replace(graph, arithmetic=arithmetic._replace(values=values))


def _checks(fit: Fit, facts: Iterable[tuple[Fact, ...]]) -> Iterator[tuple[Callable[..., object], Maker, Maker]]:
    """Yield each function whose operands follow the size, with how to make those and the result that is expected."""
    seen = set()
    for alike in facts:
        function = alike[-1].function
        if any(each.function is not function for each in alike):
            raise MisfitError
        if (operands := fit.varying([each.operands for each in alike])) and (text := repr(alike)) not in seen:
            seen.add(text)
            try:
                results = [function(*each.operands) for each in alike]  # type: ignore[misc]
            except Exception:  # there is no function, or the run caught its error
                raise MisfitError from None
            assert function
            yield function, operands, fit.maker(results)


def _is_close(found: object, expected: object) -> bool:
    if type(found) is float and type(expected) is float:
        return math.isclose(found, expected, rel_tol=1e-12)
    return bool(found == expected)
