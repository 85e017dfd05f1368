"""Turns a finished recording into a plan: its guards, its steps, and what is known of it afterwards."""

import collections
from dataclasses import dataclass
from typing import Any

import torch

from smallops.dispatch.assembler import CHANGED_DURING_CALL, FRAME, Plan
from smallops.dispatch.checking import Snapshot
from smallops.dispatch.decisions import Step
from smallops.dispatch.values import version_of
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.python.guards import ABSENT, Guard, Guards, field_offset
from smallops.fusion.capture.recorder import Fragments, Recorder
from smallops.fusion.capture.training import HOOKS
from smallops.fusion.confirmation import Transcript
from smallops.fusion.graph import External, leaves
from smallops.fusion.linker import Linker, binding
from smallops.fusion.outputs import Outputs
from smallops.fusion.torch_steps import Home
from smallops.native.abi import plan as native
from smallops.native.abi import tags
from smallops.native.abi.libtorch import TensorImpl
from smallops.native.abi.probe import DTYPE_CODES
from smallops.native.compiler.structs import joined
from smallops.native.runtime import guards, replay, steps


@dataclass
class Recording:
    """What outlasts the recorder. It holds none of the arguments."""

    guards: Guards  # of the Python state
    transcript: Transcript
    fragments: Fragments  # which spare the second run their making
    generators: list[torch.Generator]
    steps: tuple[Step, ...]
    written: list[torch.Tensor]
    holders: list[torch.Tensor]  # of the gradients that the function touches

    def snapshot(self, args: Any, kwargs: Any) -> Snapshot:
        snapshot = Snapshot(self.generators)
        snapshot.grads = [(holder, holder.grad) for holder in self.holders]
        for tensor in (*leaves((args, kwargs)), *self.written, *(grad for _, grad in snapshot.grads)):
            if isinstance(tensor, torch.Tensor):
                snapshot.add_values(tensor)
        return snapshot


def fused_plan(
    recorder: Recorder, arguments: Arguments, outputs: Outputs, transcript: Transcript, function: int
) -> Plan:
    """`function` is the address of a handle on the fused function."""
    linker = _linker(recorder, arguments)
    linker.link(recorder.nodes, outputs.kept())
    if touches := list(recorder.state.touches.values()):
        linker.call_python(lambda: [touch() for touch in touches])
    returned = outputs.add_steps(linker)
    _count_writes(linker, recorder.tracker.externals)
    with linker.prologue():
        _add_guards(linker, recorder, arguments, set(recorder.tape.inputs.values()), function)
    linker.add_fallback()

    listing = tuple(
        Step(node.name, "torch", node.note) if node.is_for_torch else Step(node.name, "numba", "")
        for node in recorder.nodes
    )
    in_torch = sum(step.route == "torch" for step in listing)
    linker.reason = f"it is one plan of {len(listing)} ops" + f", {in_torch} of them torch's" * bool(in_torch)
    plan = linker.finish(arguments.signature, returned)
    found = (root for root in recorder.tracker.externals if not root.argument and root.holder is None)
    written = [root.tensor for root in found if root.writes]
    plan.recording = Recording(
        recorder.guards,
        transcript,
        recorder.fragments,
        recorder.generators.watched(),
        listing,
        written,
        list(recorder.tracker.gradients),
    )
    for root in recorder.tracker.externals:  # the plan's Python steps keep the roots, but must not keep arguments
        del root.tensor, root.autograd
    return plan


def refusing_plan(recorder: Recorder, arguments: Arguments, function: int) -> Plan:
    """Return a plan that has the function run as written, for as long as what prevented recording may be so."""
    linker = _linker(recorder, arguments)
    _add_guards(linker, recorder, arguments, set(arguments.numbers), function, evaluates=False)
    linker.run(replay.decline)
    linker.route, linker.reason = "torch", recorder.failure
    return linker.finish(arguments.signature, None)


def _linker(recorder: Recorder, arguments: Arguments) -> Linker:
    linker = Linker(arguments.end, recorder.tape)
    for root in recorder.tracker.externals:  # `replay.bind` fills the slots that follow the arguments, in order
        linker.homes[root] = Home(root.argument or linker.new_slot())
    if recorder.tape.values:
        linker.numbers = linker.new_slot()
    linker.hold(arguments.types)
    return linker


def _add_guards(
    linker: Linker, recorder: Recorder, arguments: Arguments, changing: set[int], function: int, evaluates: bool = True
) -> None:
    tracker, errors = recorder.tracker, linker.hold(CHANGED_DURING_CALL)
    by_holder = {id(root.holder) for root in tracker.externals}
    checked = [*arguments.guards(changing, recorder.state.found), *recorder.state.argument_guards(), *recorder.guards]
    checked += [
        Guard(guards.ATTRIBUTE, each, "grad", expected=grad)
        for each, grad in tracker.gradients.items()
        if id(each) not in by_holder
    ]
    for leaf in tracker.leaves:
        for name in HOOKS:
            hooks = getattr(leaf, name)
            checked.append(Guard(guards.FIELD, leaf, None, field_offset(name), ABSENT if hooks is None else hooks))
            checked += [Guard(guards.LENGTH, hooks, position=len(hooks))] if hooks is not None else []
    linker.hold(packed := Guards(checked))
    if packed.has_calls:
        linker.run(guards.check_with_calls, FRAME, *packed.location, errors)
    else:
        linker.run(guards.check, FRAME, *packed.location)

    if linker.numbers and evaluates:
        evaluate, slots = linker.hold(recorder.tape.evaluator()), list(recorder.tape.inputs.values())
        linker.run(steps.call_python, FRAME, linker.numbers, evaluate, len(slots), slots, errors)
        linker.run(replay.use_numbers, FRAME, linker.numbers)
    if found := [root for root in tracker.externals if not root.argument]:
        linker.run(replay.bind, FRAME, function, joined(_binding(linker, root) for root in found), len(found))
    if linker.overlaps:
        linker.run(replay.check_apart, FRAME, [slot for pair in linker.overlaps for slot in pair], len(linker.overlaps))


def _binding(linker: Linker, root: External) -> list[int]:
    flags = tags.INFERENCE * root.tensor.is_inference() | tags.GRAD * root.autograd[0]
    tag = tags.tag(tags.TENSOR, DTYPE_CODES[root.layout.dtype], flags, len(root.layout.shape))
    if root.holder is None:
        return binding(root.layout, holder=linker.hold(root.tensor), tag=tag)
    return binding(root.layout, holder=linker.hold(root.holder), attribute=linker.hold("grad"), tag=tag)


def _count_writes(linker: Linker, externals: list[External]) -> None:
    """Have the plan move each version counter as far as the recorded call did."""
    by_counter: dict[int, list[External]] = collections.defaultdict(list)
    for root in sorted(externals, key=lambda each: not each.writes):
        by_counter[TensorImpl(root.tensor._cdata).counter.address].append(root)
    for first, *others in by_counter.values():
        left = version_of(first.tensor) - first.version
        for root in (*others, first):  # each gets its own share, since in another call they may not be views of one
            bumps = left if root is first else min(root.writes, left)
            left -= bumps
            if bumps:
                linker._writes.append(native.Write.pack(slot=linker.homes[root].slot, version_bumps=bumps))
