"""Makes each op of a call that is being recorded, by the steps that will replay it, and notes it down."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from smallops.dispatch import recording
from smallops.dispatch.checking import Snapshot, set_version, state_of
from smallops.dispatch.decisions import REASONS
from smallops.dispatch.function import OpFunction
from smallops.dispatch.signature import by_slot
from smallops.dispatch.values import NumberArgument, UnsupportedError, version_of
from smallops.fusion.capture import training
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.numbers import Tape, is_symbolic, pinned, plain
from smallops.fusion.capture.python.calls import Calls
from smallops.fusion.capture.python.guards import Guards
from smallops.fusion.capture.python.handlers import enclosing_blocks
from smallops.fusion.capture.python.instructions import Instructions
from smallops.fusion.capture.python.libraries import Place, library_entered, user_place
from smallops.fusion.capture.python.observer import Observer
from smallops.fusion.capture.python.state import State
from smallops.fusion.capture.python.switches import Generators, Switches
from smallops.fusion.capture.python.tracing import call_muted, call_unmuted
from smallops.fusion.capture.tracking import Tracker
from smallops.fusion.fragment import Fragment
from smallops.fusion.graph import Node, Symbol, UnrecordableError, View, leaves, mapped
from smallops.native.abi.tags import WATCHED
from smallops.native.interruptions import DeferredSignals

MAX_NODES = 50_000

Fragments = dict[tuple[bytes, int], Fragment | str]  # or why there is none, by an op's plan and the length


# Each op enters several of these blocks, and a class is quicker to enter than a generator.
class _Handling(NamedTuple):
    kind: type[Exception]
    on_error: Callable[[Any], None]
    is_handled: bool

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, _: Any) -> bool:
        if kind is None or not issubclass(kind, self.kind):
            return False
        self.on_error(error)
        return self.is_handled


class _Unwatched:
    """Puts the thread in the state that a plan runs in."""

    def __init__(self, keys: Any) -> None:
        self._keys = keys

    def __enter__(self) -> None:
        self._modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
        self._recorder, recording.THREAD.recorder = recording.THREAD.recorder, None
        self._guards = torch._C.DisableTorchFunction(), torch._C._ForceDispatchKeyGuard(*self._keys)
        for guard in self._guards:
            guard.__enter__()
        self._grad_mode = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        torch._C._set_grad_enabled(self._grad_mode)
        for guard in reversed(self._guards):
            guard.__exit__(*error)
        del guard, self._guards  # in older releases, only this puts the keys back
        recording.THREAD.recorder = self._recorder
        for mode in reversed(self._modes):
            torch._C._push_on_torch_dispatch_stack(mode)


class Recorder:
    """One call's recording.

    Attributes:
        failure: Why the call cannot be recorded, once that is known. From then on it runs as written.
        is_final: Whether that will also be so at the next call.
        place: The line of the user's code that is to blame.
        attempt: A block that gives up if it finds something that cannot be recorded.
        noting_errors: A block that makes an op.
    """

    guards: Guards  # of the state, once the call has ended

    def __init__(self, arguments: Arguments, stops: bool, undo: Snapshot | None, fragments: Fragments) -> None:
        self._stops, self._undo = stops, undo
        self.nodes: list[Node] = []
        self.tape = Tape(self._on_pin)
        self.failure, self.is_final = "", True
        self.place: Place | None = None
        self.pinned_at: Place | None = None
        self.signals, self.state, self.generators = DeferredSignals(), State(arguments.replaceable), Generators()
        self.switches, calls = Switches(self.state), Calls(self.state, self.generators)
        self.observer = Observer(Instructions(calls, self.tape, training.quick_step), self._on_obstacle)
        self.tracker = Tracker(arguments.tensors, self.state.found, undo)
        self.attempt = _Handling(UnrecordableError, lambda error: self.give_up(str(error)), is_handled=True)
        self.noting_errors = _Handling(Exception, self._on_error, is_handled=False)
        self._has_effects = self._can_skip_cleanup = False
        self.fragments = fragments
        self._keys: dict[bool, Any] = {}
        for inference in (False, True):
            with torch.inference_mode(inference):
                self._keys[inference] = (
                    torch._C._dispatch_tls_local_include_set(),
                    torch._C._dispatch_tls_local_exclude_set(),
                )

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
        self.observer.give_up()
        self.signals.deliver()  # the rest of the call may take any time, or wait for one

    def unwatched(self) -> "_Unwatched":
        return _Unwatched(self._keys[torch.is_inference_mode_enabled()])

    def call_unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        def call() -> Any:
            with self.unwatched():
                return function(*args)

        return call_muted(call)

    # Nodes

    def describe(self, value: Any, views: dict[int, View] | None = None) -> Any:
        """Replace tensors by views, and symbolic numbers by symbols. `views` keeps those of one op, by id."""
        views = {} if views is None else views

        def one(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return views.get(id(leaf)) or views.setdefault(id(leaf), self.tracker.view(leaf))
            if is_symbolic(leaf):
                return Symbol(self.tape.place_of(leaf))
            if isinstance(leaf, np.ndarray):
                raise UnrecordableError("it uses a NumPy array")
            if isinstance(leaf, torch.Generator):
                return self._generator(leaf)
            return leaf

        return mapped(one, value)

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

    def prepare(self, node: Node, writes: bool, draws: bool) -> None:
        """Note what effects a call is about to have."""
        node.has_effects, node.draws = writes or draws, draws
        if draws:
            self.generators.check()

    def add(self, node: Node, result: Any, inputs: Any, can_fail: bool = True) -> None:
        """Add a node, given what its call took and returned."""
        tensors = [each for each in leaves(inputs) if isinstance(each, torch.Tensor)]
        returned = leaves(result)
        if not all(each is None or isinstance(each, torch.Tensor) for each in returned):
            raise UnrecordableError(f"{node.name} gives a value of a tensor to Python")
        self._check_blocks(node, can_fail and (node.fragment is None or node.fragment.can_decline))
        if node.draws:
            self.generators.drew()
        self.observer.note_op()
        node.results = [None if each is None else self.tracker.add_result(each, tensors) for each in returned]
        self.nodes.append(node)
        if len(self.nodes) > MAX_NODES:
            raise UnrecordableError(f"it makes more than {MAX_NODES:,} ops")

    def _check_blocks(self, node: Node, can_fail: bool) -> None:
        """A replay that fails before any effect has the function run as written. After one, it can only raise."""
        blocks = enclosing_blocks()
        if node.has_effects and blocks.is_cleanup and self._can_skip_cleanup:
            raise UnrecordableError("it writes or draws in a `finally` or an `__exit__`, which an error would skip")
        self._has_effects |= node.has_effects
        is_exposed = can_fail and self._has_effects
        if blocks.catches or (is_exposed and blocks.reacts):
            raise UnrecordableError("it catches the errors of an op, which a replay would not")
        self._can_skip_cleanup |= is_exposed and blocks.cleans_up

    def plan(self, node: Node, views: dict[int, View], function: OpFunction, args: Any, kwargs: Any) -> None:
        """Give a node the native steps of a call, or else a note on why it has none."""
        given = by_slot(args, kwargs)
        values = self._plain(args, kwargs)
        decision = function._dry_handle(*values[0], **values[1])
        if (
            decision.reason == REASONS[WATCHED]
        ):  # with named tensors in torch, an abstract evaluation can leave a key excluded
            with self.unwatched():
                decision = function._dry_handle(*values[0], **values[1])
        if decision.route != "numba":
            node.note = decision.reason if decision.route == "torch" else "it is large enough for the cuda route"
            return
        plan, sizes = decision._plan, (each.numel() for each in given.values() if isinstance(each, torch.Tensor))
        length = max(sizes) if plan.layout.min_length else 0
        if (key := (plan, length)) not in self.fragments:
            try:
                self.fragments[key] = Fragment(function._op, plan, length)
            except UnsupportedError as reason:
                self.fragments[key] = str(reason)
        if isinstance(fragment := self.fragments[key], str):
            node.note = fragment
            return
        forms = by_slot(fragment.call.args, fragment.call.kwargs)
        for slot, value in given.items():
            if is_symbolic(value) and not isinstance(forms[slot], NumberArgument):
                value = pinned(value)
            if not isinstance(value, tuple | list | slice):
                node.operands[slot] = self.describe(value, views)
        node.fragment = fragment

    def run_natively(self, function: OpFunction, args: Any, kwargs: Any, keeps_versions: list[torch.Tensor]) -> Any:
        versions = [version_of(each) for each in keeps_versions]
        args, kwargs = self._plain(args, kwargs)
        result = function._quiet_handle(*args, **kwargs)
        for tensor, version in zip(keeps_versions, versions, strict=True):
            set_version(tensor, version)
        return result

    def _plain(self, args: Any, kwargs: Any) -> Any:
        return plain((args, kwargs)) if self.tape.values else (args, kwargs)

    # What smallops' own functions ask for

    def splice(self, function: OpFunction, reference: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.failure:
            return reference(*plain(args), **plain(kwargs))
        return call_muted(self._splice, function, reference, args, kwargs)

    def _splice(self, function: OpFunction, reference: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            tensors = [each for each in leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
            needs_grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if needs_grad and not function._op.ignores_grad:
            return call_unmuted(reference, args, kwargs)  # which is then recorded op by op
        written = tensors if function._name.endswith("_") else []
        return self._call_whole(Node(function._name, function._quiet_handle, args, kwargs), function, written)

    def call_out(self, name: str, function: Callable[..., Any], args: Any, written: list[torch.Tensor]) -> Any:
        result = call_muted(self._call_whole, Node(name, function, args, note="it is a kernel"), None, written)
        if result is not None and any(node.has_effects for node in self.nodes):
            self.give_up("a kernel, whose result may change shape, writes or comes after a write or a random draw")
        return result

    def live_groups(self, optimizer: Any) -> list[dict[str, Any]]:
        return call_muted(self._live_groups, optimizer)

    def _live_groups(self, optimizer: Any) -> list[dict[str, Any]]:
        if not self.failure:
            with self.attempt:
                if not all(map(self.state.has, optimizer.param_groups)):
                    raise UnrecordableError("it makes an optimizer, or a group for one")
                return [training.live(self.tape, self.state, each) for each in optimizer.param_groups]
        return optimizer.param_groups

    def _call_whole(self, node: Node, op: OpFunction | None, written: list[torch.Tensor]) -> Any:
        call, args, kwargs = cast(Callable[..., Any], node.function), node.args, node.kwargs
        with self.unwatched():
            if not self.failure:
                with self.attempt:
                    views: dict[int, View] = {}
                    node.args, node.kwargs = self.describe((args, kwargs), views)
                    if op:
                        self.plan(node, views, op, args, kwargs)
                    if node.fragment:
                        given = by_slot(args, kwargs)
                        written = [given[slot] for slot, _ in node.fragment._writes]
                    lasting = [self.tracker.write(each) for each in written]
                    self.prepare(node, any(lasting), draws=bool(op and "generator" in op._op.signature.parameters))
            with self.noting_errors:
                result = call(*plain(args), **plain(kwargs))
            if not self.failure:
                with self.attempt:
                    self.add(node, result, (args, kwargs))
            return result

    def _on_error(self, _: Exception) -> None:
        """The function may catch an op's error, and would then have branched on values."""
        self._fail("it catches an error of an op")

    def _on_pin(self) -> None:
        self.pinned_at = self.pinned_at or user_place()
