"""Makes each op of a call that is being recorded, by the kernel that will replay it, and adds its node."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
import torch
from torch._ops import OpOverload
from torch.optim import Optimizer

from smallops.dispatch.checking import Snapshot, state_of
from smallops.dispatch.decisions import Reason
from smallops.dispatch.modes import Unwatched
from smallops.dispatch.op import Op, parameters_taking
from smallops.dispatch.program import Program
from smallops.dispatch.signature import by_slot
from smallops.dispatch.trees import Args, Kwargs, leaves, mapped, tensors_in
from smallops.dispatch.values import ndarray
from smallops.fusion.budget import MAX_NODES_AT_ONCE
from smallops.fusion.capture import training
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.conversions import Conversions
from smallops.fusion.capture.errors import UnrecordableError
from smallops.fusion.capture.numbers import Tape
from smallops.fusion.capture.python.calls import Calls
from smallops.fusion.capture.python.facts import Facts
from smallops.fusion.capture.python.instructions import Instructions, NoConversions
from smallops.fusion.capture.python.libraries import Place, library_entered, user_place
from smallops.fusion.capture.python.observer import Observer
from smallops.fusion.capture.python.state import State
from smallops.fusion.capture.python.switches import Generators, Switches
from smallops.fusion.capture.python.tracing import call_muted, call_unmuted
from smallops.fusion.capture.python.variables import History, Variables
from smallops.fusion.capture.python.warning import Warner
from smallops.fusion.capture.survey import Survey
from smallops.fusion.capture.tracking import Tracker, Workspaces
from smallops.fusion.capture.windows import Windows
from smallops.fusion.graph.arithmetic import Arithmetic
from smallops.fusion.graph.ir import Form, Node, View, expect
from smallops.fusion.graph.selection import NO_KERNEL, KernelCall, kernel_call
from smallops.fusion.graph.templates import flat_call
from smallops.native.abi.libtorch import MAX_RANK
from smallops.native.interruptions import DeferredSignals
from smallops.native.notices import say_once
from smallops.ops.functions import FUNCTIONS

T = TypeVar("T")


class _Handling(NamedTuple):
    """Each op enters several of these blocks, and a class is quicker to enter than a generator."""

    kind: type[Exception]
    on_error: Callable[[BaseException], None]
    is_handled: bool

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        if not isinstance(error, self.kind):
            return False
        self.on_error(error)
        return self.is_handled


class Draft(NamedTuple):
    """A call that is about to be made: how to make its node once the results are known, and its kernel, if any."""

    node: functools.partial[Node]
    call: KernelCall | None


class AutogradWatcher(Protocol):
    """The part of a recording that follows autograd. See `smallops.autograd.watching`."""

    calling: Any

    def replacement_for(self, op: OpOverload, args: Args) -> Callable[..., object] | None:
        """Return what to call in place of an op that a backward pass makes only because a mode is on."""

    def noting(self, make: Callable[..., object], op: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        """Have `make` make an op or apply a known `Function`, and note the node that autograd gives it."""

    def before_pass(self, outputs: list[object], accumulates: bool, creates_graph: bool) -> None:
        """Raise `UnrecordableError` unless a backward pass from some tensors can be recorded."""

    def guard_arguments(self) -> None:
        """Add what a graph relies on in the arguments, besides their signature."""

    def clear(self) -> None: ...


class Recorder:
    """One call's recording.

    Attributes:
        failure: Why the call cannot be recorded, once that is known. From then on it runs as written.
        is_final: Whether that will also be so at the next call.
        cause: The failure as a `Reason`, where it is one.
        place: The line of the user's code that is to blame.
        attempt: A block that gives up if it finds something that cannot be recorded.
        pinned_at, branched_at: Where it first relied on a changing number's value, and on a tensor's.
        has_stopped_looking: Whether it has failed, and wants to hear of no other obstacle.
        is_asked: Whether the user has asked for it. If not, it stops at the first obstacle, and a backward pass is one.
        conditions: The comparisons that led to the failure.
        noting_errors: A block that makes an op.
    """

    def __init__(
        self,
        arguments: Arguments,
        history: History,
        max_nodes: int,
        stops: bool,
        undo: Snapshot | None,
        watcher: Callable[["Recorder"], AutogradWatcher],
    ) -> None:
        self._stops, self._undo = stops, undo
        self.nodes: list[Node] = []
        self.tape = Tape(self._on_pin)
        self.failure, self.is_final = "", True
        self.cause: Reason | None = None
        self.place: Place | None = None
        self.pinned_at: Place | None = None
        self.branched_at: Place | None = None
        self.conditions: Arithmetic | None = None
        self.survey, self.is_asked, self.has_stopped_looking = Survey(), True, False
        self.state = State(arguments.replaceable, Variables(arguments.end, history, self.tape), self.tape)
        self.state.is_trial = undo is not None
        self.signals, self.generators, self.conversions = DeferredSignals(), Generators(), Conversions(self)
        self.switches, self._calls = Switches(self.state), Calls(self.state, self.generators)
        self.observer = Observer(
            Instructions(self._calls, self.conversions, Warner(self.state, self._on_obstacle, self.on_warning)),
            self._on_obstacle,
            self.survey.add,
        )
        self.tracker = Tracker(arguments.tensors, self.state, undo)
        self.windows = Windows(self.tape, self.tracker, self.nodes)
        self.autograd = watcher(self)
        self.workspaces = Workspaces()
        self.attempt = _Handling(UnrecordableError, lambda error: self.give_up(str(error)), is_handled=True)
        self.noting_errors = _Handling(Exception, self._on_error, is_handled=False)
        self.is_too_long = False
        self._max_nodes = max_nodes
        self.unwatched = Unwatched()

    def give_up(self, reason: str, for_now: bool = False) -> None:
        self._fail(reason, for_now)
        if self._undo or (self._stops and not for_now):
            raise UnrecordableError(reason)

    def _on_obstacle(self, reason: str) -> None:
        """It may be part of a lazy initialisation, as only the end of the call will tell. So `strict` waits."""
        self._stops = False
        self.give_up(f"{reason}, by way of `{entered}`" if (entered := library_entered()) else reason)

    def _fail(self, reason: str, for_now: bool = False) -> None:
        if not self.failure:
            self.failure, self.is_final, self.place = reason, not for_now, self.place or user_place()
            self.conditions = self.tape.conditions()
            self.survey.begin(self.place)
            self.has_stopped_looking = for_now or self.is_too_long or not self.is_asked
        self.observer.give_up(None if self.has_stopped_looking else self._onlooker)
        self.signals.deliver()  # the rest of the call may take any time, or wait for one

    def _onlooker(self) -> Instructions:
        """Return what observes the rest of a call that has failed. Nothing that it notes is used."""
        return Instructions(Calls(self.state.aside(), Generators()), NoConversions())

    def note_facts(self) -> None:
        """Have the run note what is needed to make plans for other sizes."""
        self.observer.facts = Facts(self._calls)

    def clear(self) -> None:
        self.nodes.clear()
        self.autograd.clear()
        self.workspaces.clear()
        self.observer.clear()

    def let_go(self) -> None:
        """Drop the program's tensors and objects. The parts refer to each other, so they wait for the collector.

        Call it while signals still wait: a finalizer in Python would swallow a handler's exception.
        """
        self.clear()
        for part in (self.tracker, self.conversions, self.state.variables, self.state.changes, self.state):
            vars(part).clear()

    def undo(self) -> None:
        """Take back what a trial has done that its snapshot does not cover."""
        self.state.changes.undo()
        for root, (tensor, _, _) in self.tracker.inputs.items():
            if tensor.requires_grad != root.requires_grad and tensor.is_leaf:
                tensor.requires_grad_(root.requires_grad)

    def call_unwatched(self, function: Callable[..., T], *args: object) -> T:
        def call() -> T:
            with self.unwatched:
                return function(*args)

        return call_muted(call)

    # Nodes

    def draft(
        self,
        name: str,
        op: Callable[..., object] | Op,
        args: Args,
        kwargs: Kwargs,
        written: list[torch.Tensor],
        draws: bool,
        excuse: str = "",
    ) -> Draft:
        """Note what a call is about to do. With an `excuse`, or if no kernel takes it, it is left to torch."""
        views: dict[int, View] = {}

        def described(leaf: object) -> object:
            if isinstance(leaf, torch.Tensor):
                if id(leaf) not in views:
                    views[id(leaf)] = self.windows.view(leaf, isinstance(op, Op) and leaf.requires_grad)
                return views[id(leaf)]
            if self.tape.is_symbolic(leaf):
                return self.tape.symbol(leaf)
            if isinstance(leaf, np.ndarray):
                raise UnrecordableError(
                    f"it gives `{name}` NumPy arrays that it cannot follow: convert each with `from_numpy`"
                )
            return self._generator(leaf) if isinstance(leaf, torch.Generator) else leaf

        operands = tuple([mapped(described, each) for each in args]), kwargs and mapped(described, kwargs)
        self.conversions.check_constants([view.root for view in views.values()])
        if not (excuse or all(view.root.layout.is_addressable for view in views.values())):
            excuse = f"it uses a tensor of more than {MAX_RANK} dimensions, or of a dtype without kernels"
        call = None if excuse else kernel_call(op, tuple(args), kwargs)
        program, excuse = self._program_of(call) if call else (None, excuse or NO_KERNEL)
        formula = None
        if call and program:
            given = by_slot(call.args, call.kwargs)
            for slot in given if self.tape.values else ():
                if self.tape.is_symbolic(given[slot]) and not program.reads_number(slot):
                    self.tape.pin(given[slot])
            if isinstance(op, Op):
                written = tensors_in([given[slot] for slot, _ in program.writes])
            elif not (written or program.may_decline):  # so torch will never want the elements either
                used = {id(given.get(slot)) for slot in program.used_slots}
                operands = without_values(operands, [view for key, view in views.items() if key not in used])
            formula = program.formula and mapped(described, program.formula.applied_to(given))
        for tensor in written:
            self.conversions.note_write(self.windows.write(tensor, views[id(tensor)]))
        writes = tuple(views[id(tensor)].root for tensor in written)
        if draws:
            self.generators.check()
        may_raise = program is None or program.may_decline
        node = functools.partial(
            Node,
            name,
            op,
            *operands,
            writes=writes,
            may_raise=may_raise,
            draws=draws,
            formula=formula,
            left_to_torch=excuse,
        )
        return Draft(node, self.tape.plain(call) if program else None)

    def _program_of(self, call: KernelCall) -> tuple[Program | None, str]:
        """Return the program that will make a call, or else why there is none."""
        with self.unwatched:
            decision = self.tape.plain(call).ask(call.dispatcher.dry, self.unwatched)
        program = decision.plan.program if decision.plan and decision.route == "numba" else None
        return (program, "") if program else (None, decision.reason)

    def _generator(self, given: Any) -> torch.Generator:
        """An op is given another Python object than the function has."""
        found: list[Any] = [each for each in self.state.found.values() if issubclass(type(each), torch.Generator)]
        generator = next(
            (each for each in [*found, cast(Any, torch.default_generator)] if each._cdata == given._cdata), None
        )
        if generator is None:
            raise UnrecordableError("it uses a generator from a place that smallops cannot watch")
        if self._undo and generator not in self.generators.watched():
            self._undo.generators.append((generator, state_of(generator)))
        self.generators.watch(generator)
        return generator

    def finish(self, make_node: Callable[..., Node], result: object, operands: list[torch.Tensor]) -> Node:
        """Return a call's node, given what it returned and took."""
        returned: list[Any] = leaves(result)
        are_new = (isinstance(each, torch.Tensor) and not self.windows.is_view(each, operands) for each in returned)
        roots = [
            self.tracker.add_result(each, operands) if is_new else None
            for each, is_new in zip(returned, are_new, strict=True)
        ]
        results = tuple(root.whole if root else None for root in roots)
        node = make_node(results=results, follows_python=self._has_done_more_than_ops())
        if not all(each is None or isinstance(each, torch.Tensor) for each in returned):
            raise UnrecordableError(f"{node.name} gives a value of a tensor to Python")
        if node.draws:
            self.generators.drew()
        self.observer.note_op()
        return node

    def note_views(self, source: torch.Tensor, views: list[torch.Tensor]) -> None:
        for view in views:
            if not self.windows.is_view(view, [source]):
                self.tracker.add_view(view, source)
        self.observer.note_op()

    def read(self, name: str, op: Callable[..., object], *tensors: torch.Tensor) -> Any:
        """Make and record a call that gives Python something of its tensors' values. Return what the function gets."""
        with self.unwatched:
            views = tuple(map(self.windows.view, tensors))
            self.conversions.check_constants([view.root for view in views])
            with self.noting_errors:
                value = op(*tensors)
        place, given = self.tape.read(value)
        is_native = op is torch._C.TensorBase.item and views[0].root.layout.is_addressable
        self.add(Node(name, op, views, gives=place, left_to_torch="" if is_native else "it makes a Python object"))
        self.observer.note_op()
        return given

    def convert(self, function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        """Make and record a call that makes a tensor of changing numbers."""
        call, numbers = flat_call(function, args, kwargs, self.tape.is_symbolic)
        draft = functools.partial(self.draft, "tensor", call, numbers, {}, [], False, "it reads Python objects")
        return self._call_whole(draft, call, numbers, {})

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        for following in self.windows.after(node):
            self.add(following)
        if node.op is expect:
            self.branched_at = self.branched_at or user_place()
        if MAX_NODES_AT_ONCE < len(self.nodes) <= self._max_nodes:
            say_once("recording a function of thousands of ops, which takes seconds. Later calls are replayed")
        if len(self.nodes) > self._max_nodes:
            self.is_too_long = True
            raise UnrecordableError(f"it makes more than {self._max_nodes:,} ops")

    def _has_done_more_than_ops(self) -> bool:
        """Return whether an error now would leave more behind than writes and draws, or reach the program's code."""
        has_changed_state = self.state.write_count or self.state.changes.appendings
        return bool(has_changed_state or self.tracker.gradients or self.observer.has_met_blocks)

    # What smallops' own functions ask for

    def splice(self, op: Op, in_torch: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        if self.failure:
            return in_torch(*args, **kwargs)
        return call_muted(self._splice, op, in_torch, args, kwargs)

    def _splice(self, op: Op, in_torch: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        with torch._C.DisableTorchFunction():
            tensors = tensors_in((args, kwargs))
            needs_grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if needs_grad and not op.ignores_grad:
            self._follow_numbers(op, in_torch, args, kwargs)
            return call_unmuted(in_torch, args, kwargs)  # which is then recorded op by op
        draft = functools.partial(self.draft, op.name, op, args, kwargs, tensors * op.writes, op.draws)
        return self._call_whole(draft, FUNCTIONS[op.name].__smallops__.quiet, args, kwargs)

    def _follow_numbers(self, op: Op, in_torch: Callable[..., object], args: Args, kwargs: Kwargs) -> None:
        """Have the observer see what a routine's torch version does with its numbers."""
        if not self.tape.symbolic_in((args, kwargs)):
            return
        self.state.find(inspect.unwrap(in_torch), op.name)
        given = dict(zip(op.signature.parameters, args, strict=False)) | dict(kwargs)
        self.tape.pin([given.get(name) for name in parameters_taking(op.rule, ndarray)])  # which become tensors first
        self.tape.receive((args, kwargs))

    def call_out(self, name: str, function: Callable[..., object], args: Args, written: list[torch.Tensor]) -> object:
        draft = functools.partial(self.draft, name, function, args, {}, written, False, "it is a kernel")
        return call_muted(self._call_whole, draft, function, args, {})

    def live_groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        return call_muted(self._live_groups, optimizer)

    def _live_groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        if not self.failure:
            with self.attempt:
                if not all(map(self.state.has, optimizer.param_groups)):
                    raise UnrecordableError("it makes an optimizer, or a group for one")
                return [training.live(self.tape, self.state, each) for each in optimizer.param_groups]
        return optimizer.param_groups

    def _call_whole(
        self, make_draft: Callable[[], Draft], function: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        with self.unwatched:
            draft = None
            if not self.failure:
                with self.attempt:
                    draft = make_draft()
            with self.noting_errors:
                result = draft.call.run() if draft and draft.call else function(*args, **kwargs)
            if draft and not self.failure:
                with self.attempt:
                    self.add(self.finish(draft.node, result, tensors_in((args, kwargs))))
            return result

    def _on_error(self, _: BaseException) -> None:
        """The function may catch an op's error, and would then have branched on values."""
        self._fail("it catches an error of an op")

    def on_warning(self) -> None:
        """Most of torch's come only once in a process."""
        self._fail("it calls an op that gives a warning", for_now=True)

    def _on_pin(self) -> None:
        self.pinned_at = self.pinned_at or (None if self.failure else user_place())


def without_values(operands: T, views: Collection[object]) -> T:
    """Return a node's operands with only the forms of some views."""
    if not views:
        return operands
    return mapped(
        lambda leaf: Form(leaf.layout) if type(leaf) is View and any(leaf is each for each in views) else leaf, operands
    )
