"""Makes each call of a fused function within a recorded call: from a template if one fits, and else as written."""

import contextlib
import functools
from collections.abc import Callable, Hashable

from smallops.capture.loops.contexts import Context, NotReusableError, changed_locations
from smallops.capture.loops.observations import Observation, Observing
from smallops.capture.loops.templates import Template
from smallops.capture.node_builder import NodeBuilder
from smallops.dispatch.function import NativeFunction
from smallops.graph.arithmetic import is_equal
from smallops.native.signals import Interruptions
from smallops.observer import switches
from smallops.observer.libraries import as_written
from smallops.observer.state import State
from smallops.observer.tracing import call_muted, call_unmuted
from smallops.torch_internals import are_functorch_transforms_active

_MAX_TEMPLATES = 4  # of one inner function, which may have several forms of call
_MAX_MISSES = 12  # observed calls in a row, after which an inner function is taken not to repeat


class _History:
    """The calls of one inner function so far."""

    def __init__(self) -> None:
        self.templates: list[Template] = []
        self.observed: list[Observation] = []  # the latest ones
        self.misses = 0
        self.numbers: dict[Hashable, object] = {}  # the first in each argument and location, or None if it has changed


class InnerCalls:
    """The fused functions that one recorded call has called."""

    def __init__(self, nodes: NodeBuilder, state: State, interruptions: Interruptions) -> None:
        self._nodes = nodes
        self._state = state
        self._interruptions = interruptions
        self._histories: dict[int, _History] = {}  # by id

    def substitute(self, inner: NativeFunction) -> Callable[..., object] | None:
        """Return what to call instead of a fused function, if anything."""
        status = self._nodes.status
        if status.obstacle or are_functorch_transforms_active() or not (status.is_asked and self._state.has(inner)):
            return None
        if self._histories.setdefault(id(inner), _History()).misses >= _MAX_MISSES:
            return None
        return functools.partial(self._call_muted, inner)

    def _call_muted(self, inner: NativeFunction, /, *args: object, **kwargs: object) -> object:
        return call_muted(self._call, inner, list(args), kwargs)

    def _call(self, inner: NativeFunction, args: list[object], kwargs: dict[str, object]) -> object:
        nodes = self._nodes
        history = self._histories[id(inner)]
        self._interruptions.raise_if_interrupted()
        modes = switches.modes()
        observing = None
        with nodes.unwatched, contextlib.suppress(NotReusableError):
            values = self._with_symbolic_numbers(history, args, kwargs)
            context = Context(nodes, self._state, values, modes)
            for template in history.templates:
                with contextlib.suppress(NotReusableError):
                    result = template.call(context)
                    history.misses = 0
                    return result
            observing = Observing(nodes, self._state, context, values)
        history.misses += 1
        result = call_unmuted(as_written, (inner.__smallops__.reference, args, kwargs), {})
        if observing and not nodes.status.obstacle and switches.modes() == modes:
            with nodes.unwatched, contextlib.suppress(NotReusableError):
                self._learn(history, inner.__smallops__.name, observing.finish(result, modes))
        return result

    def _with_symbolic_numbers(self, history: _History, args: list[object], kwargs: dict[str, object]) -> list[object]:
        """Make symbolic the numbers that have differed between calls. Return the values of the call's context."""

        def followed(where: Hashable, value: object) -> object:
            if type(value) not in (int, float) or self._nodes.tape.is_symbolic(value):
                return value
            if is_equal(history.numbers.setdefault(where, value), value):
                return value
            history.numbers[where] = None
            return self._nodes.tape.constant(value)

        args[:] = map(followed, range(len(args)), args)
        kwargs.update({name: followed(name, value) for name, value in kwargs.items()})
        for location in (each.location for each in self._state.changes.assignments.values()):
            if (new := followed(location.where, old := location.get())) is not old:
                location.swap(old, new)
        stored = (each.get() for each in changed_locations(self._nodes, self._state))
        return [len(args), *args, *kwargs, *kwargs.values(), *stored]

    def _learn(self, history: _History, name: str, latest: Observation) -> None:
        earlier = next((each for each in history.observed if each.context.form == latest.context.form), None)
        history.observed = [latest, *history.observed[: _MAX_TEMPLATES - 1]]
        if earlier:
            history.templates = [Template(self._nodes, name, earlier, latest), *history.templates[: _MAX_TEMPLATES - 1]]
