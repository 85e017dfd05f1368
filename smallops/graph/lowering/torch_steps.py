"""The Python functions that a plan calls: for a node that is left to torch, and for one whose native steps decline."""

import _thread
import bisect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from smallops.dispatch.op import Op
from smallops.dispatch.program import Address
from smallops.dispatch.sizes import present
from smallops.dispatch.trees import leaves
from smallops.graph.interpreter import Indices, needs_resolving, resolver, store
from smallops.graph.ir import Input, Node, Root, Symbol, View
from smallops.graph.lowering.choices import Choice
from smallops.graph.lowering.reversibility import Recovery
from smallops.graph.lowering.torch_bindings import binding_for
from smallops.native.abi import raw
from smallops.native.abi.cpython import object_at
from smallops.native.abi.plan import SCRATCH_SLOT, Frame
from smallops.ops.functions import quiet_function
from smallops.system.interruptions import raise_if_from_a_signal
from smallops.torch_internals import BelowADInplaceOrView, OpOverload

_other_threads = _thread._count
_below_autograd = BelowADInplaceOrView  # so that torch moves no version counter: the plan does that


class Span(NamedTuple):
    """The range of steps that one node became, and the addresses of its roots while they run."""

    first: int
    end: int
    node: Node
    choice: Choice
    homes: Mapping[Root, Address]
    recovery: Recovery

    @property
    def left_to_torch(self) -> str:
        return self.choice.left_to_torch


def torch_call(node: Node, indices: Indices, hands_back: bool, as_roots: bool = True) -> Callable[..., Any]:
    """Return a function that makes a node's call, and returns the new tensors, by default in their roots' layouts.

    If it `hands_back`, it returns None rather than raise. The call is then taken back and runs as written, so the
    error passes through its own `except`, `finally` and `with` blocks.
    """
    make = _caller(node, indices)
    new = [index for index, view in enumerate(node.results) if view]
    inputs = {index for root, index in indices.items() if isinstance(root, Input) and not root.is_array}
    layouts = [root.layout for root in node.makes]
    reshapes = as_roots and not all(view.is_whole for view in node.results if view)
    count = len(new) if len(new) == len(node.results) and not reshapes else -1  # -1 if the results need more work

    def call(*objects: Any) -> tuple[object, ...] | None:
        if inputs and _other_threads():  # a thread may swap a weight's memory meanwhile, but an alias keeps the old
            objects = tuple(each.detach() if index in inputs else each for index, each in enumerate(objects))
        try:
            result: Any = make(*objects)
        except Exception as error:
            raise_if_from_a_signal(error)
            if not hands_back:
                raise
            return None
        if count == 1 and type(result) is Tensor:
            return (result,)
        if not new or (isinstance(result, tuple) and len(result) == count):
            return result if new else ()
        returned: list[Any] = leaves(result)
        if len(returned) != len(node.results):
            return (None,) * len(new)
        made = [returned[index] for index in new]
        if reshapes:
            return tuple(each.as_strided(*present(form[1:])) for each, form in zip(made, layouts, strict=True))
        return tuple(made)

    return call


def _caller(node: Node, indices: Indices) -> Callable[..., object]:
    """Return a function that makes a node's call from the objects at `indices`, with as little Python as will do."""
    op = node.op
    args = node.args
    kwargs = node.kwargs
    if isinstance(op, OpOverload):
        function = binding_for(op, args, kwargs)
    else:
        function = quiet_function(op) if isinstance(op, Op) else op
    in_order = [root.whole for root in indices if isinstance(root, Root) and not getattr(root, "is_array", False)]
    rest = args[len(indices) :]
    # Other operands may have an `==` of their own.
    first = [each for each in args[: len(indices)] if type(each) is View]
    if first == in_order and len(in_order) == len(indices) and not needs_resolving((rest, kwargs)):
        make = (lambda *objects: function(*objects, *rest, **kwargs)) if rest or kwargs else function
    else:
        operands = [resolver(each, indices) for each in args]
        options = resolver(kwargs, indices)

        def make(*objects: object) -> object:
            return function(*[each(objects) for each in operands], **options(objects))

    def below_autograd(*objects: object) -> object:
        with _below_autograd():
            return make(*objects)

    needs_grad = any(isinstance(root, Input) and root.requires_grad for root in node.reads)
    return below_autograd if needs_grad or node.writes or not isinstance(op, OpOverload) else make


def torch_read(node: Node, indices: Indices) -> Callable[..., object]:
    """Return a function that makes the call of a node which gives Python a value."""
    function = node.op
    operands = resolver(node.args, indices)
    assert not isinstance(function, Op)
    return lambda *objects: function(*operands(objects))


def fallback(spans: Sequence[Span], start: int, numbers_slot: int) -> Callable[[int], bool]:
    """Return the function that takes over when a step declines. The spans count from the step `start`.

    torch makes that one op, so it raises its own error or gives its own answer, and the plan goes on.
    Otherwise the function returns False, and the call is handed back whole.
    """
    firsts = [start + span.first for span in spans]

    def take_over(address: int) -> bool:
        frame = Frame(address)
        index = bisect.bisect_right(firsts, frame.next_step - 1) - 1
        if index < 0 or frame.next_step > start + spans[index].end:  # the prologue or the commit has declined
            return False
        node = (span := spans[index]).node
        if span.recovery is Recovery.HAND_BACK:
            frame.settled = 0  # a node's steps decline before they have any effect
            return False
        if not span.choice.checks_first or node.gives is not None:
            if span.recovery is Recovery.RETRY:
                return False
            raise RuntimeError(f"{node.name} gave a result of another shape than when smallops.fuse recorded it")
        scratch = frame.slots[SCRATCH_SLOT].data
        # Copies, since a traceback could keep a tensor beyond the call.
        addresses = {root: scratch + offset for root, (slot, offset) in span.homes.items() if slot == SCRATCH_SLOT}
        objects = {
            root: root.layout.copied_from(addresses[root]) if root in addresses else object_at(frame.slots[slot].object)
            for root, (slot, _) in span.homes.items()
        }
        indices: Indices = {root: index for index, root in enumerate(objects)}
        call = torch_call(node, indices | {Symbol: len(indices)}, span.recovery is Recovery.RETRY, as_roots=False)
        results = call(*objects.values(), numbers_slot and object_at(frame.slots[numbers_slot].object))
        if results is None:
            return False
        with _below_autograd():
            for view, result in zip(filter(None, node.results), results, strict=True):
                store(view, objects[view.root], result)
        for root, at in addresses.items():
            raw.copy_bytes(at, objects[root].data_ptr(), int(root.layout.nbytes))
        frame.next_step = start + span.end
        return True

    return take_over
