"""Puts together the parts that record one call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from smallops.capture.arguments import Arguments
from smallops.capture.changing import Changing
from smallops.capture.conversions import Conversions
from smallops.capture.dispatch_mode import DispatchMode
from smallops.capture.function_mode import FunctionMode
from smallops.capture.lstm import Lstms
from smallops.capture.node_builder import NodeBuilder
from smallops.capture.size_tracking import TIED, SizeTracker
from smallops.capture.splicing import Splicer
from smallops.capture.tracking import Tracker
from smallops.capture.training import AutogradWatcher
from smallops.dispatch.checking import Snapshot
from smallops.native.signals import Interruptions
from smallops.observer.calls import Calls
from smallops.observer.instructions import Instructions
from smallops.observer.observer import Observer
from smallops.observer.state import State
from smallops.observer.status import Outlook, Status
from smallops.observer.switches import Generators, Switches
from smallops.observer.tape import Tape
from smallops.observer.variables import ValueHistory, Variables
from smallops.observer.warner import Warner


class Settings(NamedTuple):
    """How a call is to be recorded.

    Attributes:
        undo: If the call is a trial, this gets what is needed to take it back.
        max_price: The most that it may take of the process's allowance.
        signature: The call's with `Size`s in it, if it is to follow a size of its arguments.
        follows_variables: Whether to follow a size of a variable that has changed.
    """

    max_nodes: int
    is_asked: bool = True
    is_strict: bool = False
    undo: Snapshot | None = None
    max_price: int | None = None
    signature: list[Any] | None = None
    follows_variables: bool = False


class Recorder:
    """No part knows this, and each is given only those that it uses."""

    def __init__(
        self,
        arguments: Arguments,
        history: ValueHistory,
        settings: Settings,
        make_watcher: Callable[[Status, Tracker, State, Switches, SizeTracker], AutogradWatcher],
    ) -> None:
        self.status = status = Status(settings.is_asked, settings.is_strict, settings.undo is not None)
        self.interruptions = Interruptions()

        # Those for Python
        self.tape = tape = Tape(status.on_pin)
        self.state = state = State(arguments.replaceable, Variables(arguments.end, history, tape), tape)
        state.is_trial = status.is_trial
        self.generators = Generators()
        self.switches = Switches(state)
        warner = Warner(state, status)
        tape.listened_to = warner.of_arithmetic
        calls = Calls(state, self.generators)
        self.observer = Observer(status, calls, settings.max_price)

        # Those for torch
        self.tracker = tracker = Tracker(arguments.tensors, state, settings.undo)
        changing = Changing(settings.signature or arguments.signature, history, settings.follows_variables)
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
        self.dispatch_mode = DispatchMode(nodes, autograd, self.lstms, self.switches, self.interruptions)
        self._conversions = conversions = Conversions(nodes, state, autograd)
        self.function_mode = FunctionMode(
            nodes, self.dispatch_mode, conversions, self.splicer, autograd, self.switches, warner
        )
        self.instructions = Instructions(calls, conversions, warner)

    def undo(self) -> None:
        """Take back what a trial has done that its snapshot does not cover."""
        self.state.changes.undo()
        for root, (tensor, _, _) in self.tracker.inputs.items():
            if tensor.requires_grad != root.requires_grad and tensor.is_leaf:
                tensor.requires_grad_(root.requires_grad)

    def let_go(self) -> None:
        """Drop the program's tensors and objects. Some parts refer to each other, so they would wait for the collector.

        Call it while signals still wait: a finalizer in Python would swallow a handler's exception.
        """
        self.status.on_failure = lambda: None
        self.autograd.clear()
        self.nodes.listed.clear()
        parts = (
            self.nodes.sizes,
            self.nodes.windows,
            self.nodes.shared,
            self.lstms,
            self._conversions,
            self.tracker,
            self.observer,
        )
        state = self.state
        state.holdings.let_go()
        for part in (
            *parts,
            self.instructions,
            state.variables,
            state.changes,
            state.holdings,
            state.slots,
            state,
            self.tape,
        ):
            vars(part).clear()
