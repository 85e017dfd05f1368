"""Watches the Python of a recording run, one instruction at a time. An instruction that it does not know stops it."""

import functools
import importlib.util
import types
from collections.abc import Callable, Container
from types import CodeType, FrameType
from typing import Any

import torch

from smallops.fusion.capture import allowed, attributes, bytecode, objects, substitutes
from smallops.fusion.capture.bytecode import Instruction
from smallops.fusion.capture.calls import Calls
from smallops.fusion.capture.frames import EMPTY, Slots
from smallops.fusion.capture.guards import ABSENT
from smallops.fusion.capture.libraries import Trust, as_written, is_library, library_path, trust_in
from smallops.fusion.capture.state import State
from smallops.fusion.capture.tracing import Tracer
from smallops.fusion.graph import UnrecordableError
from smallops.fusion.numbers import Tape, is_stand_in, pinned_in_place

MAX_INSTRUCTIONS = 1_000_000  # of those that are observed, between one op and the next

# These touch only the frame itself, or objects that they make.
_HARMLESS = (
    *("LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT", "LOAD_LOCALS"),
    *("LOAD_CLOSURE", "LOAD_ASSERTION_ERROR", "LOAD_BUILD_CLASS", "STORE_NAME", "DELETE_NAME", "SETUP_ANNOTATIONS"),
    *("BUILD_", "LIST_APPEND", "LIST_TO_TUPLE", "SET_ADD", "MAP_ADD", "MAKE_", "SET_FUNCTION_ATTRIBUTE", "KW_NAMES"),
    *(
        "COPY",
        "SWAP",
        "NOP",
        "NOT_TAKEN",
        "RESUME",
        "PUSH_",
        "POP_TOP",
        "POP_EXCEPT",
        "POP_ITER",
        "END_FOR",
        "END_SEND",
    ),
    *("JUMP_FORWARD", "JUMP_BACKWARD_NO_INTERRUPT", "RETURN_CONST", "RETURN_GENERATOR"),
    *("RAISE_VARARGS", "RERAISE", "CHECK_E", "PREP_RERAISE_STAR", "WITH_EXCEPT_START", "CLEANUP_THROW"),
    *("FOR_ITER", "SEND"),  # the iterator was looked at when it was got
)
_UNBOUND = (types.BuiltinFunctionType, types.MethodDescriptorType)
_MODULE_LOOKUP = torch.nn.Module.__getattr__.__code__
_SUBSCRIPT, _IN_PLACE = 26, range(13, 26)  # among the binary operators

Handler = Callable[["Observer", FrameType, Slots, Instruction], None]


class _Code:
    """What is known of some code, which this keeps alive."""

    def __init__(self, code: CodeType) -> None:
        self.code, self.trust, self.library = code, trust_in(code), library_path(code.co_filename) or ""
        self.parameters = list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        self.inner = [id(each) for each in code.co_consts if isinstance(each, CodeType)]
        self.cells = [index for index, name in enumerate(bytecode.variable_names(code)) if name in code.co_cellvars]

    @functools.cached_property
    def handlers(self) -> dict[int, tuple[Handler, Instruction]]:
        listed = bytecode.instructions(self.code).items()
        start = next((offset for offset, each in listed if each.name == "RETURN_GENERATOR"), -1)  # it moves the frame
        return {offset: (handler, each) for offset, each in listed if offset > start and (handler := _handler_of(each))}


@functools.lru_cache(maxsize=4096)
def _analyse(code: CodeType, _: int) -> _Code:
    """Equal code may come from two files, so its id is part of the key."""
    return _Code(code)


_UNSEEN: Any = None, None, None


class Observer:
    """Turns what the function reads into the guards of a `State`, and calls `on_obstacle` at what no replay could do.

    `redirect` is given each Python function that is called, and its first argument. It may return one to call instead.
    """

    def __init__(
        self, state: State, calls: Calls, tape: Tape, on_obstacle: Callable[[str], None], redirect: Callable[..., Any]
    ) -> None:
        self._state, self._calls, self._tape = state, calls, tape
        self._on_obstacle, self._redirect = on_obstacle, redirect
        self._covered: dict[int, Any] = {}  # by id, like the next
        self._torch_ops: dict[int, Any] = {}
        self._lookups: set[tuple[int, str, int]] = set()
        self._codes: dict[int, _Code] = {}
        self._frames: dict[int, tuple[_Code, Trust, Slots | None]] = {}  # by id, until another frame takes that
        self._entered: set[int] = set()  # the ids of the functions that are guarded
        self._made_here: set[int] = set()  # the ids of cells, and of code of which the call may have made functions
        self._tracer: Any = None
        self._has_started = self._has_failed = False
        self.instructions_left = MAX_INSTRUCTIONS

    def start(self) -> None:
        self._tracer = Tracer(self)

    def stop(self) -> bool:
        """Return whether it has seen all that ran. A debugger can keep it from that."""
        if self._tracer:
            self._tracer.stop()
        return self._has_started and self._tracer.is_complete

    def give_up(self) -> None:
        """The rest of the call runs as written. It is followed only to keep stand-ins from reaching compiled code."""
        self._has_failed = True
        if not self._tape.inputs or self.instructions_left < 0:
            self.stop()

    # What the tracer reports

    def enters(self, frame: FrameType) -> Container[int]:
        code, caller = frame.f_code, frame.f_back or frame
        known = self._codes.get(id(code)) or self._codes.setdefault(id(code), _analyse(code, id(code)))
        self._has_started |= code is as_written.__code__
        above, caller_trust, _ = self._frames.get(id(caller), _UNSEEN)
        caller_trust = caller_trust if above and above.code is caller.f_code else Trust.SKIPPED
        trust = Trust.OPAQUE if caller_trust is Trust.OPAQUE else known.trust
        if trust is Trust.SKIPPED_FOR_LIBRARIES:
            trust = Trust.SKIPPED if is_library(caller.f_code) else Trust.OBSERVED
        if trust is Trust.OBSERVED and caller_trust is Trust.SKIPPED and known.library:
            is_ours = id(Slots(frame).function) in self._state.found or id(code) in self._made_here
            trust = Trust.OBSERVED if is_ours or code is as_written.__code__ else Trust.SKIPPED
        if code is _MODULE_LOOKUP and trust is Trust.OBSERVED and self._is_repeated(Slots(frame)):
            trust = caller_trust = Trust.SKIPPED
        if trust is Trust.OBSERVED and self._has_started:
            self._frames[id(frame)] = known, trust, (slots := Slots(frame))
            self._attempt(Observer._enter, frame, slots, known)
            return known.handlers
        self._frames[id(frame)] = known, trust, None
        is_called_directly = caller_trust is Trust.OBSERVED and trust is Trust.SKIPPED
        if is_called_directly and not known.library.startswith("smallops/"):
            self._attempt(Observer._enter_skipped, frame, Slots(frame), known)
        elif code.co_name == "_find_and_load" and caller_trust is not Trust.OPAQUE and self._has_started:
            self._attempt(Observer._enter_import, frame, Slots(frame), known)
        return ()

    def executes(self, frame: FrameType, offset: int) -> bool:
        known, _, slots = self._frames.get(id(frame), _UNSEEN)
        if slots is None or known.code is not frame.f_code:
            return True
        if offset not in known.handlers:
            return False
        handler, instruction = known.handlers[offset]
        self._state.in_library = bool(known.library)
        self.instructions_left -= 1
        if self.instructions_left < 0:
            self._on_obstacle(f"it runs more than {MAX_INSTRUCTIONS:,} steps of Python between two ops")
        self._attempt(handler, frame, slots, instruction)
        if self._has_failed and handler in (Observer._call, Observer._call_starred):
            self._pin_arguments(slots, instruction)
        return True

    def _is_repeated(self, slots: Slots) -> bool:
        """Return whether a module has already been asked for this part. That would be a quarter of all instructions."""
        module, name = slots.read(0, 2)
        lookup, count = (id(module), name, self._state.write_count), len(self._lookups)
        self._lookups.add(lookup)
        return len(self._lookups) == count and id(module) in self._state.found

    def _attempt(self, handler: Callable[..., None], frame: FrameType, slots: Slots, detail: Any) -> None:
        if self._has_failed:
            return None
        try:
            return handler(self, frame, slots, detail)
        except UnrecordableError as error:
            reason = str(error)
        except Exception as error:  # most likely the instruction is about to raise its own
            reason = f"it cannot follow a line ({type(error).__name__}: {error})"
        self._on_obstacle(reason)

    # Frames

    def _enter(self, frame: FrameType, slots: Slots, known: _Code) -> None:
        self._made_here.update(known.inner, [id(slots[index]) for index in known.cells])
        if id(function := slots.function) not in self._entered:
            if id(known.code) not in self._made_here:
                self._state.find(function, known.code.co_qualname)
            if id(function) in self._state.found:
                self._entered.add(id(function))
                self._guard_function(function)
            for index, parameter in enumerate(known.parameters if known.code is not as_written.__code__ else ()):
                self._state.name(_variable(slots, index, known.code, parameter), parameter)
        if known.parameters == [".0"]:  # a generator expression's iterable, which Python 3.15 opens unobserved
            self._calls.iterate(slots[0])

    def _guard_function(self, function: types.FunctionType) -> None:
        state, code = self._state, function.__code__
        state.field(function, "__code__", f"{code.co_qualname}.__code__")
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):
                state.contents(state.field(function, defaults, f"{code.co_qualname}.{defaults}"))
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._made_here:
                state.find(cell, variable)

    def _enter_skipped(self, frame: FrameType, slots: Slots, known: _Code) -> None:
        code, state = known.code, self._state
        for index, parameter in enumerate(code.co_varnames[: bytecode.parameter_count(code)]):
            self._calls.hand_over(_variable(slots, index, code, parameter), may_be_used=False)
        if code.co_freevars and id(slots.function) in state.found:  # so that a decorated function is observed
            for variable, cell in zip(code.co_freevars, slots.function.__closure__ or (), strict=True):
                state.find(objects.stored_attribute(cell, "cell_contents"), variable)

    def _enter_import(self, frame: FrameType, slots: Slots, known: _Code) -> None:
        self._state.in_library = True
        self._state.module(slots[0])

    # Variables

    def _load_global(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        if self._state.variable(frame.f_globals, instruction.argument) is ABSENT:
            self._state.variable(frame.f_builtins, instruction.argument)

    def _store_global(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self._state.variable(frame.f_globals, instruction.argument)
        self._state.write(frame.f_globals, instruction.argument)

    def _load_cell(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        if id(cell := slots[instruction.number]) in self._state.found:
            self._state.field(cell, "cell_contents", instruction.argument)

    def _store_cell(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self._load_cell(frame, slots, instruction)
        self._state.write(slots[instruction.number], "cell_contents")

    def _import(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        relative = "." * slots[instruction.top - 2] + instruction.argument
        name = importlib.util.resolve_name(relative, frame.f_globals.get("__package__"))
        self._state.module(name)
        self._state.module(name.partition(".")[0])

    # Attributes and items

    def _load_attribute(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self._calls.get_attribute(slots[instruction.top - 1], instruction.argument)

    def _load_super_attribute(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        function, kind, holder = _operands(slots, instruction, 3)
        if function is not super:
            raise UnrecordableError("it has redefined `super`")
        self._calls.follow(attributes.read_past(self._state, kind, holder, instruction.argument))

    def _store_attribute(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        value, holder = _operands(slots, instruction, 2)
        self._calls.special(holder, "__setattr__", instruction.argument, value)

    def _delete_attribute(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self._calls.special(slots[instruction.top - 1], "__delattr__", instruction.argument)

    def _load_item(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        holder, *key = _operands(slots, instruction, 3 if instruction.name.endswith("SLICE") else 2)
        self._calls.special(holder, "__getitem__", _subscript(key))

    def _store_item(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        value, holder, *key = _operands(slots, instruction, 4 if instruction.name.endswith("SLICE") else 3)
        self._calls.special(holder, "__setitem__", _subscript(key), value)

    def _delete_item(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        holder, key = _operands(slots, instruction, 2)
        self._calls.special(holder, "__delitem__", key)

    # Operators

    def _binary(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        left, right = _operands(slots, instruction, 2)
        is_arithmetic = instruction.name == "BINARY_OP"
        if is_arithmetic and instruction.number == _SUBSCRIPT:
            self._calls.special(left, "__getitem__", right)
            return
        self._calls.hand_over_operands(left, right)
        if is_arithmetic and instruction.number in _IN_PLACE:
            self._state.write(left)

    def _unary(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        has_format = instruction.name == "FORMAT_WITH_SPEC" or (
            instruction.name == "FORMAT_VALUE" and instruction.number & 4
        )
        self._calls.hand_over_operands(slots[instruction.top - 1 - bool(has_format)])

    def _contains(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        item, container = _operands(slots, instruction, 2)
        if type(container) is not dict and self._state.special_method(container, "__contains__") is ABSENT:
            self._calls.hand_over_operands(item, container)
        self._calls.special(container, "__contains__", item)

    def _is(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self._calls.compare_identities(*_operands(slots, instruction, 2))

    def _measure(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self._calls.measure(slots[instruction.top - 1])

    def _iterate(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self._calls.iterate(slots[instruction.top - 1])

    def _merge(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self._calls.iterate(mapping := slots[instruction.top - 1])
        self._calls.get_attribute(mapping, "keys")

    def _loop(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        """It only counts, so that no loop goes on for ever while signals wait."""

    def _give_back(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        """The caller may be compiled code, such as `sum`."""
        self._calls.hand_over(slots[instruction.top - 1], may_be_used=False)

    def _with(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self._calls.special(manager := slots[instruction.top - 1], "__enter__")
        self._state.special_method(manager, "__exit__")

    def _match_class(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        subject, kind, names = _operands(slots, instruction, 3)
        self._calls.call(isinstance, (subject, kind), {})
        positional = self._state.class_attribute(kind, "__match_args__") if instruction.number else ABSENT
        for name in (*(() if positional is ABSENT else positional[: instruction.number]), *names):
            self._calls.get_attribute(subject, name)

    def _match_keys(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        self._calls.iterate(subject := slots[instruction.top - 2])
        self._calls.get_attribute(subject, "get")

    def _unknown(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        raise UnrecordableError(f"it cannot follow Python's instruction {instruction.name}")

    # Calls

    def _call(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        end = instruction.top - (instruction.name == "CALL_KW")
        operands = slots.read(end - instruction.number - 2, end)
        function = operands[1] if operands[0] is EMPTY else operands[0]
        if id(function) in self._torch_ops:
            self._calls.hand_over([each for each in operands if each is not function and each is not EMPTY], False)
            return
        if _is_plain_function(function) or id(function) in self._covered:
            return
        self._sort(function)
        callee, *indices = _call_operands(slots, instruction)
        names = slots[instruction.top - 1] if instruction.name == "CALL_KW" else instruction.keywords

        def arguments() -> tuple[tuple[Any, ...], dict[str, Any]]:
            values, count = [slots[index] for index in indices], len(indices) - len(names)
            return tuple(values[:count]), dict(zip(names, values[count:], strict=True))

        if adapt := self._prepare(frame, slots, callee, *arguments()):
            for index in indices:
                slots[index] = adapt(slots[index])
        self._observe_call(frame, slots, slots[callee], *arguments())

    def _sort(self, function: Any) -> None:
        """Note the commonest builtins, whose later calls then need less of a look."""
        if allowed.is_covered(function):
            self._covered[id(function)] = function
        elif type(function) in _UNBOUND and allowed.is_torch_op(function) and not allowed.gives_values(function):
            self._torch_ops[id(function)] = function

    def _call_starred(self, frame: FrameType, slots: Slots, instruction: Instruction) -> None:
        callee, positional, *named = _call_operands(slots, instruction)
        self._calls.iterate(slots[positional])
        if type(slots[positional]) not in (tuple, list):  # it will be run through before the call, unseen
            slots[callee] = substitutes.called_from_python(slots[callee])
            return
        args, kwargs = tuple(slots[positional]), slots[named[0]] if named else {}
        if adapt := self._prepare(frame, slots, callee, args, kwargs):
            slots[positional] = args = tuple(map(adapt, args))
            for index in named:
                slots[index] = kwargs = {name: adapt(value) for name, value in kwargs.items()}
        self._observe_call(frame, slots, slots[callee], args, kwargs)

    def _observe_call(self, frame: FrameType, slots: Slots, function: Any, args: Any, kwargs: Any) -> None:
        if function is globals:
            self._state.find(frame.f_globals, "globals()")
        elif function is locals or (function is vars and not args):
            names = bytecode.variable_names(frame.f_code)
            for index in range(len(names) - len(frame.f_code.co_freevars), len(names)):
                self._load_cell(frame, slots, Instruction("", names[index], index, 0, ()))
        else:
            self._calls.call(function, args, kwargs)

    def _prepare(self, frame: FrameType, slots: Slots, callee: int, args: Any, kwargs: Any) -> Any:
        """Put another callable in a call's slot if need be. Return how its arguments must be replaced, if they must."""
        function = slots[callee]
        target, resolved, _ = self._calls.resolve(function, args, kwargs)
        if type(target) is types.FunctionType:
            is_method = type(function) is types.MethodType and function.__func__ is target
            other = substitutes.uncompiled(target)
            if other is not None and self._state.has(target):
                self._state.find(other, target.__name__, until_named=True)
            other = self._redirect(target, resolved[0]) if other is None and resolved else other
            if other is not None and (function is target or is_method):
                slots[callee] = types.MethodType(other, function.__self__) if is_method else other
        elif other := substitutes.in_python(function):
            slots[callee] = other
        elif target is not ABSENT and target in allowed.HIGHER_ORDER:
            return self._observable
        elif self._tape.inputs:
            if target is type:
                return _with_known_type
            return (
                None
                if allowed.takes_stand_ins(target) and not hasattr(type(function), "nopython_signatures")
                else pinned_in_place
            )
        return None

    def _observable(self, value: Any) -> Any:
        is_hidden = callable(value) and not self._calls.is_harmless(value)
        return substitutes.called_from_python(value) if is_hidden else value

    def _pin_arguments(self, slots: Slots, instruction: Instruction) -> None:
        for index in _call_operands(slots, instruction)[1:] if self._tape.inputs else ():
            slots[index] = pinned_in_place(slots[index])


_HANDLERS: dict[str, Handler] = {
    name: handler
    for handler, names in {
        Observer._load_global: "LOAD_GLOBAL LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS",
        Observer._store_global: "STORE_GLOBAL DELETE_GLOBAL",
        Observer._load_cell: "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF",
        Observer._store_cell: "STORE_DEREF DELETE_DEREF",
        Observer._import: "IMPORT_NAME",
        Observer._load_attribute: "LOAD_ATTR LOAD_METHOD IMPORT_FROM",
        Observer._load_super_attribute: "LOAD_SUPER_ATTR",
        Observer._store_attribute: "STORE_ATTR",
        Observer._delete_attribute: "DELETE_ATTR",
        Observer._load_item: "BINARY_SUBSCR BINARY_SLICE",
        Observer._store_item: "STORE_SUBSCR STORE_SLICE",
        Observer._delete_item: "DELETE_SUBSCR",
        Observer._binary: "BINARY_OP COMPARE_OP",
        Observer._unary: "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC CONVERT_VALUE",
        Observer._contains: "CONTAINS_OP",
        Observer._is: "IS_OP",
        Observer._measure: "UNARY_NOT TO_BOOL GET_LEN MATCH_MAPPING MATCH_SEQUENCE",
        Observer._iterate: "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND SET_UPDATE",
        Observer._merge: "DICT_MERGE DICT_UPDATE",
        Observer._loop: "JUMP_BACKWARD",
        Observer._give_back: "RETURN_VALUE YIELD_VALUE",
        Observer._with: "BEFORE_WITH LOAD_SPECIAL",
        Observer._match_class: "MATCH_CLASS",
        Observer._match_keys: "MATCH_KEYS",
        Observer._call: "PRECALL CALL CALL_KW",
        Observer._call_starred: "CALL_FUNCTION_EX",
    }.items()
    for name in names.split()
}


def _handler_of(instruction: Instruction) -> Handler | None:
    name = instruction.name
    if name == "CALL" and bytecode.HAS_PRECALL:
        return None
    if "JUMP" in name and "_IF_" in name:
        return Observer._measure if not name.endswith("NONE") else Observer._loop if "BACKWARD" in name else None
    if name.startswith("CALL_INTRINSIC"):  # the others only make things, such as a tuple of a list
        return Observer._unary if name.endswith("1") and instruction.number == bytecode.UNARY_POSITIVE else None
    return _HANDLERS.get(name) or (None if name.startswith(_HARMLESS) else Observer._unknown)


def _operands(slots: Slots, instruction: Instruction, count: int) -> list[Any]:
    return slots.read(instruction.top - count, instruction.top)


def _call_operands(slots: Slots, instruction: Instruction) -> list[int]:
    """Return the slots of the callable and of its arguments. One beside the callable is empty, unless it is `self`."""
    end = instruction.top - (instruction.name == "CALL_KW")
    count = bytecode.starred_call_operands(instruction) if instruction.name.endswith("EX") else instruction.number + 2
    return [index for index in range(end - count, end) if slots[index] is not EMPTY]


def _is_plain_function(function: Any) -> bool:
    """Return whether it is written in Python, and is no wrapper of the kind that may be redirected."""
    function = function.__func__ if type(function) is types.MethodType else function
    return type(function) is types.FunctionType and not vars(function)


def _variable(slots: Slots, index: int, code: CodeType, name: str) -> Any:
    value = slots[index]
    is_cell = name in code.co_cellvars and type(value) is types.CellType
    return objects.stored_attribute(value, "cell_contents") if is_cell else value


def _subscript(operands: list[Any]) -> Any:
    return operands[0] if len(operands) == 1 else slice(*operands)


def _with_known_type(value: Any) -> Any:
    if not is_stand_in(value):
        return value
    value.tape.compute(type, value)
    return value.value
