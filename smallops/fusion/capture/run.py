"""One recorded run of a function, from its call to its graph and its guards."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from smallops.dispatch import recording
from smallops.dispatch.trees import Args, Kwargs
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.dispatch_mode import DispatchMode
from smallops.fusion.capture.function_mode import FunctionMode
from smallops.fusion.capture.outputs import Outputs
from smallops.fusion.capture.python import frames
from smallops.fusion.capture.python.guards import Guard, Guards
from smallops.fusion.capture.python.libraries import as_written, first_line
from smallops.fusion.capture.python.variables import History
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.capture.replacing import Replacer
from smallops.fusion.graph.ir import Graph, Output
from smallops.native.abi.search import ProbeError
from smallops.native.runtime import guards as kinds

T = TypeVar("T")


class Captured(NamedTuple):
    graph: Graph
    results: dict[Output, torch.Tensor]  # the new tensors that outlast the call

    @property
    def needs_grad(self) -> bool:
        return any(each.needs_grad for each in self.results)


def run(recorder: Recorder, function: Callable[..., object], arguments: Arguments, history: History) -> object:
    """Call a function, with symbolic numbers for the arguments that have had two values."""
    if obstacle := arguments.obstacle or _why_python_cannot_be_observed():
        recorder.place = first_line(function)
        recorder.give_up(obstacle)
        return as_written(function, *arguments.call({}))
    numbers = arguments.numbers.items()
    changing = {slot: each for slot, each in numbers if history.has_changed(arguments.names[slot], each)}
    symbolic = {slot: recorder.tape.input(slot, each) for slot, each in (changing | arguments.arrays).items()}
    for root in (function, *arguments.others.values()):
        recorder.state.find(root, "an argument", until_named=True)
    return _watched(recorder, function, *arguments.call(symbolic))


def graph_of(recorder: Recorder, arguments: Arguments, result: object) -> Captured:
    """Return the graph of a run that met no obstacle, unless what it has left behind is one."""
    tracker, outputs = recorder.tracker, Outputs(recorder, arguments)
    tracker.check_inputs()
    recorder.conversions.check_constants()
    for root in tracker.writes:
        recorder.state.check_apart(tracker.inputs[root].tensor)
    effects, gradients = tuple(outputs.effects()), outputs.gradients()
    described = outputs.describe(result, "its result")
    graph = Graph(
        inputs=tuple(tracker.inputs),
        arithmetic=recorder.tape.finish(),
        nodes=tuple(recorder.nodes),
        result=described,
        gradients=gradients,
        version_bumps=tuple(tracker.version_bumps().items()),
        shared_versions=tracker.shared_versions() if recorder.switches.has_built_a_graph else (),
        effects=effects,
        variables=tuple(recorder.state.variables.listed),
    )
    return Captured(graph, outputs.tensors)


def guards_of(recorder: Recorder, arguments: Arguments, of_state: Guards) -> Guards:
    """Return all that a run relied on, besides its signature, its inputs' forms and its arithmetic."""
    tracker, state = recorder.tracker, recorder.state
    state.keep_containers_apart(arguments.containers, are_changed=bool(arguments.changed()))
    if recorder.switches.has_built_a_graph:
        recorder.autograd.guard_arguments()
    guards = [*arguments.guards(recorder.tape.inputs.values()), *of_state]
    bound = {root.gradient_of for root in tracker.inputs}
    for holder, grad in tracker.gradients.items():
        if state.is_argument(holder):
            state.argument_stored(holder, "is_leaf", holder.is_leaf)
        if tracker.input_of(holder) in bound:
            continue
        if state.is_argument(holder):
            state.argument_stored(holder, "grad", grad)
        else:
            guards.append(Guard(kinds.ATTRIBUTE, holder, "grad", expected=grad))
    return Guards([*state.argument_guards(), *guards])


def withdraw(recorder: Recorder, arguments: Arguments, result: T) -> T:
    """Put the originals in the place of the symbolic numbers. Return the result so."""
    state = recorder.state
    state.variables.put_back()
    recorder.windows.clear()
    if not recorder.tape.numbers:
        return result
    replacer = Replacer(recorder.tape, state.has)
    for location in state.changes.locations():
        replacer.replace_in(location)
    for container in arguments.containers.values():
        replacer.replaced(container)
    return replacer.replaced(result)


def _watched(recorder: Recorder, function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """Call a function within the modes that see its ops, and with the observer of its Python."""
    below, outer, observer = DispatchMode(recorder), recording.THREAD.recorder, recorder.observer
    try:
        observer.modes.enter(FunctionMode(recorder, below), below)
        recording.THREAD.recorder = recorder
        observer.start()
        result = as_written(function, args, kwargs)
    finally:
        has_seen_all = observer.stop()
        recording.THREAD.recorder = outer
        observer.modes.leave()
    if not recorder.failure:
        recorder.tape.settle()
        with recorder.attempt:
            recorder.switches.check()
            recorder.generators.check()
    if not (has_seen_all or recorder.failure):
        recorder.give_up("a debugger keeps it from being observed", for_now=True)
    return result


def _why_python_cannot_be_observed() -> str:
    try:
        frames.offsets()
    except ProbeError as error:
        return f"this release of Python cannot be observed: {error}"
    return ""
