"""Observes the `backward` of a program's `autograd.Function` for a segment's plan, in a rehearsal.

The program's Python is given a new node, with copies of the tensors. Each copy has the slot of its original, so a
replay checks on the original whatever the Python has found in the copy.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from smallops.autograd import functions
from smallops.autograd.cpp import Node
from smallops.autograd.functions import Contents
from smallops.autograd.wiring import Gradients
from smallops.capture import running
from smallops.capture.arguments import Arguments
from smallops.capture.recorder import Recorder
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.trees import tensors_in
from smallops.observer import checker, frames
from smallops.observer.checker import Checker
from smallops.observer.mode_stacks import DISPATCH_MODES
from smallops.observer.rehearsal import Stopped


def calls_python(node: Node) -> bool:
    """Return whether a node is that of a `Function`, or is a fused node that stands for one."""
    if hasattr(type(node), "torch_nodes"):
        return bool(node.region.template.calls_python)
    return isinstance(node, BackwardCFunction)


def disguised(copy: Tensor, original: Tensor) -> Tensor:
    """Return a copy with its original's type, which needs grad if that does."""
    if type(original) is torch.nn.Parameter:
        return torch.nn.Parameter(copy, original.requires_grad)
    return copy.requires_grad_(original.requires_grad)


@contextlib.contextmanager
def taken_back(recorder: Recorder) -> Iterator[None]:
    """Leave the program's numbers as they were, and raise `UnrecordableError` if a rehearsal stops."""
    try:
        yield
    except Stopped as stopped:
        raise UnrecordableError(stopped.obstacle.code, stopped.obstacle.reason) from None
    finally:
        recorder.state.variables.put_back()


def begin(recorder: Recorder, arguments: Arguments) -> None:
    if arguments.containers or arguments.arrays:
        raise UnrecordableError(Code.HIDDEN_STATE, "its node has a list, a dict or an array")
    frames.offsets()
    checker.load()
    for slot in arguments.others:
        recorder.state.find_argument(slot, arguments.objects)


def call(recorder: Recorder, node: Node, gradients: Gradients, contents: Contents | None = None) -> Gradients:
    """Observe a node's `backward`. The program's own node comes with its `contents`, and a rebuilt one without."""
    if any(each is None for each in gradients):
        raise UnrecordableError(Code.GRADIENT, "one of its results has no gradient")
    if contents and tensors_in([value for _, value in contents.attributes if not isinstance(value, Tensor)]):
        raise UnrecordableError(Code.HIDDEN_STATE, "its node has tensors within a tuple")  # the survey misses those
    if contents:
        with recorder.nodes.unwatched, torch.enable_grad():
            result = contents.in_node_like(node)
            node = result.grad_fn
    DISPATCH_MODES.remove(recorder.dispatch_mode)
    try:
        apply = recorder.state.class_attribute(type(node), "apply")
        returned = running.call_observed(recorder, apply, (node, *gradients), {})
    except Stopped:
        raise
    except BaseException as error:  # the real call will raise it
        raise UnrecordableError(Code.ERROR, f"it raises {type(error).__name__}") from None
    finally:
        DISPATCH_MODES.push(recorder.dispatch_mode)
    with recorder.nodes.unwatched:
        results = functions.for_each_edge(node, returned)
        if not all(each is None or each.is_floating_point() for each in results):
            raise UnrecordableError(Code.GRADIENT, "it returns a gradient that is not of floats")
    return results


def guards_of(recorder: Recorder, arguments: Arguments) -> Checker:
    """Return the guards of a finished rehearsal. There is no second run, so it must have taken nothing on trust."""
    state = recorder.state
    recorder.tracker.check_inputs()
    inputs = recorder.tracker.inputs.items()
    if recorder.tracker.gradients or any(root.requires_grad != each.tensor.requires_grad for root, each in inputs):
        raise UnrecordableError(Code.GRADIENT, "it uses a `.grad`, or changes whether a tensor needs grad")
    if state.may_rely_on_an_address or recorder.function_mode.has_met_unknown_function:
        raise UnrecordableError(Code.UNSUPPORTED, "it calls a function that is not known to do the same each time")
    state.finish()
    guards = [*state.argument_guards(), *state.guards(), *arguments.guards(recorder.tape.inputs.values())]
    return Checker(guards, state.holdings)
