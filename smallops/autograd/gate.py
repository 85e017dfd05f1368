"""The gate, where every backward pass begins. It goes by plans, or to torch with fused nodes kept or expanded.

torch's engine cannot take a change to the graph once it has begun. So this is the last moment for a fused node to
expand. The C function behind `run_backward` is replaced, which leaves all of torch's Python objects as they are.
"""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from smallops.autograd import cpp, fused_nodes, node_classes, under_way
from smallops.autograd.cpp import Node
from smallops.autograd.engine import Engine, Request
from smallops.compiler.structs import WORD, keep_forever
from smallops.compiler.target import CompilerUnavailableError
from smallops.dispatch import decisions, modes
from smallops.dispatch.decisions import Decision, Reason
from smallops.dispatch.function import unseen_by_dynamo, untraced
from smallops.dispatch.trees import Args, Kwargs
from smallops.dispatch.warned import Overheard, listening
from smallops.native import startup
from smallops.native.abi import python_api, raw
from smallops.native.abi.autograd_probe import owner_of
from smallops.native.abi.search import ProbeError, expect, word_at
from smallops.native.runtime.autograd import gate as native
from smallops.native.runtime.autograd import survey
from smallops.native.runtime.autograd.gate import GATE
from smallops.torch_internals import (
    DisableTorchFunction,
    ImperativeEngine,
    current_graph_task_id,
    execution_engine,
    is_autograd_compiled,
)

_UNUSUAL = Decision("torch", "it has `create_graph` or several tensors")
_NESTED = Decision("torch", "another backward pass is under way")
_METHOD_WORDS = 4  # in a `PyMethodDef`: the name, the function, the flags and the docstring

_engine: Engine | None = None  # the engine of `accelerate`, while that is on


def install() -> None:
    """Have every pass come here from now on, or raise `ProbeError` or `CompilerUnavailableError`."""
    cpp.load()
    fused_nodes.register_class()
    _native_survey()
    cpp.load_routines()
    _redirect()


def watch_passes() -> None:
    """Have every pass come here, if that can be done. Until then, no replay adds to a gradient."""
    with contextlib.suppress(ProbeError, CompilerUnavailableError):
        _redirect()


def plan_passes(are_planned: bool, observes: Callable[[], bool] = lambda: True) -> None:
    """Turn backward plans on, with none made yet, or off. `observes` is for the `Engine`."""
    global _engine
    _engine = Engine(observes=observes) if are_planned else None
    try:
        if are_planned:
            _redirect()
    except (ProbeError, CompilerUnavailableError):  # torch's engine still works
        _engine = None


def restart() -> None:
    """Make all plans dormant until they are earned again."""
    global _engine
    _engine = _engine and Engine(after=_engine)


def _redirect() -> None:
    with under_way.LOCK:
        _replace_run_backward()


@functools.cache
def _replace_run_backward() -> None:
    """Put the gate in place of the C function behind `run_backward`, once. The gate gets a copy of the original."""
    method = ImperativeEngine.run_backward
    bound = method.__get__(execution_engine)
    function = python_api.routine_of_builtin(bound)
    definition = word_at(id(bound) + object.__basicsize__)
    expect(word_at(definition + WORD) == function and word_at(definition + 2 * WORD) & 0xFFFF == 3, "`run_backward`")
    words = raw.words_at(definition, _METHOD_WORDS)
    keep_forever(copy := (raw.Word * _METHOD_WORDS)(*words))
    original = python_api.new_builtin(copy, id(bound.__self__), None)
    startup.lend_levels(_run_backward)
    GATE.handler = keep_forever(functools.partial(_run_backward, listening(original, Overheard.give)))
    routine = startup.load(native.run_backward)
    under_way.share_with_replays()
    words[1] = routine


@unseen_by_dynamo
def _run_backward(original: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    fused: list[Node] = []
    returned: list[Any] = []
    key = id(fused)
    under_way.UNDER_WAY[key] = threading.get_ident(), fused
    try:
        under_way.wait_for_replays()
        with under_way.LOCK:
            is_needed = _engine or fused_nodes.ACCOUNTS
            call = untraced(_begin, args, kwargs, fused, returned) if is_needed else (args, kwargs)
        return original(*call[0], **call[1]) if call else tuple(returned)
    finally:
        del under_way.UNDER_WAY[key]  # without a call, at which Ctrl-C could strike


def _begin(args: Args, kwargs: Kwargs, fused: list[Node], returned: list[Any]) -> tuple[Args, Kwargs] | None:
    """Make a pass by plans and return None, or else ready its graph for torch and return torch's arguments."""
    try:
        outputs, gradients, keeps_graph, is_plain, inputs, allows_unused, accumulates = _read(*args, **kwargs)
    except TypeError:  # torch raises it too
        return args, kwargs
    request = None
    is_simple = is_plain and len(outputs) == len(gradients) == 1 and (accumulates or inputs)
    if is_simple and type(keeps_graph) is type(allows_unused) is bool:
        request = Request(
            outputs[0], gradients[0], keeps_graph, inputs, None if accumulates else returned, allows_unused
        )
    if _engine:
        decision = _why_not() or (_engine.backward(request) if request else _UNUSUAL)
        if decisions.tallies:
            decisions.record("backward", decision)
        if decision.route != "torch":
            return None
    if not fused_nodes.ACCOUNTS:
        return args, kwargs

    status = _survey(outputs, gradients, inputs, fused)
    is_harmless = not status or (status == survey.PARTIAL and keeps_graph)  # `PARTIAL` then only wastes work
    # A plan may stand for the node of a `Function`, which the survey does not know.
    if fused and request and (is_harmless or status == survey.UNKNOWN_NODE) and not (_engine or _why_not()):
        account = fused[0].region.account
        engine = account.engine = account.engine or Engine(is_asked=True)
        if (decision := engine.backward(request)).route != "torch":
            if decisions.tallies:
                decisions.record(account.name, decision)
            return None
    if fused and not (is_plain and is_harmless and not modes.is_autograd_inspected() and not is_autograd_compiled()):
        found = fused.copy()
        fused[:] = ()
        fused_nodes.expand(found)
    if accumulates and inputs and (heads := _heads_behind(inputs)):
        inputs += heads
        return (args, {**kwargs, "inputs": inputs}) if "inputs" in kwargs else ((*args[:4], inputs, *args[5:]), kwargs)
    return args, kwargs


def _read(
    tensors: Any,
    grad_tensors: Any,
    keep_graph: Any,
    create_graph: Any,
    inputs: Any = (),
    allow_unreachable: Any = False,
    accumulate_grad: Any = False,
    **options: Any,
) -> tuple[tuple[Any, ...], tuple[Any, ...], Any, bool, tuple[Any, ...], Any, Any]:
    """Bind the arguments of `run_backward`. A *plain* pass makes no graph, and sets no option of a later release."""
    if not (isinstance(tensors, tuple) and isinstance(grad_tensors, tuple) and isinstance(inputs, tuple)):
        raise TypeError
    is_plain = not (create_graph or any(options.values()))
    return tensors, grad_tensors, keep_graph, is_plain, inputs, allow_unreachable, accumulate_grad


def _why_not() -> Decision | None:
    """Return why this thread cannot make a pass by plans now, or None if it can."""
    if is_autograd_compiled():
        return Decision.refusal(Reason.WATCHED)
    # torch's engine adds to a `.grad` under a mutex, which ours does not take.
    return _NESTED if len(under_way.UNDER_WAY) > 1 or current_graph_task_id() >= 0 else None


def _survey(outputs: Args, gradients: Args, inputs: Args, found: list[Node]) -> int:
    """Add the fused nodes of a pass to `found`. Return zero if they can stay, or else a status of the survey."""
    run_survey = _native_survey()
    unclassified = list[Node]()
    status = run_survey(found, unclassified, outputs, gradients, inputs)
    if status == survey.UNREADABLE or unclassified:
        held = list(_nodes_of(outputs))
        owners = tuple(map(owner_of, held))
        run_survey([], unclassified, owners, gradients, inputs)
        node_classes.classify(unclassified)
        found.clear()
        status = run_survey(found, [], owners, gradients, inputs)
    if status == survey.TOO_LARGE:  # any live fused node may be in the graph
        gc.collect()  # or garbage would be charged for, depending on when the collector last ran
        edges = [GradientEdge(each, 0) for each in gc.get_objects() if type(each) is fused_nodes.FusedBackward]
        found[:] = _nodes_of(edges)
    return status


def _heads_behind(inputs: Sequence[object]) -> tuple[GradientEdge, ...]:
    """Return the heads of the expanded nodes among `inputs`. `backward` runs an input's node, so it must run those."""
    expanded = (node for node in _nodes_of(inputs) if type(node) is fused_nodes.FusedBackward and not node.is_fused)
    return tuple(GradientEdge(node.head(), 0) for node in expanded)


@functools.cache
def _native_survey() -> Callable[..., int]:
    return startup.builtin(survey.survey, None)


def _nodes_of(outputs: Sequence[object]) -> Iterator[Node]:
    """Yield the nodes of some tensors and edges, skipping invalid ones, which torch will report."""
    for output in outputs:
        try:
            with DisableTorchFunction():
                node = output.node if isinstance(output, GradientEdge) else output.grad_fn  # type: ignore[attr-defined]
            if isinstance(node, torch.autograd.graph.Node) and cpp.edges_of(node) is not None:
                yield node
        except (AttributeError, RuntimeError):
            continue
