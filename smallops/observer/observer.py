"""Observes the Python of a capture: decides which frames are observed, and guards each function as it starts."""

import sys
from collections.abc import Callable, Container
from types import CodeType, FrameType
from typing import Any

from smallops.dispatch.active_recording import THREAD
from smallops.dispatch.allowance import Work
from smallops.dispatch.obstacles import Code, Obstacle, UnrecordableError
from smallops.observer import attributes, mode_stacks, module_calls, objects, switches
from smallops.observer.atomic_updates import AtomicUpdates
from smallops.observer.bytecode import Instruction
from smallops.observer.call_instructions import CALLS, NoConversions, call_operands
from smallops.observer.calls import Calls
from smallops.observer.codes import KnownCode, analyse
from smallops.observer.frames import ReadOnlySlots, Slots
from smallops.observer.instructions import Instructions, compare_originals
from smallops.observer.libraries import as_written, is_library
from smallops.observer.status import Outlook, Status
from smallops.observer.switches import Generators
from smallops.observer.tracing import Tracer
from smallops.system.trust import Trust

MAX_INSTRUCTIONS = 1_000_000  # observed instructions between one op and the next

_BETWEEN_PRICE_CHECKS = 64
_STEPPED_PER_LOOK = 4  # stepping through this many instructions takes as long as looking at one
_MAX_LOOKS = 20_000  # instructions that a survey looks at after the first obstacle
_OBSERVED, _SKIPPED, _OPAQUE = Trust.OBSERVED, Trust.SKIPPED, Trust.OPAQUE  # an enum's attributes are slow to read
_UNKNOWN_FRAME: Any = None, None, None


class Observer:
    """Runs the handler of each observed instruction, and gives up at the first that no replay could stand for.

    Attributes:
        state: The capture's state or, after an obstacle, the survey's.
        has_met_blocks: Whether the program's code so far has a `try` or a `with`, or an observed `__exit__` has run.
        instruction_count: How many instructions it has looked at, plus a share of those that it only stepped through.
    """

    def __init__(self, status: Status, calls: Calls, why_too_costly: Callable[[Work], str] | None) -> None:
        self._status = status
        self._tape = calls.tape
        self._use(Instructions(calls, NoConversions()))
        self.modes = mode_stacks.RecordingModes()
        self._has_left_the_modes = False
        self._updates = AtomicUpdates()
        self._codes: dict[int, KnownCode] = {}
        self._frames: dict[int, tuple[KnownCode, Trust, Slots | None]] = {}  # by id, which a later frame may reuse
        self._guarded_functions: set[int] = set()
        self._made_here: set[int] = set()  # the ids of cells and of inner code that the call may have made
        self._modules = module_calls.ModuleCalls()
        self.has_met_blocks = False
        self._tracer: Any = None
        self._has_started = False
        self._is_looking = True
        self._instructions_left = MAX_INSTRUCTIONS
        self._looks_left = _MAX_LOOKS
        self._why_too_costly = why_too_costly
        self.instruction_count = 0
        self._op_count = 0

    def start(self, instructions: Instructions) -> None:
        self._use(instructions)
        self._tracer = Tracer(self)
        if not self._tracer.is_complete:
            self._status.note(Obstacle(Code.UNSUPPORTED, "other tools keep it from being observed"), Outlook.PASSING)

    def stop(self) -> bool:
        """Stop observing. Return whether all that ran was seen, which a debugger can prevent."""
        self._updates.end()
        if self._tracer:
            self._tracer.stop()
        return self._has_started and self._tracer.is_complete

    def note_op(self) -> None:
        self._instructions_left = MAX_INSTRUCTIONS
        self._op_count += 1
        self._updates.end()

    def give_up(self) -> None:
        """Let the rest of the call run as written. A survey goes on with a separate state, only to find obstacles."""
        self._is_looking = self._status.is_surveying and self._instructions_left > 0
        if self._is_looking:
            self._use(Instructions(Calls(self.state.for_survey(), Generators()), NoConversions()))

    def _use(self, instructions: Instructions) -> None:
        self._instructions = instructions
        self._calls = instructions.calls
        self.state = instructions.calls.state

    # What the tracer reports

    def enters(self, frame: FrameType) -> Container[int]:
        code = frame.f_code
        caller = frame.f_back or frame
        known = self._codes.get(id(code)) or self._add_code(code)
        known_caller, caller_trust, _ = self._frames.get(id(caller), _UNKNOWN_FRAME)
        if known_caller is None or known_caller.code is not caller.f_code:
            caller_trust = _SKIPPED
        trust = _OPAQUE if caller_trust is _OPAQUE else known.trust
        if trust is Trust.SKIPPED_FOR_LIBRARIES:
            trust = _SKIPPED if is_library(caller.f_code) else _OBSERVED
        if trust is _OBSERVED:
            if not self._can_skip(slots := Slots(frame), known, caller_trust):
                self._frames[id(frame)] = known, trust, slots
                self._attempt(self._enter, slots, known)
                return known.handlers
            trust = caller_trust = _SKIPPED
        self._frames[id(frame)] = known, trust, None
        if caller_trust is _OBSERVED and trust is _SKIPPED and not known.leads_to_a_mode:
            self._attempt(self._enter_skipped, Slots(frame), known)
        if caller_trust is _OBSERVED and known.library in switches.SETTINGS:
            self._attempt(switches.guard_settings, self.state, known.library)
        elif code.co_name == "_find_and_load" and caller_trust is not _OPAQUE:
            self._attempt(self.state.import_module, Slots(frame)[0])
        return ()

    def _add_code(self, code: CodeType) -> KnownCode:
        known = self._codes[id(code)] = analyse(code, id(code))
        self._has_started |= code is as_written.__code__
        self.has_met_blocks |= code.co_name == "__exit__" and known.trust is _OBSERVED
        self.has_met_blocks |= bool(code.co_exceptiontable and not known.library)
        return known

    def executes(self, frame: FrameType, offset: int) -> bool:
        known, _, slots = self._frames.get(id(frame), _UNKNOWN_FRAME)
        if slots is None or known.code is not frame.f_code:
            return True
        if offset not in known.handlers:
            return False
        handler, instruction = known.handlers[offset]
        self.state.in_library = bool(known.library)
        self._updates.reach(id(frame), offset, known.updates.get(offset))
        self._instructions_left -= 1
        if self._instructions_left == -1:
            reason = f"it runs more than {MAX_INSTRUCTIONS:,} steps of Python between two ops"
            self._status.give_up_in_python(Obstacle(Code.LIMIT, reason))
        self.instruction_count += self._is_looking or not self._instructions_left % _STEPPED_PER_LOOK
        if not self._instructions_left % _BETWEEN_PRICE_CHECKS and self._why_too_costly:
            self._check_price(self._why_too_costly)
        operands = ReadOnlySlots(frame) if self._status.obstacle and self._is_looking else slots
        self._attempt(self._instructions.look, handler, frame, operands, instruction)
        if self._status.obstacle:
            self._after_an_obstacle(slots, instruction)
        if not (known.may_know_of_modes or self._has_left_the_modes):
            self._hide_the_modes(slots, instruction)
        return True

    def _check_price(self, why_too_costly: Callable[[Work], str]) -> None:
        """Stop an unasked capture before it has cost much."""
        if reason := why_too_costly(Work(self._op_count, self.instruction_count, self.state.guard_count)):
            self._status.note(Obstacle(Code.NO_GAIN, reason), Outlook.UNAFFORDABLE)

    def _hide_the_modes(self, slots: Slots, instruction: Instruction) -> None:
        """Wrap each query about modes among a call's operands. It may be the callable, or an argument of `map`."""
        for index in call_operands(slots, instruction) if instruction.name in CALLS else ():
            if id(slots[index]) in mode_stacks.QUERIES:
                slots[index] = self.modes.hidden_from(slots[index])

    def _after_an_obstacle(self, slots: Slots, instruction: Instruction) -> None:
        """Wind the capture down. Tracing goes on while `is` could tell a symbolic number from its original."""
        self._looks_left -= 1
        self._is_looking &= self._looks_left > 0 and self._instructions_left > 0
        if instruction.name in CALLS and slots[call_operands(slots, instruction)[0]] is sys.settrace:
            self._instructions_left = 0  # a debugger is starting
            self._is_looking = False
        if instruction.name == "IS_OP":
            compare_originals(self._tape, slots, instruction)
        if not (self._is_looking or self._has_left_the_modes) and self.modes.leave():
            self._has_left_the_modes = True
            THREAD.recorder = None
        is_needed = (self._tape.numbers or self._updates.is_open) and self._instructions_left > 0
        if self._has_left_the_modes and not is_needed:
            self.stop()

    def _attempt(self, look: Callable[..., object], *args: object) -> None:
        try:
            if self._is_looking:
                look(*args)
            return
        except UnrecordableError as error:
            obstacle = error.obstacle
        except Exception as error:  # most likely the instruction is about to raise its own
            if self._status.obstacle:
                return
            obstacle = Obstacle(Code.ERROR, f"it cannot follow a line ({type(error).__name__}: {error})")
        (self._status.add_another if self._status.obstacle else self._status.give_up_in_python)(obstacle)

    def _can_skip(self, slots: Slots, known: KnownCode, caller_trust: Trust) -> bool:
        if not self._has_started:
            return True
        if id(known.code) in module_calls.KNOWN and self._is_looking:
            try:
                if self._modules.accounts_for(self.state, known.code, slots):
                    return True
            except UnrecordableError:  # observing the frame will meet the same obstacle
                pass
            if id(objects.contents_of(slots[0])) in self.state.found:
                return False
        if caller_trust is _OBSERVED or not known.library or known.code is as_written.__code__:
            return False
        return id(slots.function) not in self.state.found and id(known.code) not in self._made_here

    def _enter(self, slots: Slots, known: KnownCode) -> None:
        self._made_here.update(known.inner, [id(slots[index]) for index in known.cells])
        if id(function := slots.function) not in self._guarded_functions:
            if id(known.code) not in self._made_here:
                self.state.find(function, known.code.co_qualname)
            if id(function) in self.state.found:
                self._guard_function(function)
            if known.code is not as_written.__code__:
                for argument, parameter in zip(known.arguments(slots), known.parameters, strict=True):
                    self.state.sources.name(argument, parameter)
        if known.parameters == (".0",):  # a generator expression's iterable, which Python 3.15 opens unobserved
            self._calls.iterate(slots[0])

    def _guard_function(self, function: Callable[..., object]) -> None:
        state = self.state
        code = function.__code__
        self._guarded_functions.add(id(function))
        state.find(function.__globals__, "globals()", owner=function)
        state.field(function, "__code__", f"{code.co_qualname}.__code__")
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            state.expect(default, f"a default of {code.co_qualname}")
        state.without_variables.add(id(function.__kwdefaults__))
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):
                state.contents(state.field(function, defaults, f"{code.co_qualname}.{defaults}"))
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._made_here:
                state.find(cell, variable, owner=function)

    def _enter_skipped(self, slots: Slots, known: KnownCode) -> None:
        self._calls.hand_over(arguments := known.arguments(slots))
        if known.code.co_name == "__enter__":  # its attributes are its settings, and those to go back to
            for name in [name for name in attributes.own_dict(self.state, arguments[0]) or () if "prev" not in name]:
                self._calls.get_attribute(arguments[0], name)
        function = slots.function
        if id(function) in self.state.found:  # so that the function within a decorator is observed
            for variable, cell in zip(known.code.co_freevars, function.__closure__ or (), strict=True):
                self.state.special_methods(self.state.find(objects.contents_of(cell), variable))
