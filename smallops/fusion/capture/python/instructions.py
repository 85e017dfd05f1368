"""What each of Python's instructions reads and writes, given its operands. One that is not known is an obstacle."""

import functools
import importlib.util
import types
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch

from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.trees import Args, Kwargs, items_in, leaves
from smallops.dispatch.warned import CALLING
from smallops.fusion.capture.numbers import KINDS, Tape
from smallops.fusion.capture.python import allowed, attributes, bytecode, objects, substitutes
from smallops.fusion.capture.python.bytecode import Instruction
from smallops.fusion.capture.python.calls import Calls
from smallops.fusion.capture.python.frames import EMPTY, Slots
from smallops.fusion.capture.python.guards import ABSENT
from smallops.fusion.capture.python.locations import Location
from smallops.fusion.capture.python.tracing import call_muted
from smallops.fusion.capture.python.warning import Warner
from smallops.native.runtime import guards as kinds
from smallops.optim.optimizers import replacement_for

# These touch only the frame itself, or objects that they make. Each is the start of some names.
_HARMLESS = (
    *("LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT", "LOAD_LOCALS"),
    *("LOAD_CLOSURE", "LOAD_ASSERTION_ERROR", "LOAD_BUILD_CLASS", "STORE_NAME", "DELETE_NAME", "SETUP_ANNOTATIONS"),
    *("BUILD_", "LIST_APPEND", "LIST_TO_TUPLE", "SET_ADD", "MAP_ADD", "MAKE_", "SET_FUNCTION_ATTRIBUTE", "KW_NAMES"),
    *("COPY", "SWAP", "NOP", "NOT_TAKEN", "RESUME", "PUSH_", "POP_TOP", "POP_EXCEPT", "POP_ITER", "END_FOR"),
    *("END_SEND", "JUMP_FORWARD", "JUMP_BACKWARD_NO_INTERRUPT", "RETURN_CONST", "RETURN_GENERATOR"),
    *("RAISE_VARARGS", "RERAISE", "CHECK_E", "PREP_RERAISE_STAR", "WITH_EXCEPT_START", "CLEANUP_THROW"),
    *("FOR_ITER", "SEND"),  # the iterator was looked at when it was got
)
_IN_PLACE = range(13, 26)  # among the binary operators
# The interpreter itself reads the numbers that these return.
_CONVERTING = "index int float complex hash len length_hint eq ne lt le gt ge"
_CONVERSIONS = [f"__{name}__" for name in _CONVERTING.split()]
_PASSING_ON = (tuple, tuple.__new__, list, next, getattr)  # what the Python that they call returns
_TESTS = ("POP_JUMP", "TO_BOOL", "UNARY_NOT")  # they take an operand only for its truth
_BUILTINS = (types.BuiltinFunctionType, types.MethodDescriptorType)
_OF_A_WARNING = {"message", "category", "stacklevel", "source"}
_HAS_SPEC = 4  # a flag of `FORMAT_VALUE`

Action = Callable[["Instructions", FrameType, Slots, Instruction], None]


class NoConversions:
    """A subclass records what is done to changing arrays, and what takes values between tensors, arrays and numbers."""

    def substitute(self, function: Any, args: Args, kwargs: Kwargs) -> Callable[..., object] | None:
        """Return what to call in the place of a compiled function, if its result would otherwise go unseen."""
        is_known = function is torch.from_numpy or ((function is float or function is int) and len(args) == 1)
        return function if is_known else None

    def takes_index(self, array: object, key: object) -> bool:
        return False

    def takes_operands(self, left: object, right: object, is_in_place: bool, is_comparison: bool) -> bool:
        return False

    def operand(self, value: object) -> object:
        """Return what to put in the place of the first operand of an operator."""
        return value

    def rows(self, array: Any) -> list[object]:
        return list(array)


class Instructions:
    """A handler runs just before its instruction."""

    def __init__(self, calls: Calls, conversions: NoConversions, warner: Warner | None = None) -> None:
        self._warner = warner
        self.calls = calls
        self._state = calls.state
        self._tape = calls.tape
        self._conversions = conversions
        self._covered: dict[int, object] = {}  # the commonest builtins, by id, whose later calls need less of a look
        self._torch_ops: dict[int, object] = {}
        self._in_compiled_code: set[int] = set()  # the frames whose instruction may work on what it calls back for
        self._has_lazy_consumers = False
        self._lender = 0  # the frame whose instruction has lent numbers to torch

    def look(self, handler: Action, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self._in_compiled_code.discard(id(frame))
        if not self._tape.lent:
            self._lender = id(frame)
        elif id(frame) == self._lender or not self._state.in_library:
            self._tape.settle()
            self._lender = id(frame)
        handler(self, frame, slots, instruction)

    # Variables

    def _load_global(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        if self._state.variable(frame.f_globals, instruction.argument) is ABSENT:
            self._state.variable(frame.f_builtins, instruction.argument)

    def _store_global(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        if instruction.name.startswith("DELETE"):
            self._state.variable(frame.f_globals, instruction.argument)
        location = Location(kinds.LOOKUP, self._state.find(frame.f_globals, "globals()"), instruction.argument)
        self._state.assign(location, instruction.argument)

    def _load_cell(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        if id(cell := slots[instruction.number]) in self._state.found:
            self._state.read(Location(kinds.FIELD, cell, "cell_contents"), instruction.argument)

    def _store_cell(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        if instruction.name.startswith("DELETE"):
            self._load_cell(frame, slots, instruction)
        self._state.assign(Location(kinds.FIELD, slots[instruction.number], "cell_contents"), instruction.argument)

    def _import(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        relative = "." * slots[instruction.top - 2] + instruction.argument
        name = importlib.util.resolve_name(relative, frame.f_globals.get("__package__"))
        self._state.module(name)
        self._state.module(name.partition(".")[0])

    # Attributes and items

    def _load_attribute(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        holder = slots[instruction.top - 1]
        if id(holder) in self._tape.arrays and instruction.argument == "T":
            slots[instruction.top - 1] = self._conversions.operand(holder)
        else:
            self.calls.get_attribute(holder, instruction.argument)

    def _load_super_attribute(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        function, kind, holder = _operands(slots, instruction, 3)
        if function is not super:
            raise UnrecordableError(Code.UNSUPPORTED, "it has redefined `super`")
        self.calls.follow(attributes.read_past(self._state, kind, holder, instruction.argument))

    def _store_attribute(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        value, holder = _operands(slots, instruction, 2)
        self.calls.special(holder, "__setattr__", instruction.argument, value)

    def _delete_attribute(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self.calls.special(slots[instruction.top - 1], "__delattr__", instruction.argument)

    def _load_item(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        holder, *key = _operands(slots, instruction, count := 3 if instruction.name.endswith("SLICE") else 2)
        if type(holder) is np.ndarray and self._conversions.takes_index(holder, _subscript(key)):
            self.calls.hand_to_torch(key)
            slots[instruction.top - count] = self._conversions.operand(holder)
        else:
            self.calls.special(holder, "__getitem__", _subscript(key))

    def _store_item(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        value, holder, *key = _operands(slots, instruction, 4 if instruction.name.endswith("SLICE") else 3)
        self.calls.special(holder, "__setitem__", _subscript(key), value)

    def _delete_item(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        holder, key = _operands(slots, instruction, 2)
        self.calls.special(holder, "__delitem__", key)

    # Operators

    def _binary(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        left, right = _operands(slots, instruction, 2)
        is_arithmetic = instruction.name == "BINARY_OP"
        if is_arithmetic and instruction.number == bytecode.SUBSCRIPT:
            self._load_item(frame, slots, instruction)
            return
        is_in_place = is_arithmetic and instruction.number in _IN_PLACE
        is_comparison = not is_arithmetic
        if self._conversions.takes_operands(left, right, is_in_place, is_comparison):
            slots[instruction.top - 2] = self._conversions.operand(left)
        elif is_in_place and type(left) is list and type(right) in (list, tuple):
            self.calls.call(list.extend, (left, right), {})
        elif is_arithmetic and type(left) is type(right) and type(left) in (list, tuple):  # it can only join them
            self.calls.iterate(left)
            self.calls.iterate(right)
        else:
            self._operate(left, right)
            if is_in_place:
                self._state.write(left)

    def _operate(self, left: object, right: object) -> None:
        number, other = (left, right) if self._tape.is_symbolic(left) else (right, left)
        if not self._tape.is_symbolic(number):
            self.calls.operate(left, right)
        elif issubclass(type(other), torch.Tensor):
            self.calls.hand_to_torch((left, right))
        elif type(number) in (int, float) and objects.has_only_attributes(type(other)):  # whose methods are observed
            self.calls.operate(other)
        else:
            self.calls.operate(left, right)

    def _unary(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        operand = slots[instruction.top - 1]
        if self._tape.varies(operand) and not instruction.name.startswith(("FORMAT", "CONVERT")):
            slots[instruction.top - 1] = self._conversions.operand(operand)
        else:
            self.calls.operate(operand)

    def _format(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        has_spec = instruction.name == "FORMAT_WITH_SPEC" or instruction.number & _HAS_SPEC
        self.calls.operate(slots[instruction.top - (2 if has_spec else 1)])

    def _contains(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        item, container = _operands(slots, instruction, 2)
        self._in_compiled_code.add(id(frame))
        if type(container) is not dict and self._state.special_method(container, "__contains__") is ABSENT:
            self.calls.operate(item, container)
        self.calls.special(container, "__contains__", item)

    def _is(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        operands = _operands(slots, instruction, 2)
        if operands[0] is not operands[1] and all(type(each) in KINDS for each in operands):
            self._tape.pin(operands)
            compare_originals(self._tape, slots, instruction)
        self.calls.compare_identities(*operands)

    def _measure(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        if id(item := slots[instruction.top - 1]) in self._tape.arrays and instruction.name.startswith(_TESTS):
            slots[instruction.top - 1] = self._tape.compute(bool, item)
        else:
            self.calls.measure(item)

    def _iterate(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        if id(item := slots[instruction.top - 1]) in self._tape.arrays:
            slots[instruction.top - 1] = self._conversions.rows(item)
        else:
            self.calls.iterate(item)

    def _merge(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self.calls.iterate(mapping := slots[instruction.top - 1])
        self.calls.get_attribute(mapping, "keys")

    def _loop(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        """It only counts, so that no loop goes on for ever while signals wait. And `Facts` hears of it."""

    def _hash(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        count = instruction.number if instruction.name.startswith("BUILD") else 1
        step = 2 if "MAP" in instruction.name else 1
        self._tape.pin(_operands(slots, instruction, count * step)[::step] if self._tape.numbers else ())

    def _hash_all(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self._iterate(frame, slots, instruction)
        self._in_compiled_code.add(id(frame))
        self.calls.hand_over([slots[instruction.top - 1]])

    def _give_back(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        """The caller may be compiled code, such as `max`."""
        value, caller = slots[instruction.top - 1], frame.f_back or frame
        if self._has_lazy_consumers or id(caller) in self._in_compiled_code:
            self.calls.hand_over([value])
            return
        parts = [each for each in leaves(value) if id(each) not in self._tape.arrays] if self._tape.arrays else [value]
        numbers = self.calls.guard_all(parts)
        if numbers and (self.calls.caches_results or caller.f_code is CALLING or _is_conversion(slots)):
            self._tape.pin(numbers)

    def _with(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self.calls.special(manager := slots[instruction.top - 1], "__enter__")
        self._state.special_method(manager, "__exit__")

    def _match_class(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        subject, kind, names = _operands(slots, instruction, 3)
        self.calls.call(isinstance, (subject, kind), {})
        positional = self._state.class_attribute(kind, "__match_args__") if instruction.number else ABSENT
        for name in (*(() if positional is ABSENT else positional[: instruction.number]), *names):
            self.calls.get_attribute(subject, name)

    def _match_keys(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self.calls.iterate(subject := slots[instruction.top - 2])
        self.calls.get_attribute(subject, "get")

    def _unknown(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        raise UnrecordableError(Code.UNSUPPORTED, f"it cannot follow Python's instruction {instruction.name}")

    # Calls

    def _call(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        end = instruction.top - (instruction.name == "CALL_KW")
        operands = slots.read(end - instruction.number - 2, end)
        function = operands[1] if operands[0] is EMPTY else operands[0]
        if id(function) in self._torch_ops:
            self._in_compiled_code.add(id(frame))
            self.calls.hand_to_torch([each for each in operands if each is not function and each is not EMPTY])
            self._listen(slots, end - instruction.number - 2 + (operands[0] is EMPTY))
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
            values, count = [slots[index] for index in indices], len(indices) - len(names)
            return tuple(values[:count]), dict(zip(names, values[count:], strict=True))

        if self._converts(slots, callee, *arguments()):
            return
        if adapt := self._substitute(frame, slots, callee, *arguments()):
            for index in indices:
                slots[index] = adapt(slots[index])
        self._observe_call(frame, slots, slots[callee], *arguments())
        if id(function) in self._torch_ops:
            self._listen(slots, callee)

    def _listen(self, slots: Slots, callee: int) -> None:
        if self._warner:
            slots[callee] = self._warner.listened_to(slots[callee])

    def _call_starred(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        callee, positional, *named = call_operands(slots, instruction)
        self.calls.iterate(slots[positional])
        if type(slots[positional]) not in (tuple, list, torch.Size):  # it will be run through before the call, unseen
            slots[callee] = substitutes.called_from_python(slots[callee])
            return
        args, kwargs = tuple(slots[positional]), slots[named[0]] if named else {}
        if self._converts(slots, callee, args, kwargs):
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

    def _converts(self, slots: Slots, callee: int, args: Any, kwargs: Any) -> bool:
        """If a call warns, or converts between tensors, arrays and numbers, put one in its slot that is recorded."""
        if slots[callee] is warnings.warn and kwargs.keys() <= _OF_A_WARNING:
            self.calls.hand_over((args, kwargs))
            if warner := self._warner:
                slots[callee] = lambda *_, **__: call_muted(functools.partial(warner.warn, *args, **kwargs))
            return True
        if other := self._conversions.substitute(slots[callee], args, kwargs):
            self.calls.lend(each for each in self._looked_into((args, kwargs)) if type(each) is not np.ndarray)
            slots[callee] = other
        return other is not None

    def _looked_into(self, value: object) -> Iterator[object]:
        if type(value) not in (tuple, list, dict):
            yield value
            return
        self._state.contents(value)
        for item in items_in(value):
            yield from self._looked_into(item)

    def _substitute(
        self, frame: FrameType, slots: Slots, callee: int, args: Any, kwargs: Any
    ) -> Callable[[object], object] | None:
        """Put another callable in a call's slot if need be. Return how its arguments must be replaced, if they must."""
        function = slots[callee]
        target, args, _ = self.calls.resolve(function, args, kwargs)
        is_method = type(function) is types.MethodType and function.__func__ is target
        if (function is sum or function is dict) and not kwargs:
            has_numbers = bool(self._tape.symbolic_in(args))
            if consumer := substitutes.for_consumer(function, args, has_numbers):
                slots[callee] = consumer
                return None
        if type(target) is not types.FunctionType and not (target in _PASSING_ON or self.calls.is_pythons(target)):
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


_HANDLERS: dict[str, Action] = {
    name: handler
    for handler, names in {
        Instructions._load_global: "LOAD_GLOBAL LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS",
        Instructions._store_global: "STORE_GLOBAL DELETE_GLOBAL",
        Instructions._load_cell: "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF",
        Instructions._store_cell: "STORE_DEREF DELETE_DEREF",
        Instructions._import: "IMPORT_NAME",
        Instructions._load_attribute: "LOAD_ATTR LOAD_METHOD IMPORT_FROM",
        Instructions._load_super_attribute: "LOAD_SUPER_ATTR",
        Instructions._store_attribute: "STORE_ATTR",
        Instructions._delete_attribute: "DELETE_ATTR",
        Instructions._load_item: "BINARY_SUBSCR BINARY_SLICE",
        Instructions._store_item: "STORE_SUBSCR STORE_SLICE",
        Instructions._delete_item: "DELETE_SUBSCR",
        Instructions._binary: "BINARY_OP COMPARE_OP",
        Instructions._unary: "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT CONVERT_VALUE FORMAT_SIMPLE",
        Instructions._format: "FORMAT_VALUE FORMAT_WITH_SPEC",
        Instructions._contains: "CONTAINS_OP",
        Instructions._is: "IS_OP",
        Instructions._measure: "UNARY_NOT TO_BOOL GET_LEN MATCH_MAPPING MATCH_SEQUENCE",
        Instructions._iterate: "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND",
        Instructions._hash: "BUILD_SET BUILD_MAP SET_ADD MAP_ADD",
        Instructions._hash_all: "SET_UPDATE",
        Instructions._merge: "DICT_MERGE DICT_UPDATE",
        Instructions._loop: "JUMP_BACKWARD",
        Instructions._give_back: "RETURN_VALUE YIELD_VALUE",
        Instructions._with: "BEFORE_WITH LOAD_SPECIAL",
        Instructions._match_class: "MATCH_CLASS",
        Instructions._match_keys: "MATCH_KEYS",
        Instructions._call: "PRECALL CALL CALL_KW",
        Instructions._call_starred: "CALL_FUNCTION_EX",
    }.items()
    for name in names.split()
}


def handler_of(instruction: Instruction) -> Action | None:
    name = instruction.name
    if name == "CALL" and bytecode.HAS_PRECALL:
        return None
    if "JUMP" in name and "_IF_" in name:
        return (
            Instructions._measure if not name.endswith("NONE") else Instructions._loop if "BACKWARD" in name else None
        )
    if name.startswith("CALL_INTRINSIC"):  # the others only make things, such as a tuple of a list
        return Instructions._unary if name.endswith("1") and instruction.number == bytecode.UNARY_POSITIVE else None
    return _HANDLERS.get(name) or (None if name.startswith(_HARMLESS) else Instructions._unknown)


def _operands(slots: Slots, instruction: Instruction, count: int) -> list[Any]:
    return slots.read(instruction.top - count, instruction.top)


def call_operands(slots: Slots, instruction: Instruction) -> list[int]:
    """Return the slots of the callable and of its arguments. One beside the callable is empty, unless it is `self`."""
    end = instruction.top - (instruction.name == "CALL_KW")
    count = bytecode.starred_call_operands(instruction) if instruction.name.endswith("EX") else instruction.number + 2
    return [index for index in range(end - count, end) if slots[index] is not EMPTY]


def compare_originals(tape: Tape, slots: Slots, instruction: Instruction) -> None:
    """Have an `is` give what it would if symbolic numbers were no copies."""
    for index in range(instruction.top - 2, instruction.top):
        if tape.is_symbolic(slots[index]):
            slots[index] = tape.plain(slots[index])


def is_call(instruction: Instruction) -> bool:
    return _HANDLERS.get(instruction.name) in (Instructions._call, Instructions._call_starred)


def _is_plain_function(function: object) -> bool:
    """Return whether it is written in Python, and is no wrapper of the kind that may be redirected."""
    function = function.__func__ if type(function) is types.MethodType else function
    return type(function) is types.FunctionType and not vars(function)


def _subscript(operands: list[object]) -> object:
    return operands[0] if len(operands) == 1 else slice(*operands)


def _is_conversion(slots: Slots) -> bool:
    """Return whether a frame is that of a method such as `__index__`."""
    if not slots.function.__code__.co_argcount:
        return False
    kind = type(objects.contents_of(slots[0]))
    return any(objects.class_attribute(kind, name) is slots.function for name in _CONVERSIONS)


def _is_lazy_consumer(function: object, args: Args) -> bool:
    """Return whether a call makes an iterator whose compiled code will work on what Python gives it."""
    if function is map and args:
        return not (_is_plain_function(args[0]) or args[0] is float or args[0] is int)
    return function in allowed.LAZY
