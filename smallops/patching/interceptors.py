"""What takes a hot method's place in its class, counts its calls, and in time has them replayed."""

import functools
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from smallops.dispatch import recording
from smallops.dispatch.function import unseen_by_dynamo, untraced
from smallops.dispatch.obstacles import Obstacle
from smallops.fusion.budget import PATCHES
from smallops.fusion.unasked import UnaskedFunction
from smallops.patching import distributions
from smallops.patching.patches import is_compiled_or_traced

CALLS_BEFORE_RECORDING = 48  # about what one recording costs

_SETTLING_CALLS, _CALLS_BETWEEN_REVIEWS = 4 * CALLS_BEFORE_RECORDING, 64
_MAX_DECLINED = 1000

DECLINED: dict[str, Obstacle] = {}  # by the method's name, for a profile


@dataclass
class Terms:
    """Those on which methods are replayed. A program may keep a `Replay` after they have ended."""

    is_in_force: bool = True


class HotMethod:
    """One method of one module, or of all distributions of one class.

    Attributes:
        interceptor: It is None once the method has been given up.
        replay: Takes the method's place, once that has been called often enough.
        samples: How many have found it running as written.
    """

    def __init__(self, interceptor: "Interceptor | None") -> None:
        self.interceptor, self.calls, self.samples = interceptor, 0, 0
        self.replay: Replay | None = None
        self.watch: object = None  # a weak reference to the module
        self._seems_hopeless = False

    def is_settling(self) -> bool:
        """Count a sample. Return whether the method may yet be replayed soon, so that those it calls should wait."""
        self.samples += 1
        has_failed = not self.interceptor or (self.replay is not None and self.replay.dispatcher.obstacle is not None)
        return not has_failed and self.samples // 8 <= self.calls < _SETTLING_CALLS

    def review(self) -> None:
        """Give the method up if, twice in a row, it has met an obstacle and no call of it can be replayed."""
        dispatcher = self.replay.dispatcher if self.replay is not None else None
        obstacle = dispatcher.obstacle if dispatcher and not dispatcher.replays else None
        if dispatcher and obstacle and self._seems_hopeless and (interceptor := self.interceptor):
            if len(DECLINED) < _MAX_DECLINED:
                DECLINED[dispatcher.name] = obstacle
            self.interceptor = self.replay = None
            interceptor.forget(self)
        self._seems_hopeless = obstacle is not None


class Replay:
    """Calls a method by way of its recordings. To whatever inspects it, it is that method."""

    def __init__(self, method: Callable[..., object], kind: type, name: str, terms: Terms) -> None:
        functools.update_wrapper(self, method)
        is_module = issubclass(kind, Module)
        function = method if is_module else distributions.of_attributes(kind, method)
        unasked = UnaskedFunction(function, f"{kind.__name__}.{name.replace('__call__', 'forward')}")
        self._method, self.dispatcher = method, unasked.__smallops__
        self._replay = unasked if is_module else distributions.as_method(unasked)
        self._terms = terms

    @unseen_by_dynamo
    def __call__(self, /, *args: object, **kwargs: object) -> object:
        # A program may keep a bound method, and compile it later.
        may_replay = self._terms.is_in_force and not is_compiled_or_traced()
        return (self._replay if may_replay else self._method)(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.FunctionType  # `inspect`, and so torch's compilers, find source code only for one

    def __eq__(self, other: object) -> bool:
        return other is self or other == self._method  # so that a bound method equals an earlier one

    def __hash__(self) -> int:
        return hash(self._method)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_method"), name)


class Interceptor:
    """Takes a method's place in its class. Looked up on the class itself, it gives the method as it was."""

    def __init__(self, kind: type, name: str, terms: Terms) -> None:
        self._kind, self._name, self._terms, self._own = kind, name, terms, vars(kind).get(name)
        self._function = self._own or _inherited(kind, name)
        self._methods: dict[int, weakref.ref[HotMethod]] = {}  # by the id of the module or the class
        self._is_shared = not issubclass(kind, Module)

    @unseen_by_dynamo
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._as_it_was(owner or self._kind)
        is_watched = is_dynamo_compiling() or recording.THREAD.recorder
        found = None if is_watched else self._methods.get(id(owner if self._is_shared else instance))
        if not (found and (method := found())):
            return types.MethodType(self._function, instance)
        method.calls += 1
        if method.replay is None and method.calls >= CALLS_BEFORE_RECORDING:
            method.replay = Replay(self._function, type(instance), self._name, self._terms)
        elif not method.calls % _CALLS_BETWEEN_REVIEWS:
            untraced(method.review)
        return types.MethodType(self._function if method.replay is None else method.replay, instance)

    def __reduce__(self) -> tuple[object, ...]:
        """cloudpickle copies a script's classes, with all that is in them."""
        return next, (iter([self._as_it_was(self._kind)]),)

    def add(self, owner: object) -> HotMethod:
        method, key = HotMethod(self), id(owner)
        self._methods[key] = reference = weakref.ref(method)
        # A shallow copy shares the module's hooks, and may keep them when another object has got its id.
        method.watch = weakref.ref(owner, lambda _: self._drop(key, reference))
        if vars(self._kind).get(self._name) is not self:
            PATCHES.count += 1
            setattr(self._kind, self._name, self)
        return method

    def forget(self, method: HotMethod) -> None:
        for key, reference in list(self._methods.items()):
            if reference() in (method, None):
                self._drop(key, reference)
        if not self._methods:
            self.remove()

    def remove(self) -> None:
        self._methods.clear()
        if vars(self._kind).get(self._name) is self:  # or the program has since put in something of its own
            PATCHES.count += 1
            if self._own:
                setattr(self._kind, self._name, self._own)
            else:
                delattr(self._kind, self._name)

    def _drop(self, key: int, reference: object) -> None:
        if self._methods.get(key) is reference:
            del self._methods[key]

    def _as_it_was(self, owner: type) -> object:
        return self._own or getattr(super(self._kind, owner), self._name)


def _inherited(kind: Any, name: str) -> Callable[..., object]:
    @functools.wraps(getattr(kind, name))
    @unseen_by_dynamo
    def _observed_inherited(self: object, /, *args: object, **kwargs: object) -> object:
        return getattr(super(kind, self), name)(*args, **kwargs)

    return _observed_inherited
