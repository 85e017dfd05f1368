"""Makes a call while recording it, and says what came of that: `Captured`, `Repeated` or `Refused`."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from smallops.autograd.describing import describe
from smallops.autograd.keeping import Lift
from smallops.autograd.watching import Watcher
from smallops.capture import running
from smallops.capture.arguments import Arguments
from smallops.capture.generalizing import Generalizer
from smallops.capture.outputs import Outputs, unmakeable
from smallops.capture.recorder import Recorder, Settings
from smallops.capture.transcript import Transcript, transcribe
from smallops.dispatch.allowance import Work
from smallops.dispatch.obstacles import Code, Obstacle, UnrecordableError
from smallops.fusion.checking import footprint_of
from smallops.fusion.outcomes import Captured, Clues, Outcome, Refused, Repeated
from smallops.fusion.recording import NO_PLAN, Circumstances, PlanInputs, RunSummary, obstacle_of
from smallops.graph.arithmetic import Arithmetic
from smallops.graph.ir import Graph
from smallops.graph.kernel_choice import overhead_of
from smallops.native.abi import python_api
from smallops.native.runtime import guards as kinds
from smallops.observer.changes import Change, ChangeError
from smallops.observer.checker import Checker, broken_among
from smallops.observer.guards import Guard
from smallops.observer.status import Outlook
from smallops.observer.variables import ValueHistory


def capture(
    function: Callable[..., object],
    arguments: Arguments,
    history: ValueHistory,
    settings: Settings,
    earlier: RunSummary | None,
) -> tuple[object, Outcome]:
    """Record a call, and return its result and its outcome. `earlier` is a run whose guards hold for it."""
    recorder = Recorder(arguments, history, settings, Watcher)
    result = None
    builder = _OutcomeBuilder(recorder, arguments)
    with running.undisturbed(recorder):
        try:
            try:
                result = running.run(recorder, function, arguments, history)
            except UnrecordableError:  # a strict call or a trial stops at its obstacle
                if not (obstacle := recorder.status.obstacle):
                    raise
                if not settings.undo:
                    return None, Refused(obstacle, Outlook.LASTING, builder.clues())
            outcome = builder.outcome(result, earlier)
        finally:
            if settings.undo:
                arguments.undo()
            result = running.withdraw(recorder, arguments, result)
            if settings.undo:
                settings.undo.restore()
                recorder.undo()
    return result, outcome


class _OutcomeBuilder:
    """Works out a call's outcome from the recorder, once the call has ended."""

    def __init__(self, recorder: Recorder, arguments: Arguments) -> None:
        self._recorder = recorder
        self._arguments = arguments
        self._status = recorder.status
        self._state = recorder.state
        self._sizes = recorder.nodes.sizes
        self._conditions: Arithmetic | None = None
        self._needs_grad = False  # whether a result does
        self._was_alone = python_api.is_only_thread()
        recorder.status.on_failure = self._on_failure

    def outcome(self, result: object, earlier: RunSummary | None) -> Outcome:
        obstacle = self._status.obstacle
        state = self._state
        change = None
        if obstacle and self._status.outlook is not Outlook.LASTING:
            return Refused(obstacle, self._status.outlook, self.clues())
        try:
            state.finish()
            if not obstacle:
                return self._if_replayable(result, earlier)
        except ChangeError as error:
            change = error.change
            obstacle = error.obstacle._replace(line=error.change.line)
        except (UnrecordableError, *NO_PLAN) as error:
            obstacle = obstacle_of(error)
        try:
            if found := state.change(broken_among(state.guards())):
                change = found
                obstacle = self._status.obstacle
        except NO_PLAN as error:
            return Refused(obstacle_of(error), Outlook.LASTING, self.clues())
        return self._refused(result, obstacle, change)

    def _if_replayable(self, result: object, earlier: RunSummary | None) -> Outcome:
        """Return the outcome of a call that met no obstacle. It is still refused if it broke one of its own guards."""
        state = self._state
        outputs = Outputs(self._recorder.tracker, state, self._arguments)
        graph = self._graph(outputs, result)
        self._needs_grad = any(each.needs_grad for each in outputs.tensors)
        generalizer = None
        if self._sizes.domain:
            generalizer = Generalizer(self._sizes, state.tape.for_any_size(graph.arithmetic))
        with_sizes = generalizer.graph(graph) if generalizer else graph
        transcript = transcribe(with_sizes, state)
        if earlier and transcript == earlier.transcript:
            outcome: Repeated | Captured = Repeated(self.clues())
        else:
            outcome = self._captured(outputs, graph, transcript, generalizer.view if generalizer else lambda view: view)
            outcome = self._for_any_size(outcome, with_sizes, generalizer) if generalizer else outcome
        summary = outcome.plan_inputs.summary if isinstance(outcome, Captured) else earlier
        assert summary
        broken = [] if summary.guards.finds_the_same() else broken_among(state.guards())
        change = state.change(broken)
        return self._refused(result, None, change) if change else outcome

    def _on_failure(self) -> None:
        self._conditions = self._conditions_so_far()
        self._recorder.observer.give_up()
        self._recorder.interruptions.deliver()  # the rest of the call may take any time, or wait for a signal

    def _conditions_so_far(self) -> Arithmetic:
        return self._recorder.tape.conditions(self._state.referring)

    def clues(self) -> Clues:
        status = self._status
        sizes = self._sizes
        has_compared = bool((self._conditions or self._conditions_so_far()).outcomes)
        nodes = self._recorder.nodes.listed
        counts = len(nodes), self._recorder.observer.instruction_count, self._state.guard_count, overhead_of(nodes)
        work = Work(*counts, needs_grad=self._needs_grad)
        size = sizes.domain.recorded_size if sizes.domain else None
        return Clues(work, status.pinned_at, status.branched_at, has_compared, size, sizes.has_coincidence)

    def _for_any_size(self, captured: Captured, graph: Graph, generalizer: Generalizer) -> Captured:
        changing = self._sizes.changing
        circumstances = captured.plan_inputs.circumstances
        if captured.plan_inputs.history:  # describing it has added nodes to the graph
            graph = generalizer.graph(captured.plan_inputs.graph)
        circumstances = circumstances._replace(graph=generalizer.graph(circumstances.graph))
        plan_inputs = captured.plan_inputs._replace(
            graph=graph, circumstances=circumstances, domain=changing.domain, signature=changing.signature
        )
        return replace(captured, plan_inputs=plan_inputs)

    def _captured(self, outputs: Outputs, graph: Graph, transcript: Transcript, lift: Lift) -> Captured:
        recorder = self._recorder
        whole = graph
        history = None
        conditions = self._conditions_so_far()
        clues = self.clues()
        if self._needs_grad and recorder.switches.has_packed_saved_tensors:
            raise UnrecordableError(Code.HOOK, "a result needs grad, and it uses a checkpoint or `saved_tensors_hooks`")
        if self._needs_grad:
            assert isinstance(recorder.autograd, Watcher)
            history = describe(recorder.nodes, recorder.lstms, recorder.autograd.origins, outputs.tensors, lift)
            whole = replace(
                graph,
                inputs=tuple(recorder.tracker.inputs),
                arithmetic=recorder.tape.finish(self._state.referring),
                nodes=tuple(recorder.nodes.listed),
                attached=history.tensors,
            )
        footprint = footprint_of(recorder.tracker, self._state, recorder.generators, whole)
        circumstances = self._circumstances(graph.arithmetic, has_effects=bool(graph.effects or graph.gradients))
        summary = RunSummary(circumstances.guards, transcript, graph.branches, clues.work, self._is_evident(graph))
        return Captured(graph, PlanInputs(whole, history, summary, circumstances, footprint), conditions, clues)

    def _is_evident(self, graph: Graph) -> bool:
        """Return whether a second run could only do the same, since nothing in this one was taken on trust."""
        state = self._state
        if graph.effects and not self._was_alone:  # the values that it assigned may be another thread's
            return False
        is_uncertain = state.may_rely_on_an_address or self._recorder.function_mode.has_met_unknown_function
        is_conditional = self._sizes.domain or graph.branches or graph.arithmetic.outcomes
        return not (is_uncertain or is_conditional or state.warnings)

    def _graph(self, outputs: Outputs, result: object) -> Graph:
        """Return the call's graph. Raise `UnrecordableError` if a replay could not make its results or effects."""
        recorder = self._recorder
        tracker = recorder.tracker
        tracker.check_inputs()
        recorder.nodes.shared.check_constants()
        self._state.memories.check([tracker.inputs[root].tensor for root in tracker.writes])
        effects = tuple(outputs.effects())
        gradients = outputs.gradients()
        described = outputs.describe(result, "its result")
        recorder.nodes.shared.check_may_last(each.view.root for each in outputs.tensors)
        if tracker.writes:
            operands = [each for each in recorder.tape.values if type(each) is np.ndarray and self._state.has(each)]
            tracker.check_arrays_not_written([*self._state.memories.arrays(), *operands])
        return Graph(
            inputs=tuple(tracker.inputs),
            arithmetic=recorder.tape.finish(self._state.referring),
            nodes=tuple(recorder.nodes.listed),
            result=described,
            gradients=gradients,
            version_bumps=tuple(tracker.version_bumps().items()),
            shared_versions=tracker.shared_versions() if recorder.switches.has_built_a_graph else (),
            effects=effects,
            variables=self._state.listed_variables(),
        )

    def _refused(self, result: object, obstacle: Obstacle | None, change: Change | None) -> Refused:
        reasons = itertools.islice(unmakeable(result, "its result", self._recorder.observer.state), 3)
        of_result = (Obstacle(Code.RESULT, each) for each in reasons if not (obstacle and each == obstacle.reason))
        others = *self._status.others, *of_result
        if change:  # its guards no longer describe the state in which the call began
            is_ours = obstacle or (change.is_ours and not change.fills_a_cache)
            outlook = Outlook.SUSPECT if is_ours else Outlook.PASSING
            return Refused(obstacle or _obstacle_of_change(change), outlook, self.clues(), others)
        assert obstacle
        try:
            conditions = self._conditions or self._conditions_so_far()
            # Without circumstances, every call of the signature is refused.
            is_of_use = self._status.is_asked and not self._arguments.obstacle
            circumstances = self._circumstances(conditions) if is_of_use else None
        except (UnrecordableError, *NO_PLAN):
            circumstances = None
        return Refused(obstacle, Outlook.LASTING, self.clues(), others, circumstances)

    def _circumstances(self, arithmetic: Arithmetic, has_effects: bool = False) -> Circumstances:
        """Return all that the call relied on, besides its signature. References are weak from then on."""
        recorder = self._recorder
        arguments = self._arguments
        state = self._state
        tracker = recorder.tracker
        state.keep_containers_apart(arguments.containers, are_changed=bool(arguments.changed()))
        state.keep_tensors_apart(tracker.gradients)
        if recorder.switches.has_built_a_graph:
            recorder.autograd.guard_inputs()
        guards = [*state.guards(), *arguments.guards(recorder.tape.inputs.values())]
        bound = {root.gradient_of for root in tracker.inputs}
        for holder, grad in tracker.gradients.items():
            if state.is_argument(holder):
                state.slots.guard_stored(holder, "is_leaf", holder.is_leaf)
            if tracker.input_of(holder) in bound:
                continue
            if state.is_argument(holder):
                state.slots.guard_stored(holder, "grad", grad)
            else:
                guards.append(Guard(kinds.ATTRIBUTE, holder, "grad", 0, grad, f"{state.source(holder)}.grad"))
        graph = Graph(tuple(tracker.inputs), arithmetic, variables=state.listed_variables())
        checker = Checker([*state.argument_guards(), *guards], state.holdings, has_effects)
        return Circumstances(graph, checker, arguments.end, arguments.types)


def _obstacle_of_change(change: Change) -> Obstacle:
    if not change.is_ours:
        return Obstacle(Code.STATE_CHANGE, f"something else changes `{change.source}` during the call", change.line)
    if change.fills_a_cache:
        return Obstacle(Code.FILLS_A_CACHE, f"it adds an entry ({change.source})", change.line)
    reason = f"it changes Python state ({change.source}) in a way that a replay cannot"
    return Obstacle(Code.STATE_CHANGE, reason, change.line)
