"""Makes each op of a call that is being recorded, by the kernel that will replay it, and adds its node."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from smallops.capture.sharing import SharedMemory
from smallops.capture.size_tracking import SizeTracker
from smallops.capture.tracking import Tracker
from smallops.capture.windows import Windows
from smallops.dispatch.checking import Snapshot, state_of
from smallops.dispatch.jit_calls import JitCall, is_number
from smallops.dispatch.modes import Unwatched
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.op import Op
from smallops.dispatch.program import Program
from smallops.dispatch.signature import by_slot
from smallops.dispatch.trees import Args, Kwargs, leaves, mapped, tensors_in
from smallops.graph.ir import Form, Node, View, expect
from smallops.graph.kernel_choice import NO_KERNEL, KernelCall, kernel_call
from smallops.graph.templates import flat_call
from smallops.native.abi.libtorch import MAX_RANK
from smallops.observer.libraries import user_line
from smallops.observer.observer import Observer
from smallops.observer.state import State
from smallops.observer.status import Status
from smallops.observer.switches import Generators
from smallops.system.notices import say_once
from smallops.torch_internals import TensorBase, cpp_address_of

T = TypeVar("T")

MAX_NODES = 50_000
MAX_NODES_AT_ONCE = 3_000  # a longer function is recorded only once it has been called often
IN_PYTHON = "it is a kernel whose call needs Python"
UNKNOWN_ARRAYS = "it gives `{}` NumPy arrays that it cannot follow: convert each with `from_numpy`"


class PendingNode(NamedTuple):
    """An op that is about to run: a function that makes its node from its results, and its kernel call, if any."""

    make_node: functools.partial[Node]
    call: KernelCall | None


class NodeBuilder:
    """Builds the nodes of one recorded call, and holds the parts that know where their operands come from."""

    def __init__(
        self,
        status: Status,
        state: State,
        tracker: Tracker,
        generators: Generators,
        observer: Observer,
        max_nodes: int,
        undo: Snapshot | None,
        sizes: SizeTracker,
    ) -> None:
        self.sizes = sizes
        self.listed: list[Node] = []
        self.status = status
        self.tape = state.tape
        self.tracker = tracker
        self.windows = Windows(self.tape, tracker, self.listed)
        self.shared = SharedMemory()
        self.unwatched = Unwatched()
        self._state = state
        self.generators = generators
        self._observer = observer
        self._max_nodes = max_nodes
        self._undo = undo

    def prepare(
        self,
        name: str,
        op: Callable[..., object] | Op,
        args: Args,
        kwargs: Kwargs,
        written: list[torch.Tensor],
        draws: bool,
        reason: str = "",
    ) -> PendingNode:
        """Note what an op is about to do. It is left to torch if a `reason` is given, or if no kernel takes it."""
        views: dict[int, View] = {}

        def described(leaf: object) -> object:
            if isinstance(leaf, torch.Tensor):
                if id(leaf) not in views:
                    views[id(leaf)] = self.windows.view(leaf, isinstance(op, Op) and leaf.requires_grad)
                return views[id(leaf)]
            if self.tape.is_symbolic(leaf):
                return self.tape.symbol(leaf)
            if isinstance(leaf, np.ndarray):
                raise UnrecordableError(Code.NUMPY, UNKNOWN_ARRAYS.format(name))
            return self._generator(leaf) if isinstance(leaf, torch.Generator) else leaf

        operands = tuple([mapped(described, each) for each in args]), kwargs and mapped(described, kwargs)
        self.shared.check_constants([view.root for view in views.values()])
        if not (reason or all(view.root.layout.is_addressable for view in views.values())):
            reason = f"it uses a tensor of more than {MAX_RANK} dimensions, or of a dtype without kernels"
        call = None if reason else kernel_call(op, tuple(args), kwargs)
        program, reason = self._program_of(call) if call else (None, reason or NO_KERNEL)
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
            self.shared.note_write(self.windows.write(tensor, views[id(tensor)]))
        writes = tuple(views[id(tensor)].root for tensor in written)
        if draws and self.status.is_rehearsal:
            raise UnrecordableError(Code.GENERATOR, "it draws random numbers")
        if draws:
            self.generators.check()
        make_node = functools.partial(
            Node,
            name,
            op,
            *operands,
            writes=writes,
            may_raise=program is None or program.may_decline,
            draws=draws,
            formula=formula,
            left_to_torch=reason,
        )
        return PendingNode(make_node, self.tape.plain(call) if program else None)

    def prepare_kernel(self, call: JitCall, args: Args, written: list[torch.Tensor]) -> PendingNode:
        if self._undo and not call.is_reversible:
            raise UnrecordableError(Code.STATE_CHANGE, f"`{call.name}` may do what `explain` could not take back")
        for number in (each for each in self.tape.symbolic_in(args) if type(each) is int):
            self.tape.pin(self.tape.compute(is_number, number, may_raise=False))  # a larger one has another type
        make_node = self.prepare(call.name, call, args, {}, written, bool(call.savers), IN_PYTHON).make_node
        views = [each for each in leaves(make_node.args) if type(each) is View]
        is_direct = call.entry_point and all(each.root.layout.is_addressable for each in views)
        return PendingNode(functools.partial(make_node, left_to_torch="" if is_direct else IN_PYTHON), None)

    def save(self, savers: Iterable[Callable[[], Callable[[], object]]]) -> None:
        """Have a trial put back what some functions save."""
        if self._undo:
            self._undo.add_saved(savers)

    def _program_of(self, call: KernelCall) -> tuple[Program | None, str]:
        """Return the program that will make a call, or else why there is none."""
        with self.unwatched:
            decision = self.tape.plain(call).ask(call.dispatcher.dry, self.unwatched)
        program = decision.plan.program if decision.plan and decision.route == "numba" else None
        return (program, "") if program else (None, decision.reason)

    def _generator(self, given: Any) -> torch.Generator:
        """Return the program's own object for a generator, and watch it. torch gives an op a new Python object."""
        found: list[Any] = [each for each in self._state.found.values() if issubclass(type(each), torch.Generator)]
        found.append(torch.default_generator)
        generator = next((each for each in found if cpp_address_of(each) == cpp_address_of(given)), None)
        if generator is None:
            raise UnrecordableError(Code.GENERATOR, "it uses a generator from a place that smallops cannot watch")
        if self._undo and generator not in self.generators.watched():
            self._undo.generators.append((generator, state_of(generator)))
        self.generators.watch(generator)
        return generator

    def finish(self, make_node: Callable[..., Node], result: object, operands: list[torch.Tensor]) -> Node:
        """Return a call's node, given what it returned and took."""
        returned: list[Any] = leaves(result)
        results = []
        for each in returned:
            is_new = isinstance(each, torch.Tensor) and not self.windows.is_view(each, operands)
            root = self.tracker.add_result(each, operands) if is_new else None
            results.append(root.whole if root else None)
        node = make_node(results=tuple(results), follows_python=self._has_done_more_than_ops())
        if not all(each is None or isinstance(each, torch.Tensor) for each in returned):
            raise UnrecordableError(Code.RAW_VALUES, f"{node.name} gives a value of a tensor to Python")
        if node.draws:
            self.generators.drew()
        self._observer.note_op()
        return node

    def note_views(self, source: torch.Tensor, views: list[torch.Tensor]) -> None:
        for view in views:
            if not self.windows.is_view(view, [source]):
                self.tracker.add_view(view, source)
        self._observer.note_op()

    def read(self, name: str, op: Callable[..., object], *tensors: torch.Tensor) -> Any:
        """Make and record a call that gives Python something of its tensors' values. Return what the function gets."""
        with self.unwatched:
            views = tuple(map(self.windows.view, tensors))
            self.shared.check_constants([view.root for view in views])
            with self.status.noting_errors:
                value = op(*tensors)
        place, given = self.tape.read(value)
        is_native = op is TensorBase.item and views[0].root.layout.is_addressable
        self.add(Node(name, op, views, gives=place, left_to_torch="" if is_native else "it makes a Python object"))
        self._observer.note_op()
        return given

    def convert(self, function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        """Make and record a call that makes a tensor of changing numbers."""
        call, numbers = flat_call(function, args, kwargs, self.tape.is_symbolic)
        prepare = functools.partial(self.prepare, "tensor", call, numbers, {}, [], False, "it reads Python objects")
        return self.call_whole(prepare, call, numbers, {})

    def call_whole(
        self, prepare: Callable[[], PendingNode], function: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        """Make a call out of sight of the modes, and record it as one node."""
        with self.unwatched:
            pending = None
            if not self.status.obstacle:
                with self.status.attempt:
                    pending = prepare()
            with self.status.noting_errors:
                result = pending.call.run() if pending and pending.call else function(*args, **kwargs)
            if pending and not self.status.obstacle:
                with self.status.attempt:
                    node = self.finish(pending.make_node, result, tensors_in((args, kwargs)))
                    if self.sizes.is_on and isinstance(node.op, Op):
                        self.sizes.note(node.op, args, kwargs, result, node)
                    self.add(node)
            return result

    def add(self, node: Node) -> None:
        self.listed.append(node)
        self._state.memories.note_step()
        for following in self.windows.after(node):
            self.add(following)
        if node.op is expect:
            self.status.branched_at = self.status.branched_at or user_line()
        if MAX_NODES_AT_ONCE < len(self.listed) <= self._max_nodes:
            say_once("recording a function of thousands of ops, which takes seconds. Later calls are replayed")
        if len(self.listed) > self._max_nodes:
            raise UnrecordableError(Code.TOO_MANY_OPS, f"it makes more than {self._max_nodes:,} ops")

    def _has_done_more_than_ops(self) -> bool:
        """Return whether an error now would leave more behind than writes and draws, or reach the program's code."""
        has_changed_state = self._state.write_count or self._state.changes.appendings
        return bool(has_changed_state or self.tracker.gradients or self._observer.has_met_blocks)


def without_values(operands: T, views: Collection[object]) -> T:
    """Return a node's operands with a `Form` for each of some views, whose elements the op does not read."""
    if not views:
        return operands
    ids = set(map(id, views))
    return mapped(lambda leaf: Form(leaf.layout) if type(leaf) is View and id(leaf) in ids else leaf, operands)
