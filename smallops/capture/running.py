"""Calls a function while a recorder watches, and leaves the program as the call alone would have."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from smallops.capture.arguments import Arguments
from smallops.capture.recorder import Recorder
from smallops.capture.replacing import Replacer
from smallops.dispatch.active_recording import THREAD
from smallops.dispatch.obstacles import Code, Obstacle
from smallops.dispatch.trees import Args, Kwargs
from smallops.native.abi.search import ProbeError
from smallops.observer import checker, frames
from smallops.observer.libraries import as_written, first_line
from smallops.observer.mode_stacks import DISPATCH_MODES, FUNCTION_MODES
from smallops.observer.status import Outlook
from smallops.observer.variables import ValueHistory

T = TypeVar("T")


@contextlib.contextmanager
def undisturbed(recorder: Recorder) -> Iterator[None]:
    """Keep signal handlers and finalizers out of a recording, and let go of the program's objects after it."""
    grad_mode = torch.is_grad_enabled()
    earlier = sys.exception()
    try:
        recorder.interruptions.defer()
        yield
    except BaseException as error:
        if interrupt := _interrupt_behind(error, earlier):
            _clean_up(interrupt, grad_mode)
            raise interrupt from None
        raise
    finally:
        recorder.let_go()
        recorder.interruptions.deliver()


def run(recorder: Recorder, function: Callable[..., object], arguments: Arguments, history: ValueHistory) -> object:
    """Call a function, with symbolic numbers for the arguments that have had two values."""
    if obstacle := arguments.obstacle or _why_python_cannot_be_observed():
        recorder.status.give_up(obstacle._replace(line=first_line(function)))
        return as_written(function, *arguments.call({}))
    checker.load()
    numbers = arguments.numbers.items()
    changing = {slot: each for slot, each in numbers if history.has_changed(arguments.names[slot], each)}
    symbolic = {slot: recorder.tape.input(slot, each) for slot, each in (changing | arguments.arrays).items()}
    recorder.state.find(function, "an argument", until_named=True, owner=arguments)
    for slot in arguments.others:
        recorder.state.find_argument(slot, arguments.objects)
    return call_observed(recorder, function, *arguments.call(symbolic))


def withdraw(recorder: Recorder, arguments: Arguments, result: T) -> T:
    """Replace the symbolic numbers that a call has left behind with the originals. Return its result likewise."""
    state = recorder.state
    state.variables.put_back()
    if not recorder.tape.numbers:
        return result
    replacer = Replacer(recorder.tape, state.has)
    for location in state.changes.locations():
        replacer.replace_in(location)
    for container in arguments.containers.values():
        replacer.replaced(container)
    return replacer.replaced(result)


def call_observed(recorder: Recorder, function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """Call a function within the modes that see its ops, and with the observer of its Python."""
    status = recorder.status
    observer = recorder.observer
    outer = THREAD.recorder
    try:
        observer.modes.enter(recorder.function_mode, recorder.dispatch_mode)
        THREAD.recorder = recorder.splicer
        observer.start(recorder.instructions)
        result = as_written(function, args, kwargs)
    finally:
        has_seen_all = observer.stop()
        THREAD.recorder = outer
        observer.modes.leave()
    if not status.obstacle:
        recorder.tape.pin_lent()
        with status.attempt:
            recorder.switches.check()
            recorder.generators.check()
    if not (has_seen_all or status.obstacle):
        status.give_up(Obstacle(Code.UNSUPPORTED, "a debugger keeps it from being observed"), Outlook.PASSING)
    return result


def _why_python_cannot_be_observed() -> Obstacle | None:
    try:
        frames.offsets()
    except ProbeError as error:
        return Obstacle(Code.UNSUPPORTED, f"this release of Python cannot be observed: {error}")
    return None


def _interrupt_behind(error: BaseException | None, earlier: BaseException | None) -> KeyboardInterrupt | None:
    """Return the interrupt that led to an error, as by a mode's exit failing. The caller was handling `earlier`."""
    while error is not None and error is not earlier:
        if isinstance(error, KeyboardInterrupt):
            return error
        error = error.__context__
    return None


def _clean_up(interrupt: KeyboardInterrupt, grad_mode: bool) -> None:
    """Reset the thread's modes. An interrupt may have come between a change to them and the `try` that undoes it."""
    traceback.clear_frames(interrupt.__traceback__)  # this closes the context managers that it left open
    for stack in (DISPATCH_MODES, FUNCTION_MODES):
        while stack.length():
            stack.pop()
    torch.set_grad_enabled(grad_mode)
    THREAD.recorder = None
