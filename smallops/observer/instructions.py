"""Guards what each of Python's instructions reads and writes. An unknown instruction is an obstacle."""

import importlib.util
from types import FrameType
from typing import Any

import numpy as np
import torch

from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.native.runtime import guards as kinds
from smallops.observer import attributes, bytecode, objects
from smallops.observer.bytecode import Instruction
from smallops.observer.call_instructions import HANDLERS, CallInstructions, Handler, handles
from smallops.observer.frames import Slots
from smallops.observer.guards import ABSENT
from smallops.observer.locations import Location
from smallops.observer.tape import KINDS, Tape

# These touch only the frame itself, or objects that they make. Each is a prefix of instruction names.
_HARMLESS = (
    *("LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT", "LOAD_LOCALS"),
    *("LOAD_CLOSURE", "LOAD_ASSERTION_ERROR", "LOAD_BUILD_CLASS", "STORE_NAME", "DELETE_NAME", "SETUP_ANNOTATIONS"),
    *("BUILD_", "LIST_APPEND", "LIST_TO_TUPLE", "SET_ADD", "MAP_ADD", "MAKE_", "SET_FUNCTION_ATTRIBUTE", "KW_NAMES"),
    *("COPY", "SWAP", "NOP", "NOT_TAKEN", "RESUME", "PUSH_", "POP_TOP", "POP_EXCEPT", "POP_ITER", "END_FOR"),
    *("END_SEND", "JUMP_FORWARD", "JUMP_BACKWARD_NO_INTERRUPT", "RETURN_CONST", "RETURN_GENERATOR"),
    *("RAISE_VARARGS", "RERAISE", "CHECK_E", "PREP_RERAISE_STAR", "WITH_EXCEPT_START", "CLEANUP_THROW"),
    *("FOR_ITER", "SEND"),  # the iterable was guarded when its iterator was made
)
_IN_PLACE = range(13, 26)  # as arguments of `BINARY_OP`
_TESTS = ("POP_JUMP", "TO_BOOL", "UNARY_NOT")  # these use only an operand's truth
_TUPLES = (tuple, torch.Size)
_HAS_SPEC = 4  # a flag of `FORMAT_VALUE`


class Instructions(CallInstructions):
    """The handlers of Python's instructions. Each runs just before its instruction, and may replace operands."""

    # Variables

    @handles("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    def _load_global(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        if self._state.global_name(frame.f_globals, instruction.argument) is ABSENT:
            self._state.global_name(frame.f_builtins, instruction.argument)

    @handles("STORE_GLOBAL", "DELETE_GLOBAL")
    def _store_global(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        if instruction.name.startswith("DELETE"):
            self._state.global_name(frame.f_globals, instruction.argument)
        location = Location(kinds.LOOKUP, self._state.find(frame.f_globals, "globals()"), instruction.argument)
        self._state.assign(location, instruction.argument)

    @handles("STORE_DEREF", "DELETE_DEREF")
    def _store_cell(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        if instruction.name.startswith("DELETE"):
            self._load_cell(frame, slots, instruction)
        self._state.assign(Location(kinds.FIELD, slots[instruction.number], "cell_contents"), instruction.argument)

    @handles("IMPORT_NAME")
    def _import(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        relative = "." * slots[instruction.top - 2] + instruction.argument
        name = importlib.util.resolve_name(relative, frame.f_globals.get("__package__"))
        self._state.import_module(name)
        self._state.import_module(name.partition(".")[0])

    # Attributes and items

    @handles("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    def _load_attribute(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        holder = slots[instruction.top - 1]
        if id(holder) in self._tape.arrays and instruction.argument == "T":
            slots[instruction.top - 1] = self._conversions.operand(holder)
        else:
            self.calls.get_attribute(holder, instruction.argument)

    @handles("LOAD_SUPER_ATTR")
    def _load_super_attribute(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        function, kind, holder = _operands(slots, instruction, 3)
        if function is not super:
            raise UnrecordableError(Code.UNSUPPORTED, "it has redefined `super`")
        self.calls.go_on_to(attributes.read_through_super(self._state, kind, holder, instruction.argument))

    @handles("STORE_ATTR")
    def _store_attribute(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        value, holder = _operands(slots, instruction, 2)
        self.calls.special(holder, "__setattr__", instruction.argument, value)

    @handles("DELETE_ATTR")
    def _delete_attribute(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self.calls.special(slots[instruction.top - 1], "__delattr__", instruction.argument)

    @handles("BINARY_SUBSCR", "BINARY_SLICE")
    def _load_item(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        count = 3 if instruction.name.endswith("SLICE") else 2
        holder, *key = _operands(slots, instruction, count)
        if type(holder) is np.ndarray and self._conversions.takes_index(holder, _subscript(key)):
            self.calls.hand_to_torch(key)
            slots[instruction.top - count] = self._conversions.operand(holder)
        elif type(holder) is torch.Size:
            self.calls.hand_over([_subscript(key)])
        else:
            self.calls.special(holder, "__getitem__", _subscript(key))

    @handles("STORE_SUBSCR", "STORE_SLICE")
    def _store_item(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        value, holder, *key = _operands(slots, instruction, 4 if instruction.name.endswith("SLICE") else 3)
        self.calls.special(holder, "__setitem__", _subscript(key), value)

    @handles("DELETE_SUBSCR")
    def _delete_item(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        holder, key = _operands(slots, instruction, 2)
        self.calls.special(holder, "__delitem__", key)

    # Operators

    @handles("BINARY_OP", "COMPARE_OP")
    def _binary(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        left, right = _operands(slots, instruction, 2)
        is_arithmetic = instruction.name == "BINARY_OP"
        if is_arithmetic and instruction.number == bytecode.SUBSCRIPT:
            self._load_item(frame, slots, instruction)
            return
        is_in_place = is_arithmetic and instruction.number in _IN_PLACE
        if self._conversions.takes_operands(left, right, is_in_place, is_comparison=not is_arithmetic):
            slots[instruction.top - 2] = self._conversions.operand(left)
        elif is_in_place and type(left) is list and type(right) in (list, tuple):
            self.calls.call(list.extend, (left, right), {})
        elif is_arithmetic and _are_joined(left, right):
            self.calls.iterate(left)
            self.calls.iterate(right)
        else:
            self._operate(left, right)
            if is_in_place:
                self._state.write(left)
            if is_arithmetic and (operand := self._conversions.constant_operand(left, right)) is not left:
                slots[instruction.top - 2] = operand

    def _operate(self, left: object, right: object) -> None:
        number, other = (left, right) if self._tape.is_symbolic(left) else (right, left)
        is_symbolic = self._tape.is_symbolic(number)
        if is_symbolic and issubclass(type(other), torch.Tensor):
            self.calls.hand_to_torch((left, right))
        elif is_symbolic and type(number) in (int, float) and objects.has_only_attributes(type(other)):
            self.calls.operate(other)  # its methods are observed, so the number need not be pinned
        else:
            self.calls.operate(left, right)

    @handles("UNARY_NEGATIVE", "UNARY_POSITIVE", "UNARY_INVERT", "CONVERT_VALUE", "FORMAT_SIMPLE")
    def _unary(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        operand = slots[instruction.top - 1]
        if self._tape.varies(operand) and not instruction.name.startswith(("FORMAT", "CONVERT")):
            slots[instruction.top - 1] = self._conversions.operand(operand)
        else:
            self.calls.operate(operand)

    @handles("FORMAT_VALUE", "FORMAT_WITH_SPEC")
    def _format(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        has_spec = instruction.name == "FORMAT_WITH_SPEC" or instruction.number & _HAS_SPEC
        self.calls.operate(slots[instruction.top - (2 if has_spec else 1)])

    @handles("CONTAINS_OP")
    def _contains(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        item, container = _operands(slots, instruction, 2)
        self._in_compiled_code.add(id(frame))
        if type(container) is not dict and self._state.special_method(container, "__contains__") is ABSENT:
            self.calls.operate(item, container)
        self.calls.special(container, "__contains__", item)

    @handles("IS_OP")
    def _is(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        operands = _operands(slots, instruction, 2)
        if operands[0] is not operands[1] and all(type(each) in KINDS for each in operands):
            self._tape.pin(operands)
            compare_originals(self._tape, slots, instruction)
        self.calls.compare_identities(*operands)

    @handles("UNARY_NOT", "TO_BOOL", "GET_LEN", "MATCH_MAPPING", "MATCH_SEQUENCE")
    def _measure(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        if id(item := slots[instruction.top - 1]) in self._tape.arrays and instruction.name.startswith(_TESTS):
            slots[instruction.top - 1] = self._tape.compute(bool, item)
        else:
            self.calls.measure(item)

    @handles("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND")
    def _iterate(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        if id(item := slots[instruction.top - 1]) in self._tape.arrays:
            slots[instruction.top - 1] = self._conversions.rows(item)
        else:
            self.calls.iterate(item)

    @handles("DICT_MERGE", "DICT_UPDATE")
    def _merge(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self.calls.iterate(mapping := slots[instruction.top - 1])
        self.calls.get_attribute(mapping, "keys")

    @handles("JUMP_BACKWARD")
    def _loop(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        """Do nothing. Having a handler makes each turn count, so that no loop runs for ever while signals wait."""

    @handles("BUILD_SET", "BUILD_MAP", "SET_ADD", "MAP_ADD")
    def _hash(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        count = instruction.number if instruction.name.startswith("BUILD") else 1
        step = 2 if "MAP" in instruction.name else 1
        if step == 1:  # a set's order depends on addresses
            self._state.note_exposed_address()
        self._tape.pin(_operands(slots, instruction, count * step)[::step] if self._tape.numbers else ())

    @handles("SET_UPDATE")
    def _hash_all(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self._iterate(frame, slots, instruction)
        self._state.note_exposed_address()
        self._in_compiled_code.add(id(frame))
        self.calls.hand_over([slots[instruction.top - 1]])

    @handles("BEFORE_WITH", "LOAD_SPECIAL")
    def _with(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self.calls.special(manager := slots[instruction.top - 1], "__enter__")
        self._state.special_method(manager, "__exit__")

    @handles("MATCH_CLASS")
    def _match_class(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        subject, kind, names = _operands(slots, instruction, 3)
        self.calls.call(isinstance, (subject, kind), {})
        positional = self._state.class_attribute(kind, "__match_args__") if instruction.number else ABSENT
        for name in (*(() if positional is ABSENT else positional[: instruction.number]), *names):
            self.calls.get_attribute(subject, name)

    @handles("MATCH_KEYS")
    def _match_keys(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self.calls.iterate(subject := slots[instruction.top - 2])
        self.calls.get_attribute(subject, "get")


def handler_of(instruction: Instruction) -> Handler | None:
    """Return the method to run before an instruction, or None if the instruction needs no look."""
    name = instruction.name
    if name == "CALL" and bytecode.HAS_PRECALL:
        return None
    if "JUMP" in name and "_IF_" in name:
        if not name.endswith("NONE"):
            return HANDLERS["TO_BOOL"]
        return HANDLERS["JUMP_BACKWARD"] if "BACKWARD" in name else None
    if name.startswith("CALL_INTRINSIC"):  # the others only make things, such as a tuple of a list
        is_positive = name.endswith("1") and instruction.number == bytecode.UNARY_POSITIVE
        return HANDLERS["UNARY_POSITIVE"] if is_positive else None
    return HANDLERS.get(name) or (None if name.startswith(_HARMLESS) else _refuse)


def _refuse(_: Instructions, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
    raise UnrecordableError(Code.UNSUPPORTED, f"it cannot follow Python's instruction {instruction.name}")


def _operands(slots: Slots, instruction: Instruction, count: int) -> list[Any]:
    return slots.read(instruction.top - count, instruction.top)


def compare_originals(tape: Tape, slots: Slots, instruction: Instruction) -> None:
    """Replace the symbolic operands of an `is` by their originals, so that it gives the answer as written."""
    for index in range(instruction.top - 2, instruction.top):
        if tape.is_symbolic(slots[index]):
            slots[index] = tape.plain(slots[index])


def _are_joined(left: object, right: object) -> bool:
    """Return whether an operator can only concatenate two operands."""
    return type(left) is type(right) is list or (type(left) in _TUPLES and type(right) in _TUPLES)


def _subscript(operands: list[object]) -> object:
    return operands[0] if len(operands) == 1 else slice(*operands)
