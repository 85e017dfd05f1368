"""Guards what the interpreter and compiled code read of the objects that they are given."""

import abc
import gc
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np
import torch

from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.values import TENSOR_TYPES
from smallops.observer import attributes, objects, substitutes
from smallops.observer.guards import ABSENT
from smallops.observer.state import State
from smallops.observer.switches import Generators

LOOKING_UP = {"__getitem__", "get", "__contains__"}
_STANDING_FOR_ANOTHER = (super, types.MethodType)
_PASSED_THROUGH = (tuple, list, types.GeneratorType)


class BaseCalls(abc.ABC):
    """The part of `Calls` that models use. `Calls` adds what depends on the models in turn.

    Each method runs just before what it describes, and raises `UnrecordableError` if no replay could stand for that.
    """

    def __init__(self, state: State, generators: Generators) -> None:
        self.state = state
        self.tape = state.tape
        self.generators = generators
        self.caches_results = False  # whether what a function returns may be kept for later calls
        self._attributes_read: set[tuple[int, int, str]] = set()

    @abc.abstractmethod
    def call(self, callee: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None: ...

    @abc.abstractmethod
    def is_harmless(self, callee: object) -> bool: ...

    def name(self, callee: object, receiver: object = None) -> str:
        """Return how the program would write a callable."""
        name = getattr(callee, "__name__", "")
        if id(callee) in self.state.found and not hasattr(callee, "__objclass__"):
            return self.state.source(callee)
        if id(receiver) in self.state.found:
            source = self.state.source(receiver)
            return f"{source}.{name}" if name else source
        return getattr(callee, "__qualname__", type(callee).__name__)

    def special(self, holder: object, name: str, *args: object) -> None:
        """Guard the interpreter's call of a special method, which the object may turn out to lack."""
        if type(holder) is dict and name in LOOKING_UP and type(args[0]) is str:  # by far the commonest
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
            if name != "__class__" and type(objects.class_attribute(kind, name)) in attributes.STORED:
                self.tape.pin(holder)  # a method, by contrast, reads its number only when it is called
        if type(name) is str and kind not in _STANDING_FOR_ANOTHER:
            subject = id(holder) if state.has(holder) or state.is_argument(holder) else 0  # 0: only its class counts
            if (subject, id(kind), name) in self._attributes_read:
                return
            self._attributes_read.add((subject, id(kind), name))
        state.special_method(holder, "__getattr__")
        getter = state.special_method(holder, "__getattribute__")
        if type(getter) is types.WrapperDescriptorType and getter.__name__ == "__getattribute__":
            self.go_on_to(attributes.read(state, holder, name))
        else:
            self.special(holder, "__getattribute__", name)

    def go_on_to(self, call: attributes.NextCall) -> None:
        if call and call[0] is not ABSENT:
            self.call(*call, {})

    def measure(self, item: object = None, is_length: bool = False) -> None:
        """Guard a test of an object's length or truth."""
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
        self.state.guard_identity(second, beside=first)
        self.state.guard_identity(first, beside=second)

    def operate(self, *operands: object) -> None:
        """Guard comparing, printing or joining some values, which may read all that they hold."""
        for each in operands:
            if type(each) not in objects.PLAIN_ATOMS:
                self.state.contents(each)
        self.hand_over(operands, by_address=True)

    def hand_over(self, values: Iterable[object], freely: bool = False, by_address: bool = False) -> None:
        """Guard values that are given to compiled code, which may apply operators to all that they hold.

        With `freely`, that code may also call them, change them or read their hidden state. With either flag, it
        may use their addresses, so that no other object will do for one of them.
        """
        for number in self.guard_all(values, freely, by_address or freely):
            self.tape.pin(number)

    def lend(self, values: Iterable[object], freely: bool = False) -> None:
        """Like `hand_over`, for code that is expected to pass its symbolic numbers on to the recording."""
        for number in self.guard_all(values, freely):
            self.tape.lend(number)

    def hand_to_torch(self, values: Iterable[Any]) -> None:
        """Guard the arguments of a torch function. Arrays are left to the function mode."""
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
                self.state.note_exposed_address()
            if kind is torch.Tensor or kind is torch.nn.Parameter:
                self.state.special_methods(value)
            elif kind is torch.Size:
                numbers += self.tape.symbolic_in(value)
            elif kind in objects.PLAIN_ATOMS:
                if self.tape.is_symbolic(value):
                    numbers.append(value)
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


def _has_no_use_for_addresses(value: object, freely: bool) -> bool:
    """Return whether a value's address cannot matter. A container's items are judged separately."""
    kind = type(value)
    return kind in objects.PLAIN_ATOMS or kind in _PASSED_THROUGH or (not freely and kind in (*TENSOR_TYPES, type))
