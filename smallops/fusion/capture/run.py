"""One recorded run of a function, from its call to its graph and its guards."""

from collections.abc import Callable, Collection

from smallops.dispatch import recording
from smallops.dispatch.trees import Args, Kwargs
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.dispatch_mode import DispatchMode
from smallops.fusion.capture.function_mode import FunctionMode
from smallops.fusion.capture.outputs import Outputs
from smallops.fusion.capture.python import frames
from smallops.fusion.capture.python.guards import ABSENT, Guard, Guards, field_offset
from smallops.fusion.capture.python.libraries import as_written, first_line
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.capture.training import HOOKS
from smallops.fusion.graph.ir import Graph
from smallops.native.abi.search import ProbeError
from smallops.native.runtime import guards as kinds


def run(recorder: Recorder, function: Callable[..., object], arguments: Arguments, changing: Collection[int]) -> object:
    """Call a function, with symbolic numbers for the arguments in the slots of `changing`."""
    if obstacle := arguments.obstacle or _why_python_cannot_be_observed():
        recorder.place = first_line(function)
        recorder.give_up(obstacle)
        return as_written(function, *arguments.call({}))
    symbolic = {slot: recorder.tape.input(slot, arguments.numbers[slot]) for slot in changing}
    for root in (function, *arguments.others.values()):
        recorder.state.find(root, "an argument", until_named=True)
    return _watched(recorder, function, *arguments.call(symbolic))


def graph_of(recorder: Recorder, arguments: Arguments, result: object) -> Graph:
    """Return the graph of a run that met no obstacle, unless what it has left behind is one."""
    tracker, outputs = recorder.tracker, Outputs(recorder, arguments)
    tracker.check_inputs()
    for root in tracker.writes:
        recorder.state.check_apart(tracker.inputs[root].tensor)
    described, gradients = outputs.describe(result), outputs.gradients()
    bumps, touches = tuple(tracker.version_bumps().items()), tuple(recorder.state.touches.values())
    return Graph(
        tuple(tracker.inputs), recorder.tape.finish(), tuple(recorder.nodes), described, gradients, bumps, touches
    )


def guards_of(recorder: Recorder, arguments: Arguments, of_state: Guards, changing: Collection[int]) -> Guards:
    """Return all that a run relied on, besides its signature, its inputs' forms and the numbers in `changing`."""
    tracker = recorder.tracker
    guards = [*arguments.guards(changing, recorder.state.found), *recorder.state.argument_guards(), *of_state]
    bound = {id(root.holder) for root in tracker.inputs if root.is_gradient}
    for holder, grad in tracker.gradients.items():
        if id(holder) not in bound:
            guards.append(Guard(kinds.ATTRIBUTE, holder, "grad", expected=grad))
    for leaf in tracker.leaves:
        for name in HOOKS:
            hooks = getattr(leaf, name)
            guards.append(Guard(kinds.FIELD, leaf, None, field_offset(name), ABSENT if hooks is None else hooks))
            guards += [Guard(kinds.LENGTH, hooks, position=len(hooks))] if hooks is not None else []
    return Guards(guards)


def _watched(recorder: Recorder, function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """Call a function within the modes that see its ops, and with the observer of its Python."""
    below, outer = DispatchMode(recorder), recording.THREAD.recorder
    with below, FunctionMode(recorder, below):
        try:
            recording.THREAD.recorder = recorder
            recorder.observer.start()
            result = as_written(function, args, kwargs)
        finally:
            has_seen_all, recording.THREAD.recorder = recorder.observer.stop(), outer
    if not recorder.failure:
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
