"""Follows autograd during a capture: which ops made the nodes, and whether a backward pass can be recorded."""

import contextlib
from collections.abc import Callable, Iterable

import torch
from torch.autograd.function import BackwardCFunction

from smallops.autograd import cpp, formulas
from smallops.autograd.cpp import Node
from smallops.autograd.origins import Origins
from smallops.capture.size_tracking import SizeTracker
from smallops.capture.tracking import Tracker
from smallops.compiler.target import CompilerUnavailableError
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.trees import Args, Kwargs
from smallops.graph.ir import Input
from smallops.native import startup
from smallops.native.abi.search import ProbeError
from smallops.native.runtime.autograd.fused_node import has_node
from smallops.native.runtime.autograd.node_hooks import leaf_has_hooks
from smallops.observer.state import State
from smallops.observer.status import Status
from smallops.observer.switches import Switches
from smallops.torch_internals import OpOverload, enforces_grad_layout

NO_NODE = "it uses a view that was made without grad, of a tensor that needs grad: detach it"


class Watcher:
    """The `capture.training.AutogradWatcher` of one capture."""

    def __init__(self, status: Status, tracker: Tracker, state: State, switches: Switches, sizes: SizeTracker) -> None:
        self._tracker = tracker
        self._state = state
        self._switches = switches
        self.origins = Origins(status, tracker, sizes)
        self.calling: Node | None = None  # the node that is being called outside torch's engine, if any

    def clear(self) -> None:
        self.origins.clear()

    def replacement_for(self, op: OpOverload, args: Args) -> Callable[..., object] | None:
        return formulas.as_without_a_mode(op, args, self.calling)

    def noting(self, make: Callable[..., object], op: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        return self.origins.noting(make, op, args, kwargs)

    def noting_function(self, apply: Callable[[], object], args: Args) -> object:
        return self.origins.noting_function(apply, args)

    def before_pass(
        self, outputs: list[object], accumulates: bool, creates_graph: bool, is_observed: Callable[[object], bool]
    ) -> list[object]:
        """Make sure that all of a backward pass is torch's own ops or observed Python, on a graph made in this call."""
        tracker = self._tracker
        leaves = []
        in_python: list[object] = []
        try:
            cpp.load()
            if any(cpp.leads_nowhere(each.tensor) for each in tracker.inputs.values()):
                raise UnrecordableError(Code.GRADIENT, NO_NODE)
            for node in self._nodes_from(outputs):
                if isinstance(node, BackwardCFunction) and is_observed(node):
                    in_python.append(node)
                    continue
                if type(node).__name__ != "AccumulateGrad":
                    formulas.check(node, creates_graph)
                    continue
                if isinstance(tracker.root(node.variable), Input):
                    leaves.append(node.variable)
                if accumulates:
                    tracker.touch_gradient(node.variable)
            self._switches.avoids_anomaly_mode()
            self._state.result_outside(enforces_grad_layout, (), "enforce_grad_layout_policy")
            self._rely_on_plain_leaves(leaves)
        except (ProbeError, CompilerUnavailableError) as error:
            raise UnrecordableError(Code.UNSUPPORTED, str(error)) from None
        return in_python

    def guard_inputs(self) -> None:
        """Guard that the inputs which need grad have usable edges, which a signature does not show."""
        state = self._state
        with contextlib.suppress(ProbeError):  # then nothing that needs grad is replayed
            cpp.load()
            for root, found in self._tracker.inputs.items():
                is_parameter = type(found.tensor) is torch.nn.Parameter and found.grad_fn is None
                if root.requires_grad and (state.is_argument(found.tensor) or not is_parameter):
                    state.query(found.tensor, startup.builtin(has_node, None), f"{root.name}.grad_fn")

    def _nodes_from(self, outputs: list[object]) -> Iterable[Node]:
        outside = {found.grad_fn for found in self._tracker.inputs.values()}
        pending: list[Node] = [getattr(each, "grad_fn", None) for each in outputs]
        if None in pending:
            raise UnrecordableError(Code.OUTER_GRAPH, "it differentiates something that no op has made")
        seen = set(pending)
        while pending:
            if (node := pending.pop()) in outside:
                raise UnrecordableError(Code.OUTER_GRAPH, "it differentiates a graph that was made before the call")
            yield node
            following = dict.fromkeys(each for each, _ in cpp.edges_of(node) if each is not None and each not in seen)
            seen.update(following)
            pending += following

    def _rely_on_plain_leaves(self, leaves: list[torch.Tensor]) -> None:
        state = self._state
        source = "the hooks of a parameter"
        has_hooks = startup.builtin(leaf_has_hooks, None)
        state.keep_tensors_apart(leaves)
        found = {id(each.tensor) for each in self._tracker.inputs.values()}
        for leaf in (each for each in leaves if id(each) in found):  # and not made by `detach`
            if state.is_argument(leaf):
                state.slots.guard_stored(leaf, "is_leaf", True)
            elif type(leaf) is not torch.nn.Parameter:  # a tensor with a history could take its place
                state.stored_attribute(leaf, "is_leaf")
            state.query(leaf, has_hooks, source)
        if any(map(has_hooks, leaves)):
            raise UnrecordableError(Code.HOOK, "a parameter, or its node in the graph, has a gradient hook")
