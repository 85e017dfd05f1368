"""Chooses the smallops op that runs a node. Capture, folding and lowering all ask here, so they give the same bits."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from smallops.dispatch.decisions import Decision, Reason
from smallops.dispatch.function import Dispatcher, Handle, OpFunction
from smallops.dispatch.modes import Unwatched
from smallops.dispatch.op import Op
from smallops.dispatch.trees import Kwargs
from smallops.graph.ir import Node
from smallops.ops import aten
from smallops.torch_internals import OpOverload

NO_KERNEL = "there is no kernel for it"

# Within a plan, torch's operands must be made tensors and its op can join no group, so kernels win for longer.
_THRESHOLD_FACTOR = 4
_ELEMENTWISE_FACTOR = 32  # a chain also spares the trips to memory, which is what long elementwise ops wait for


class KernelCall(NamedTuple):
    """A call of one of smallops' ops that does a node's work."""

    dispatcher: Dispatcher
    args: tuple[object, ...]
    kwargs: Kwargs

    def run(self) -> object:
        return self.dispatcher.quiet(*self.args, **self.kwargs)

    def ask(self, handle: Handle, unwatched: Unwatched) -> Decision:
        """Return the planner's decision on the call, through a handle that runs nothing."""
        decision: Decision = handle(*self.args, **self.kwargs)
        if decision.cause is Reason.WATCHED:  # with named tensors in torch, planning can leave a dispatch key excluded
            with unwatched:
                decision = handle(*self.args, **self.kwargs)
        return decision


def kernel_call(op: object, args: tuple[object, ...], kwargs: Kwargs) -> KernelCall | None:
    """Return the call that does what a node's op would. Its planner may still leave it to torch."""
    if isinstance(op, Op):
        return KernelCall(_inlined(op, 1), args, kwargs)
    found = aten.call_for(op, args, kwargs) if isinstance(op, OpOverload) else None
    if not found:
        return None
    return KernelCall(_inlined(found[0], _ELEMENTWISE_FACTOR if found[0].polymorphic else _THRESHOLD_FACTOR), *found[1])


def overhead_of(nodes: Iterable[Node]) -> int:
    """Return torch's overhead for some nodes, in units of one ordinary call's."""
    return sum(node.op.overhead if isinstance(node.op, Op) else 1 for node in nodes)


def _inlined(op: Op, factor: int) -> Dispatcher:
    copies = vars(op).setdefault("_inlined", {})  # they die with a user's op
    if factor not in copies:
        copies[factor] = OpFunction(replace(op, inlined=True, threshold_factor=factor)).__smallops__
    return copies[factor]
