"""The handlers of the instructions that call and return, which may put a substitute in place of the callable."""

import functools
import types
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch

from smallops.dispatch.function import NativeFunction
from smallops.dispatch.trees import Args, Kwargs, items_in, leaves
from smallops.dispatch.warned import CALLING
from smallops.native.runtime import guards as kinds
from smallops.observer import allowed, bytecode, objects, substitutes
from smallops.observer.bytecode import Instruction
from smallops.observer.calls import Calls
from smallops.observer.frames import EMPTY, Slots
from smallops.observer.locations import Location
from smallops.observer.tracing import call_muted
from smallops.observer.warner import Warner
from smallops.optim.optimizers import replacement_for

# The interpreter itself reads the numbers that these return.
_CONVERTING = "index int float complex hash len length_hint eq ne lt le gt ge"
_CONVERSIONS = [f"__{name}__" for name in _CONVERTING.split()]
_PASSING_ON = (tuple, tuple.__new__, list, next, getattr)  # these only pass on what Python code returns
_BUILTINS = (types.BuiltinFunctionType, types.MethodDescriptorType)
_WARN_KEYWORDS = {"message", "category", "stacklevel", "source"}
CALLS = ("PRECALL", "CALL", "CALL_KW", "CALL_FUNCTION_EX")

Handler = Callable[[Any, FrameType, Slots, Instruction], None]  # a method of `Instructions`
HANDLERS: dict[str, Handler] = {}  # by the name of an instruction


def handles(*names: str) -> Callable[[Handler], Handler]:
    """Return a decorator that makes a method the handler of the named instructions."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


class NoConversions:
    """Converts nothing. Capture's subclass records conversions, and the work on arrays that change between calls."""

    def substitute(self, function: Any, args: Args, kwargs: Kwargs) -> Callable[..., object] | None:
        """Return what to call instead of a compiled function, if its result would otherwise go unseen."""
        is_known = function is torch.from_numpy or ((function is float or function is int) and len(args) == 1)
        return function if is_known else None

    def takes_index(self, array: object, key: object) -> bool:
        return False

    def takes_operands(self, left: object, right: object, is_in_place: bool, is_comparison: bool) -> bool:
        return False

    def operand(self, value: object) -> object:
        """Return what to use instead of the first operand of an operator."""
        return value

    def constant_operand(self, left: object, right: object) -> object:
        """Return what to use instead of the first operand, when neither operand changes between calls."""
        return left

    def rows(self, array: Any) -> list[object]:
        return list(array)


class CallInstructions:
    """The part of `Instructions` that handles values passing between Python and compiled code."""

    def __init__(self, calls: Calls, conversions: NoConversions, warner: Warner | None = None) -> None:
        self.calls = calls
        self.for_inner: Callable[[NativeFunction], Callable[..., object] | None] = lambda _: None  # its substitute
        self._warner = warner
        self._state = calls.state
        self._tape = calls.tape
        self._conversions = conversions
        self._covered: dict[int, object] = {}  # by id, like the next: common builtins, whose later calls go quicker
        self._torch_ops: dict[int, object] = {}
        self._in_compiled_code: set[int] = set()  # ids of frames whose compiled callee may use a callback's result
        self._has_lazy_consumers = False
        self._lender = 0  # the id of the frame whose instruction has lent numbers to torch

    def look(self, handler: Handler, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        """Run an instruction's handler. First pin the numbers that an earlier one lent to torch, but no op received."""
        self._in_compiled_code.discard(id(frame))
        if not self._tape.lent:
            self._lender = id(frame)
        elif id(frame) == self._lender or not self._state.in_library:
            self._tape.pin_lent()
            self._lender = id(frame)
        handler(self, frame, slots, instruction)

    @handles("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
    def _load_cell(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        if id(cell := slots[instruction.number]) in self._state.found:
            self._state.read(Location(kinds.FIELD, cell, "cell_contents"), instruction.argument)

    @handles("RETURN_VALUE", "YIELD_VALUE")
    def _return(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        """Guard a value that is returned or yielded, since the caller may be compiled code such as `max`."""
        value = slots[instruction.top - 1]
        caller = frame.f_back or frame
        if self._has_lazy_consumers or id(caller) in self._in_compiled_code:
            self.calls.hand_over([value])
            return
        parts = [each for each in leaves(value) if id(each) not in self._tape.arrays] if self._tape.arrays else [value]
        numbers = self.calls.guard_all(parts)
        if numbers and (self.calls.caches_results or caller.f_code is CALLING or _is_conversion(slots)):
            self._tape.pin(numbers)

    @handles("PRECALL", "CALL", "CALL_KW")
    def _call(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        end = instruction.top - (instruction.name == "CALL_KW")
        operands = slots.read(end - instruction.number - 2, end)
        function = operands[1] if operands[0] is EMPTY else operands[0]
        if id(function) in self._torch_ops:
            self._in_compiled_code.add(id(frame))
            self.calls.hand_to_torch([each for each in operands if each is not function and each is not EMPTY])
            self._listen_for_warnings(slots, end - instruction.number - 2 + (operands[0] is EMPTY))
            return
        if _is_plain_function(function) or (id(function) in self._covered and not self._tape.numbers):
            return
        if allowed.is_covered(function):
            self._covered[id(function)] = function
        elif type(function) in _BUILTINS and function not in allowed.CONVERSIONS and allowed.is_torch_op(function):
            self._torch_ops[id(function)] = function
        callee, *indices = call_operands(slots, instruction)
        names = slots[instruction.top - 1] if instruction.name == "CALL_KW" else instruction.keywords

        def arguments() -> tuple[tuple[object, ...], dict[str, object]]:
            values = [slots[index] for index in indices]
            count = len(indices) - len(names)
            return tuple(values[:count]), dict(zip(names, values[count:], strict=True))

        if self._substitute_conversion(slots, callee, *arguments()):
            return
        if adapt := self._substitute(frame, slots, callee, *arguments()):
            for index in indices:
                slots[index] = adapt(slots[index])
        self._observe_call(frame, slots, slots[callee], *arguments())
        if id(function) in self._torch_ops:
            self._listen_for_warnings(slots, callee)

    def _listen_for_warnings(self, slots: Slots, callee: int) -> None:
        if self._warner:
            slots[callee] = self._warner.listened_to(slots[callee])

    @handles("CALL_FUNCTION_EX")
    def _call_starred(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        callee, positional, *named = call_operands(slots, instruction)
        self.calls.iterate(slots[positional])
        if type(slots[positional]) not in (tuple, list, torch.Size):  # Python will unpack it unobserved
            slots[callee] = substitutes.called_from_python(slots[callee])
            return
        args = tuple(slots[positional])
        kwargs = slots[named[0]] if named else {}
        if self._substitute_conversion(slots, callee, args, kwargs):
            return
        if adapt := self._substitute(frame, slots, callee, args, kwargs):
            slots[positional] = args = tuple(map(adapt, args))
            for index in named:
                slots[index] = kwargs = {name: adapt(value) for name, value in kwargs.items()}
        self._observe_call(frame, slots, slots[callee], args, kwargs)

    def _observe_call(self, frame: FrameType, slots: Slots, function: object, args: Any, kwargs: Any) -> None:
        if function is globals:
            self._state.find(frame.f_globals, "globals()")
        elif function is locals or (function is vars and not args):
            names = bytecode.variable_names(frame.f_code)
            for index in range(len(names) - len(frame.f_code.co_freevars), len(names)):
                self._load_cell(frame, slots, Instruction("", names[index], index, 0, ()))
        else:
            self.calls.call(function, args, kwargs)

    def _substitute_conversion(self, slots: Slots, callee: int, args: Any, kwargs: Any) -> bool:
        """Substitute a recorded callable for `warn` or a conversion. Return whether the call is one of those."""
        if slots[callee] is warnings.warn and kwargs.keys() <= _WARN_KEYWORDS:
            self.calls.hand_over((args, kwargs))
            if warner := self._warner:
                slots[callee] = lambda *_, **__: call_muted(functools.partial(warner.warn, *args, **kwargs))
            return True
        if other := self._conversions.substitute(slots[callee], args, kwargs):
            self.calls.lend(each for each in self._guarded_leaves((args, kwargs)) if type(each) is not np.ndarray)
            slots[callee] = other
        return other is not None

    def _guarded_leaves(self, value: object) -> Iterator[object]:
        if type(value) not in (tuple, list, dict):
            yield value
            return
        self._state.contents(value)
        for item in items_in(value):
            yield from self._guarded_leaves(item)

    def _substitute(
        self, frame: FrameType, slots: Slots, callee: int, args: Any, kwargs: Any
    ) -> Callable[[object], object] | None:
        """Put another callable in a call's slot if need be. Return how its arguments must be replaced, if they must."""
        function = slots[callee]
        target, args, _ = self.calls.resolve(function, args, kwargs)
        is_method = type(function) is types.MethodType and function.__func__ is target
        inner: Any = function.__func__ if type(function) is types.MethodType else function
        if (
            issubclass(type(inner), NativeFunction)
            and inner.__smallops__.records
            and (stand_in := self.for_inner(inner))
        ):
            slots[callee] = stand_in if inner is function else types.MethodType(stand_in, function.__self__)
            return None
        if (function is sum or function is dict) and not kwargs:
            has_numbers = bool(self._tape.symbolic_in(args))
            if consumer := substitutes.for_consumer(function, args, has_numbers):
                slots[callee] = consumer
                return None
        if type(target) is not types.FunctionType and not (target in _PASSING_ON or self.calls.is_python_class(target)):
            self._in_compiled_code.add(id(frame))
            self._has_lazy_consumers |= _is_lazy_consumer(target, args) and not self._state.in_library
        if type(target) is types.FunctionType:
            other = self._replacement(target, args) if function is target or is_method else None
            if other is not None:
                slots[callee] = types.MethodType(other, function.__self__) if is_method else other
        elif other := substitutes.in_python(function):
            slots[callee] = other
        elif target in allowed.ITERATING and any(id(each) in self._tape.arrays for each in args):
            return lambda value: self._conversions.rows(value) if id(value) in self._tape.arrays else value
        elif target is map and args and (args[0] is float or args[0] is int):
            return lambda value: substitutes.called_from_python(value) if value is args[0] else value
        elif target in allowed.HIGHER_ORDER:
            return self._observable
        return None

    def _replacement(self, function: Any, args: Args) -> Any:
        inner = substitutes.for_wrapper(function)
        if inner is None:
            # A trace of torch's own step would freeze the step count.
            return replacement_for(function, type(args[0])) if args else None
        return self._state.find(inner, function.__name__, until_named=True) if self._state.has(function) else inner

    def _observable(self, value: object) -> object:
        is_hidden = callable(value) and not self.calls.is_harmless(value)
        return substitutes.called_from_python(value) if is_hidden else value


def call_operands(slots: Slots, instruction: Instruction) -> list[int]:
    """Return the indices of the slots that hold a call's callable and its arguments, `self` included."""
    end = instruction.top - (instruction.name == "CALL_KW")
    count = bytecode.starred_call_operands(instruction) if instruction.name.endswith("EX") else instruction.number + 2
    return [index for index in range(end - count, end) if slots[index] is not EMPTY]


def _is_plain_function(function: object) -> bool:
    """Return whether a callable is written in Python and has no attributes, so is no wrapper to be replaced."""
    function = function.__func__ if type(function) is types.MethodType else function
    return type(function) is types.FunctionType and not vars(function)


def _is_conversion(slots: Slots) -> bool:
    """Return whether a frame is that of a method such as `__index__`."""
    kind = type(objects.contents_of(slots[0]) if slots.function.__code__.co_argcount else None)
    return any(objects.class_attribute(kind, name) is slots.function for name in _CONVERSIONS)


def _is_lazy_consumer(function: object, args: Args) -> bool:
    """Return whether a call makes an iterator whose compiled code will work on what Python gives it."""
    if function is map and args:
        return not (_is_plain_function(args[0]) or args[0] is float or args[0] is int)
    return function in allowed.LAZY
