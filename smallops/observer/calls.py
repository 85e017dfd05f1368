"""What a call reads and writes. Python code is observed as it runs; compiled code is pure, modelled or an obstacle."""

import collections
import functools
import gc
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from smallops.dispatch.function import NativeFunction, OpFunction
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.values import TENSOR_TYPES
from smallops.observer import allowed, attributes, models, objects, substitutes
from smallops.observer.guards import ABSENT
from smallops.observer.state import State
from smallops.observer.switches import Generators
from smallops.torch_internals import is_function_mode_enabled

_BOUND = (types.BuiltinFunctionType, types.MethodWrapperType)
_COMPILED = (*_BOUND, types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_STANDING_FOR_ANOTHER = (super, types.MethodType)
_OF_KEYWORDS = (dict, collections.OrderedDict, types.SimpleNamespace)  # which they only store
_PASSED_THROUGH = (tuple, list, types.GeneratorType)
_NUMPY_DISPATCHER = type(np.sum)


class Resolved(NamedTuple):
    function: Any
    args: tuple[object, ...]
    kwargs: dict[str, object]


class Calls:
    """Each method looks at what is about to happen, and raises `UnrecordableError` if no replay could stand for it."""

    def __init__(self, state: State, generators: Generators) -> None:
        self.state = state
        self.tape = state.tape
        self.generators = generators
        self.caches_results = False  # whether what a function returns may be kept for later calls
        self._attributes_read: set[tuple[int, int, str]] = set()

    # What the interpreter asks of objects

    def special(self, holder: object, name: str, *args: object) -> None:
        """It calls a special method, or raises for want of one."""
        if type(holder) is dict and name in models.LOOKING_UP and type(args[0]) is str:  # by far the commonest
            self.state.entry(holder, args[0])
            return
        method = self.state.special_method(holder, name)
        if issubclass(type(method), staticmethod | classmethod):
            self.call(method.__func__, args, {})
        elif type(method) is not types.FunctionType and method is not ABSENT and method is not None:
            binds = objects.class_attribute(type(method), "__get__") is not ABSENT
            self.call(method, (holder, *args) if binds else args, {})

    def get_attribute(self, holder: object, name: str) -> None:
        state = self.state
        kind = type(holder)
        if self.tape.is_symbolic(holder):
            self.tape.pin_type(holder)
            self.tape.pin(holder if name != "__class__" and _is_field(kind, name) else None)
        if type(name) is str and kind not in _STANDING_FOR_ANOTHER:
            subject = id(holder) if state.has(holder) or state.is_argument(holder) else 0  # or only its class counts
            if (subject, id(kind), name) in self._attributes_read:
                return
            self._attributes_read.add((subject, id(kind), name))
        state.special_method(holder, "__getattr__")
        getter = state.special_method(holder, "__getattribute__")
        if type(getter) is types.WrapperDescriptorType and getter.__name__ == "__getattribute__":
            self.follow(attributes.read(state, holder, name))
        else:
            self.special(holder, "__getattribute__", name)

    def follow(self, step: attributes.NextStep) -> None:
        if step and step[0] is not ABSENT:
            self.call(*step, {})

    def measure(self, item: object = None, is_length: bool = False) -> None:
        """It asks for the length or the truth of something."""
        if type(item) in (*objects.MAPPINGS, list):
            self.state.length(item)
        elif is_length and self.state.is_changing_array(item):
            pass  # its form is known
        elif self.tape.is_symbolic(item):
            self.tape.compute(bool, item)
        elif type(item) not in objects.PLAIN_ATOMS:
            self.special(item, "__bool__")
            self.special(item, "__len__")

    def iterate(self, item: Any) -> None:
        if type(item) not in objects.PLAIN_ATOMS:
            self.state.special_methods(item)
            self.state.contents(item)
        elif type(item) is not torch.Size:
            self.tape.pin(item)  # such as where `enumerate` starts

    def compare_identities(self, first: object, second: object) -> None:
        for one, other in ((first, second), (second, first)):
            self.state.identity(other, beside=one)

    def operate(self, *operands: object) -> None:
        """It compares, prints or joins some values, with all that they hold."""
        for each in operands:
            if type(each) not in objects.PLAIN_ATOMS:
                self.state.contents(each)
        self.hand_over(operands, by_address=True)

    def hand_over(self, values: Iterable[object], freely: bool = False, by_address: bool = False) -> None:
        """Compiled code is given some values, and may apply operators to all that they hold.

        If it is given them `freely`, it may also call them, change them or read their hidden state. Then, and
        if it may go `by_address`, no other object will do for one of them.
        """
        for number in self.guard_all(values, freely, by_address or freely):
            self.tape.pin(number)

    def lend(self, values: Iterable[object], freely: bool = False) -> None:
        """Like `hand_over`, but the code is expected to pass its numbers on to the recording."""
        for number in self.guard_all(values, freely):
            self.tape.lend(number)

    def hand_to_torch(self, values: Iterable[Any]) -> None:
        """The function mode will see any array among them, and have it read at each call."""
        for value in values:
            kind = type(value)
            if kind is torch.Tensor or kind is torch.nn.Parameter:
                self.state.special_methods(value)
            elif kind is tuple or (kind is list and all(type(each) is np.ndarray for each in value)):
                self.state.contents(value)
                self.hand_to_torch(value)
            elif kind is not np.ndarray and (kind not in objects.PLAIN_ATOMS or self.tape.is_symbolic(value)):
                self.lend([value])

    def guard_all(self, values: Iterable[object], freely: bool = False, by_address: bool = False) -> list[object]:
        """Guard some values and all that they hold. Return the symbolic numbers among those."""
        numbers: list[object] = []
        seen = set()
        pending = list(values)
        for value in pending:  # it grows meanwhile
            kind = type(value)
            if (freely or by_address) and not _has_no_use_for_addresses(value, freely):
                self.state.trust()
            if kind is torch.Tensor or kind is torch.nn.Parameter:
                self.state.special_methods(value)
            elif kind in objects.PLAIN_ATOMS:
                numbers += (
                    self.tape.symbolic_in(value) if kind is torch.Size else [value] * self.tape.is_symbolic(value)
                )
            elif id(value) not in seen:
                seen.add(id(value))
                pending += self._look_into(value, freely)
                if by_address:
                    self.state.rely_on_address(value)
        return numbers

    def _look_into(self, value: object, freely: bool) -> list[object]:
        """Guard one object, and return what it holds."""
        state = self.state
        kind = type(value)
        if kind in (tuple, list, dict) and id(value) not in state.found:
            return objects.items_of(value)
        state.special_methods(value)
        if issubclass(kind, torch.Tensor) or substitutes.is_substitute(value):
            return []
        is_hidden = objects.hides_state(kind)
        if freely or not is_hidden or objects.has_content(kind):
            state.contents(value)
        if issubclass(kind, types.SimpleNamespace):  # whose attributes its own operators read
            return [*attributes.read_all(state, value), *vars(value).values()]
        if issubclass(kind, weakref.ref):  # which hashes and compares as its object does
            return [weakref.ref.__call__(cast(Any, value))]
        if issubclass(kind, BaseException) and state.has(value):
            return [state.stored_attribute(value, "args")]
        if is_hidden and issubclass(kind, Iterator) and kind is not types.GeneratorType:
            return gc.get_referents(value)
        if freely and callable(value) and not self.is_harmless(value):
            raise UnrecordableError(
                Code.COMPILED_CALL, f"it has compiled code call `{self.name(value)}`, which it cannot watch"
            )
        if freely and issubclass(kind, (dict, np.ndarray, *objects.SEQUENCES)):
            state.write(value, is_certain=False)
        return objects.items_of(value) + objects.parts(value)

    # Calls

    def call(self, callee: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        function, args, kwargs = self.resolve(callee, args, kwargs)
        if type(function) is types.FunctionType or function is ABSENT:
            return
        given = (*args, *kwargs.values())
        if model := models.MODELS.get(function):
            model(self, *args, **kwargs)
        elif function in allowed.NOT_LOOKING:
            pass
        elif allowed.is_covered(function):
            self.tape.pin(() if function.__name__.startswith("_has_torch_function") else given)
        elif function in allowed.ITERATING and (function is not iter or len(args) == 1):
            for each in given:
                self.iterate(each)
        elif issubclass(type(function), type):
            self._construct(function, args if function in _OF_KEYWORDS else given)
        elif allowed.gives_values(function) and not is_function_mode_enabled():
            raise UnrecordableError(Code.RAW_VALUES, f"it uses `.{function.__name__}`, which a recording cannot follow")
        elif allowed.is_torch_op(function) or allowed.gives_values(function):
            self.hand_to_torch(given)
        elif allowed.is_query(function):
            models.query(self, function, args, kwargs)
        elif not (args and models.method(self, allowed.owner_of(function), function.__name__, *args)):
            if not allowed.is_pure(function):
                raise UnrecordableError(
                    Code.COMPILED_CALL, f"it calls `{self.name(callee, *args[:1])}`, which a replay would not"
                )
            self.hand_over(given, freely=True)

    def resolve(self, function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> Resolved:
        """Return the function, class or unbound compiled method at which a call arrives, with its arguments there.

        The function is `ABSENT` if there is nothing more to look at.
        """
        state = self.state
        kind = type(function)
        if kind is types.FunctionType:
            return Resolved(function, args, kwargs)
        if kind is types.MethodType:
            return self.resolve(function.__func__, (function.__self__, *args), kwargs)
        if issubclass(kind, _COMPILED):
            return Resolved(*_unbound(function, args), kwargs)
        if issubclass(kind, staticmethod) or kind.__name__ == "instancemethod":
            return self.resolve(function.__func__, args, kwargs)
        if issubclass(kind, OpFunction):
            self.hand_to_torch((*args, *kwargs.values()))
        if kind is _NUMPY_DISPATCHER:
            self.hand_over((args, kwargs), freely=True)
            return self.resolve(function._implementation, args, kwargs)  # noqa: SLF001 - NumPy's
        if issubclass(kind, NativeFunction):  # within a mode, the entry passes the call on
            reference = function.__smallops__.reference
            source = state.source(function)
            return self.resolve(state.find(reference, source, until_named=True, owner=function), args, kwargs)
        if hasattr(kind, "_numba_type_"):
            models.compiled_by_numba(self, function, args, kwargs)
            return Resolved(ABSENT, args, kwargs)
        method = state.special_method(function, "__call__")
        if method is functools.partial.__call__:
            state.contents(function.keywords)
            return self.resolve(function.func, function.args + args, function.keywords | kwargs)
        if method is ABSENT or (issubclass(kind, type) and type(method) is types.WrapperDescriptorType):
            return Resolved(ABSENT if method is ABSENT else function, args, kwargs)
        return self.resolve(method, args if type(method) is staticmethod else (function, *args), kwargs)

    def is_harmless(self, callee: object) -> bool:
        """Return whether compiled code may call something with arguments that are never seen."""
        function = self.resolve(callee, (), {}).function
        if type(function) is types.FunctionType or function in (len, bool, callable, *allowed.ITERATING):
            return True
        if function is ABSENT or function is type or function in models.MODELS or function is torch.from_numpy:
            return False
        if issubclass(type(function), type):
            return all(map(allowed.is_pure_class, self._compiled_bases(function)))
        return function.__name__ not in models.REFLECTIVE and (
            allowed.is_torch_op(function) or allowed.is_pure(function)
        )

    def is_pythons(self, kind: object) -> bool:
        """Return whether something is a class whose objects are made by Python code alone."""
        return issubclass(type(kind), type) and set(self._compiled_bases(cast(type, kind))) <= {object}

    def name(self, callee: object, receiver: object = None) -> str:
        """Return how the program would write a callable."""
        name = getattr(callee, "__name__", "")
        if id(callee) in self.state.found and not hasattr(callee, "__objclass__"):
            return self.state.source(callee)
        if id(receiver) in self.state.found:
            return self.state.source(receiver) + f".{name}" * bool(name)
        return getattr(callee, "__qualname__", type(callee).__name__)

    def _construct(self, kind: type, given: tuple[object, ...]) -> None:
        if kind is type and len(given) == 1:
            self.state.type_of(given[0])
            return
        if len(given) == 1 and _keeps_items_as_they_are(kind, given[0]):
            self.iterate(given[0])
            return
        for base in self._compiled_bases(kind):
            if not allowed.can_construct(base):
                raise UnrecordableError(
                    Code.HIDDEN_STATE, f"it makes a `{self.state.source(kind)}`, whose state it cannot watch"
                )
            if issubclass(base, Iterator | collections.defaultdict):
                self.hand_over(given, freely=True)
            elif base is not object:
                self.operate(*given)

    def _compiled_bases(self, kind: type) -> list[type]:
        """Return those whose compiled code takes part in making an object."""
        methods = [self.state.class_attribute(kind, name) for name in ("__new__", "__init__")]
        owners = [allowed.owner_of(each) for each in methods if issubclass(type(each), _COMPILED)]
        return [owner if isinstance(owner, type) else kind for owner in owners]


def _has_no_use_for_addresses(value: object, freely: bool) -> bool:
    """Operators on a tensor are torch's ops, and a container's go by its items."""
    kind = type(value)
    return kind in objects.PLAIN_ATOMS or kind in _PASSED_THROUGH or (not freely and kind in (*TENSOR_TYPES, type))


def _is_field(kind: type, name: str) -> bool:
    """A method reads its number only once it is called."""
    return type(objects.class_attribute(kind, name)) in (types.GetSetDescriptorType, types.MemberDescriptorType)


def _unbound(function: Any, args: tuple[object, ...]) -> tuple[object, tuple[object, ...]]:
    receiver: Any = function.__self__ if issubclass(type(function), _BOUND) else None
    if type(function) is types.MethodWrapperType:
        return objects.class_dict(function.__objclass__)[function.__name__], (receiver, *args)
    for base in objects.bases(type(receiver)) if receiver is not None else ():
        method = objects.class_dict(base).get(function.__name__)
        if type(method) is types.MethodDescriptorType and method.__get__(receiver, type(receiver)) == function:
            return method, (receiver, *args)
    for base in objects.bases(receiver) if issubclass(type(receiver), type) else ():
        if type(method := objects.class_dict(base).get(function.__name__)) is types.ClassMethodDescriptorType:
            return method, args
    return function, args


def _keeps_items_as_they_are(kind: type, items: Any) -> bool:
    if kind is torch.Size:
        return type(items) in (tuple, list, torch.Size) and all(type(each) is int for each in items)
    return kind is type(items) is dict
