"""Puts together the parts that record one call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from smallops.capture.arguments import Arguments
from smallops.capture.changing import ChangingSize
from smallops.capture.conversions import Conversions
from smallops.capture.custom_functions import CustomFunctions
from smallops.capture.dispatch_mode import DispatchMode
from smallops.capture.function_mode import FunctionMode
from smallops.capture.loops.inner_calls import InnerCalls
from smallops.capture.lstm import Lstms
from smallops.capture.node_builder import NodeBuilder
from smallops.capture.size_tracking import TIED, SizeTracker
from smallops.capture.splicing import Splicer
from smallops.capture.tracking import Tracker
from smallops.capture.training import AutogradWatcher
from smallops.dispatch.allowance import Work
from smallops.dispatch.checking import Snapshot
from smallops.native.signals import Interruptions
from smallops.observer.instructions import Instructions
from smallops.observer.rehearsal import RECORDING, REHEARSING
from smallops.observer.state import State
from smallops.observer.status import Outlook, Status
from smallops.observer.switches import Generators, Switches
from smallops.observer.tape import Tape
from smallops.observer.variables import ValueHistory, Variables


class Settings(NamedTuple):
    """How a call is to be recorded.

    Attributes:
        undo: The snapshot that collects the state to restore after a trial call, or None for a real call.
        why_too_costly: Says why to stop after some work, or nothing. It is None if the program asked for the recording.
        signature: The call's signature with `Size`s in it, if a size of its arguments is to be followed.
        follows_variables: Whether to follow a size of a variable that has changed.
        is_rehearsal: Whether the program did not make the call, and must not be able to notice it.
    """

    max_nodes: int
    is_asked: bool = True
    is_strict: bool = False
    undo: Snapshot | None = None
    why_too_costly: Callable[[Work], str] | None = None
    signature: list[Any] | None = None
    follows_variables: bool = False
    is_rehearsal: bool = False


class Recorder:
    """Holds the parts that record one call. Each is given only the parts that it uses, and none gets the recorder."""

    def __init__(
        self,
        arguments: Arguments,
        history: ValueHistory,
        settings: Settings,
        make_watcher: Callable[[Status, Tracker, State, Switches, SizeTracker], AutogradWatcher],
    ) -> None:
        make = REHEARSING if settings.is_rehearsal else RECORDING
        is_trial = settings.is_rehearsal or settings.undo is not None
        self.status = status = make.status(settings.is_asked, settings.is_strict, is_trial)
        self.interruptions = Interruptions()

        # The parts that observe Python
        self.tape = tape = Tape(status.on_pin)
        self.state = state = make.state(arguments.replaceable, Variables(arguments.end, history, tape), tape)
        state.is_trial = status.is_trial
        self.generators = Generators()
        self.switches = Switches(state)
        warner = make.warner(state, status)
        tape.listened_to = warner.of_arithmetic
        calls = make.calls(state, self.generators)
        self.observer = make.observer(status, calls, settings.why_too_costly)

        # The parts that record torch's ops
        self.tracker = tracker = Tracker(arguments.tensors, state, settings.undo)
        changing = ChangingSize(settings.signature or arguments.signature, history, settings.follows_variables)
        state.variables.on_tensor = changing.note
        sizes = SizeTracker(changing, tracker, tape)
        if not settings.is_asked:  # the rest of the call would be recorded in vain
            sizes.on_tie = functools.partial(status.note, TIED, Outlook.SUSPECT)
        self.nodes = nodes = NodeBuilder(
            status, state, tracker, self.generators, self.observer, settings.max_nodes, settings.undo, sizes
        )
        self.splicer = Splicer(nodes, state)
        self.lstms = Lstms(self.splicer, nodes)
        self.autograd = autograd = make_watcher(status, tracker, state, self.switches, sizes)
        self.dispatch_mode = DispatchMode(nodes, autograd, self.lstms, self.switches, self.interruptions, warner)
        functions = CustomFunctions(nodes, state, self.switches, autograd)
        self._conversions = conversions = Conversions(nodes, state, autograd, functions, warner)
        self.function_mode = FunctionMode(
            nodes, self.dispatch_mode, conversions, self.splicer, autograd, functions, self.switches, warner
        )
        self.instructions = Instructions(calls, conversions, warner)
        self._inner_calls = InnerCalls(nodes, state, self.interruptions)
        self.instructions.for_inner = self._inner_calls.substitute

    def undo(self) -> None:
        """Take back what a trial has done that its snapshot does not cover."""
        self.state.changes.undo()
        for root, (tensor, _, _) in self.tracker.inputs.items():
            if tensor.requires_grad != root.requires_grad and tensor.is_leaf:
                tensor.requires_grad_(root.requires_grad)

    def let_go(self) -> None:
        """Drop the program's tensors and objects. Some parts refer to each other, so they would wait for the collector.

        Call it while signals are still deferred: a finalizer in Python would swallow a handler's exception.
        """
        self.status.on_failure = lambda: None
        self.autograd.clear()
        nodes = self.nodes
        state = self.state
        nodes.listed.clear()
        state.holdings.let_go()
        of_ops = nodes.sizes, nodes.windows, nodes.shared, self.lstms, self._conversions, self._inner_calls
        of_state = state.variables, state.changes, state.holdings, state.slots
        for part in (*of_ops, self.tracker, self.observer, self.instructions, *of_state, state, self.tape):
            vars(part).clear()
