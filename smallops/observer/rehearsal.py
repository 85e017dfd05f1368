"""The observer's parts for a *rehearsal*: a call that the program did not make, and so must not be able to notice.

It stops at its first obstacle, before that has any effect. It may read Python's state, but not write to it. The only
tensors that it may reach are those that it is given, which are copies.
"""

import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

import torch

from smallops.dispatch.obstacles import Code, Obstacle, UnrecordableError
from smallops.dispatch.trees import leaves
from smallops.observer import allowed, objects
from smallops.observer.base_calls import LOOKING_UP
from smallops.observer.calls import Calls
from smallops.observer.codes import KnownCode
from smallops.observer.frames import Slots
from smallops.observer.guards import ABSENT
from smallops.observer.locations import Location
from smallops.observer.observer import Observer
from smallops.observer.state import State
from smallops.observer.status import Outlook, Status
from smallops.observer.warner import Warner
from smallops.torch_internals import FunctionBase, ScriptFunction

_NOT_COPIED = (torch.Tensor, torch.Generator, FunctionBase, ScriptFunction)
_READING = {*LOOKING_UP, "__len__", "__iter__", "keys", "values", "items"}
_COPIED_FROM_A_NODE = {"saved_tensors", "needs_input_grad", "apply"}
_TAKING_A_NODE = {"getattr", "hasattr", "isinstance", "type", "__getattribute__"}
# A copy has no history, and a gradient's strides need not be torch's.
_OF_A_HISTORY = ("grad_fn", "_base", "_is_view", "is_set_to")
_OF_STRIDES = ("stride", "is_contiguous", "dim_order", "view", "view_as")
_NOT_OF_A_COPY = {*_OF_A_HISTORY, *_OF_STRIDES}


class Stopped(BaseException):
    """Ends a rehearsal. It is no `Exception`, so that the libraries on the stack let it pass."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


class RehearsalStatus(Status):
    is_rehearsal = True

    def note(self, obstacle: Obstacle, outlook: Outlook = Outlook.LASTING) -> NoReturn:
        super().note(obstacle, outlook)
        raise Stopped(obstacle)


class RehearsalState(State):
    def assign(self, location: Location, source: str = "") -> None:
        self.write(location.holder)

    def append(self, container: object, items: list[object]) -> None:
        self.write(container)

    def write(self, holder: object, key: Hashable = ABSENT, is_certain: bool = True, by_library: bool = False) -> None:
        if self.has(holder):
            raise UnrecordableError(Code.STATE_CHANGE, f"it may change `{self.source(holder)}`")

    def repeat(self, key: Hashable, touch: Callable[..., object], *args: object) -> None:
        raise UnrecordableError(Code.STATE_CHANGE, "it uses a cache")

    def _reach(self, item: object, source: str, owner: object = None) -> Any:
        if issubclass(type(item), _NOT_COPIED):
            raise UnrecordableError(Code.HIDDEN_STATE, f"it uses `{source}`, which it was not given")
        return super()._reach(item, source, owner)

    def _is_variable(self, location: Location, value: object, source: str, among_others: bool) -> bool:
        return type(value) in objects.PLAIN_ATOMS and super()._is_variable(location, value, source, among_others)

    def _guard_memory(self, item: object) -> None:
        raise UnrecordableError(Code.HIDDEN_STATE, f"it uses `{self.source(item)}`, which compiled code may change")


class RehearsalCalls(Calls):
    def call(self, callee: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        function, given, named = self.resolve(callee, args, kwargs)
        name = getattr(function, "__name__", "")
        is_a_method = bool(given) and type(function) in (types.MethodDescriptorType, types.WrapperDescriptorType)
        if is_a_method and issubclass(type(given[0]), (dict, *objects.SEQUENCES)) and name not in _READING:
            self.state.write(given[0])
        if is_a_method and name == "__getattribute__":
            _check_attribute(*given)
        if type(function) is not types.FunctionType:
            _check_compiled_call(function, name, leaves((given, named)))
        super().call(callee, args, kwargs)

    def resolve(self, function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        if hasattr(type(function), "_numba_type_"):
            raise UnrecordableError(Code.COMPILED_CALL, f"it calls `{self.name(function)}`, which Numba compiled")
        return super().resolve(function, args, kwargs)

    def compare_identities(self, first: object, second: object) -> None:
        if first is not second and all(issubclass(type(each), torch.Tensor) for each in (first, second)):
            raise UnrecordableError(Code.HIDDEN_STATE, "it asks whether two tensors are one")
        super().compare_identities(first, second)

    def get_attribute(self, holder: object, name: str) -> None:
        _check_attribute(holder, name)
        super().get_attribute(holder, name)


class RehearsalObserver(Observer):
    def _enter(self, slots: Slots, known: KnownCode) -> None:
        if known.code.co_exceptiontable and not known.library:  # a handler would run when the rehearsal stops
            raise UnrecordableError(Code.UNSUPPORTED, f"`{known.code.co_qualname}` has a `try` or a `with`")
        super()._enter(slots, known)


class RehearsalWarner(Warner):
    def warn(self, *_: Any, **__: Any) -> None:
        self._status.note(Obstacle(Code.WARNING, "it gives a warning"))


class PartClasses(NamedTuple):
    """The classes of the parts in which a rehearsal differs from the recording of a real call."""

    status: type[Status]
    state: type[State]
    calls: type[Calls]
    observer: type[Observer]
    warner: type[Warner]


RECORDING = PartClasses(Status, State, Calls, Observer, Warner)
REHEARSING = PartClasses(RehearsalStatus, RehearsalState, RehearsalCalls, RehearsalObserver, RehearsalWarner)


def _check_compiled_call(function: Any, name: str, given: list[object]) -> None:
    """Refuse a call that could tell a copy from its original by its address, or a rehearsal from a backward pass."""
    has_a_node = any(issubclass(type(each), FunctionBase) for each in given) and name not in _TAKING_A_NODE
    is_a_reference = isinstance(function, type) and issubclass(function, weakref.ref)
    if has_a_node or is_a_reference or function is id or function is object.__hash__:
        raise UnrecordableError(Code.HIDDEN_STATE, "it may rely on the identity of its node or of a tensor")
    if isinstance(function, type) and objects.class_attribute(function, "__del__") is not ABSENT:
        raise UnrecordableError(Code.STATE_CHANGE, f"it makes a {name}, which has a finalizer")
    is_a_query = name.startswith("_") and allowed.is_query(function) and not allowed.is_covered(function)
    if is_a_query or name.startswith("_current_"):
        raise UnrecordableError(Code.HIDDEN_STATE, f"it calls `{name}`, which may ask about the backward pass")


def _check_attribute(holder: object, name: object) -> None:
    """Refuse an attribute in which a copy of a node or of a tensor differs from the original."""
    if issubclass(type(holder), FunctionBase):
        differs = name == "__dict__" or (name in objects.class_dict(FunctionBase) and name not in _COPIED_FROM_A_NODE)
    else:
        differs = (holder is torch.Tensor or issubclass(type(holder), torch.Tensor)) and name in _NOT_OF_A_COPY
    if differs:
        raise UnrecordableError(Code.HIDDEN_STATE, f"it uses `.{name}`")
