"""Makes a call that is being recorded, and finds what plan can come of it."""

import itertools
import sys
import traceback
from collections.abc import Callable
from typing import NamedTuple

import torch

from smallops.dispatch.checking import Snapshot
from smallops.dispatch.decisions import Reason
from smallops.dispatch.function import Handle
from smallops.dispatch.packing import Plan, pack
from smallops.dispatch.recording import THREAD
from smallops.dispatch.values import UnsupportedError
from smallops.fusion.capture import run
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.errors import Obstacle, UnrecordableError
from smallops.fusion.capture.outputs import unmakeable
from smallops.fusion.capture.python.changes import Change, ChangeError
from smallops.fusion.capture.python.variables import History
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.confirmation import transcribe
from smallops.fusion.families import Families, Sample, sizes_of
from smallops.fusion.recording import Blueprint, Draft, Finished, draft_of
from smallops.fusion.store import Store
from smallops.native.abi.search import ProbeError
from smallops.native.compiler.target import CompilerUnavailableError
from smallops.native.interruptions import collector_paused

NO_PLAN = (UnsupportedError, CompilerUnavailableError, ProbeError)


class Outcome(NamedTuple):
    """The plan for calls like one that was recorded. There is none if the next should be recorded afresh."""

    plan: Plan | None = None
    is_confirmed: bool = False


class Call(NamedTuple):
    """One that is about to be recorded.

    Attributes:
        candidate: The plan of an earlier run whose guards hold for it.
        undo: It is for a trial, which is taken back.
        is_thorough: Whether to make the whole plan even of a first run, so as to find all that stands in the way.
    """

    recorder: Recorder
    arguments: Arguments
    candidate: Plan | None
    undo: Snapshot | None
    is_thorough: bool


class Runs:
    """Those of one function, and what each leaves for the next."""

    def __init__(
        self,
        function: Handle,
        store: Store,
        make_plan: Callable[[Blueprint, list[int]], Plan],
        vet: Callable[[run.Captured], None],
    ) -> None:
        self._function, self._store, self._make_plan, self._vet = function, store, make_plan, vet
        self.history, self.families = History(), Families()
        self._changed_state = False  # whether the latest was spoiled by that

    def make(self, call: Call, record: Callable[[], object]) -> tuple[object, Outcome]:
        recorder, arguments = call.recorder, call.arguments
        grad_mode, earlier, result = torch.is_grad_enabled(), sys.exception(), None
        if self.families.wants_a_sample(arguments):
            recorder.note_facts()
        sizes = sizes_of(arguments.objects.values(), ())  # now, since the call may change them
        try:
            recorder.signals.defer()
            with collector_paused():  # or what a finalizer does would be recorded too
                try:
                    result = record()
                    self.families.note_loops(sizes, recorder.state.loops)
                    outcome = self._outcome(call, result, sizes)
                finally:
                    if call.undo:
                        arguments.undo()
                    result = run.withdraw(recorder, arguments, result)
                recorder.clear()  # now, or the collector would first go through it all
        except BaseException as error:
            if interrupt := _interrupt_behind(error, earlier):
                _clean_up(interrupt, grad_mode)
                raise interrupt from None
            raise
        finally:
            if call.undo:
                call.undo.restore()
                recorder.undo()
            recorder.let_go()
            recorder.signals.deliver()
        return result, outcome

    def _outcome(self, call: Call, result: object, sizes: tuple[int, ...]) -> Outcome:
        recorder, arguments = call.recorder, call.arguments
        if not recorder.is_final:
            return Outcome()
        try:
            finished = Finished(recorder, arguments, recorder.state.finish(), self._function)
            change = recorder.state.change(finished.of_state.broken())
        except (ProbeError, CompilerUnavailableError) as error:
            recorder.failure = str(error)
            return _give_up(recorder, arguments)
        self._function.__smallops__.connect(self._function, {})
        try:
            if not (change or recorder.failure):
                outcome = self._planned(call, finished, result, sizes)
                self._note_change(recorder, None)
                return outcome
        except ChangeError as error:
            change, recorder.failure, recorder.place = error.change, str(error), error.change.place
        except (UnrecordableError, *NO_PLAN) as error:
            recorder.failure = str(error)
        others = unmakeable(result, "its result", recorder.observer.state)
        recorder.survey.obstacles += [
            Obstacle(each) for each in itertools.islice(others, 3) if each != recorder.failure
        ]
        self._note_change(recorder, change)
        if change:
            return _give_up(recorder, arguments) if recorder.is_final else Outcome()
        try:
            if not arguments.obstacle:
                return Outcome(finished.refusing())
        except NO_PLAN:
            pass
        return _give_up(recorder, arguments)

    def _planned(self, call: Call, finished: Finished, result: object, sizes: tuple[int, ...]) -> Outcome:
        recorder, arguments, first = call.recorder, call.arguments, draft_of(call.candidate)
        captured, facts = run.graph_of(recorder, arguments, result), recorder.observer.facts
        self._vet(captured)
        draft = Draft(finished.of_state, transcribe(captured.graph, recorder.state), captured.graph.branches)
        if first:
            draft.transcript.check_against(first.transcript)
        is_confirmed = self._store.take_candidates(arguments.signature, draft.transcript) and first is not None
        sizes += sizes_of(recorder.state.variables.objects.values(), ())
        self.families.note_run(captured.graph, sizes)
        blueprint = finished.blueprint(captured, draft) if is_confirmed or call.is_thorough or facts else None
        if blueprint and facts:
            fixed = {slot: each for slot, each in arguments.others.items() if slot not in recorder.tape.inputs.values()}
            self.families.add(Sample(blueprint, facts.listed, sizes, arguments.signature, fixed))
        if blueprint and (is_confirmed or call.is_thorough):
            return Outcome(self._make_plan(blueprint, arguments.signature), is_confirmed)
        return Outcome(finished.candidate(captured.graph, draft))

    def _note_change(self, recorder: Recorder, change: Change | None) -> None:
        """Once may be lazy initialisation. Twice, it is what the function does."""
        is_ours = bool(change and (recorder.failure or (change.is_ours and not change.fills_a_cache)))
        again, self._changed_state = self._changed_state, is_ours
        if change is None:
            return
        recorder.is_final = again and is_ours
        if is_ours and not recorder.failure:
            recorder.failure = f"it changes Python state ({change.source}) in a way that a replay cannot"
            recorder.place = change.place
        elif not recorder.failure:
            by_others = f"something else changes `{change.source}` during the call"
            recorder.failure = f"{Reason.FILLED_A_CACHE.text} ({change.source})" if change.is_ours else by_others
            recorder.cause = Reason.FILLED_A_CACHE if change.is_ours else None
            recorder.place = change.place


def _interrupt_behind(error: BaseException | None, earlier: BaseException | None) -> KeyboardInterrupt | None:
    """An interrupt can make leaving a mode fail in turn. The `earlier` exception is one that the caller is handling."""
    while error is not None and error is not earlier:
        if isinstance(error, KeyboardInterrupt):
            return error
        error = error.__context__
    return None


def _clean_up(interrupt: KeyboardInterrupt, grad_mode: bool) -> None:
    """Once signals no longer wait, one may strike between a change to the thread and the `try` that would undo it."""
    traceback.clear_frames(interrupt.__traceback__)  # which finishes the context managers that it left half way
    while torch._C._len_torch_dispatch_stack():
        torch._C._pop_torch_dispatch_stack(None)
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    torch.set_grad_enabled(grad_mode)
    THREAD.recorder = None


def _give_up(recorder: Recorder, arguments: Arguments) -> Outcome:
    return Outcome(pack(None, arguments.signature, "torch", recorder.failure))
