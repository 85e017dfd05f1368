"""The Python that a fused plan calls: for a node that is torch's, and for one whose native steps decline."""

import _thread
import bisect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from smallops.dispatch.op import Op
from smallops.dispatch.program import Address
from smallops.dispatch.sizes import Size, present
from smallops.dispatch.trees import leaves
from smallops.graph.interpreter import Positions, resolver, store
from smallops.graph.ir import Form, Input, Node, Root, Symbol, View
from smallops.graph.lowering.reversibility import Recovery
from smallops.graph.lowering.torch_bindings import binding_for
from smallops.native.abi import raw
from smallops.native.abi.cpython import object_at
from smallops.native.abi.plan import SCRATCH_SLOT, Frame
from smallops.ops.functions import FUNCTIONS
from smallops.system.interruptions import raise_if_from_a_signal
from smallops.torch_internals import BelowADInplaceOrView, OpOverload

_other_threads = _thread._count
_below_autograd = BelowADInplaceOrView  # the plan itself counts the writes


class Span(NamedTuple):
    """The steps that one node became, and where its roots are meanwhile."""

    first: int
    end: int
    node: Node
    left_to_torch: str
    homes: Mapping[Root, Address]
    recovery: Recovery


def torch_call(node: Node, places: Positions, hands_back: bool, as_roots: bool = True) -> Callable[..., Any]:
    """Return a function that makes a node's call, and returns the new tensors, by default in their roots' layouts.

    If it `hands_back`, it returns None rather than raise. The call is then taken back and runs as written, so the
    error passes through its own `except`, `finally` and `with` blocks.
    """
    make = _caller(node, places)
    new = [place for place, view in enumerate(node.results) if view]
    found = {place for root, place in places.items() if isinstance(root, Input) and not root.is_array}
    layouts = [root.layout for root in node.makes]
    reshapes = as_roots and not all(view.is_whole for view in node.results if view)
    count = len(new) if len(new) == len(node.results) and not reshapes else -1  # if they can be passed on as they are

    def call(*objects: Any) -> tuple[object, ...] | None:
        if found and _other_threads():  # one may give a weight other memory meanwhile, but an alias keeps the old
            objects = tuple(each.detach() if place in found else each for place, each in enumerate(objects))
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
        made = [returned[place] for place in new]
        return (
            tuple(each.as_strided(*present(form[1:])) for each, form in zip(made, layouts, strict=True))
            if reshapes
            else tuple(made)
        )

    return call


def _caller(node: Node, places: Positions) -> Callable[..., object]:
    """Return a function of the objects that makes the call, with as little Python around it as will do."""
    op, args, kwargs = node.op, node.args, node.kwargs
    function = FUNCTIONS[op.name].__smallops__.quiet if isinstance(op, Op) else op
    function = binding_for(op, args, kwargs) if isinstance(op, OpOverload) else function
    in_order = [root.whole for root in places if isinstance(root, Root) and not getattr(root, "is_array", False)]
    rest = args[len(places) :]
    if list(args[: len(places)]) == in_order and len(in_order) == len(places) and not _changes((rest, kwargs)):
        make = (lambda *objects: function(*objects, *rest, **kwargs)) if rest or kwargs else function
    else:
        operands = [resolver(each, places) for each in args]
        options = resolver(kwargs, places)

        def make(*objects: object) -> object:
            return function(*[each(objects) for each in operands], **options(objects))

    def below_autograd(*objects: object) -> object:
        with _below_autograd():
            return make(*objects)

    needs_grad = any(isinstance(root, Input) and root.requires_grad for root in node.reads)
    return below_autograd if needs_grad or node.writes or not isinstance(op, OpOverload) else make


def _changes(operands: object) -> bool:
    return any(isinstance(each, View | Form | Symbol | Size) for each in leaves(operands))


def torch_read(node: Node, places: Positions) -> Callable[..., object]:
    """Return a function that makes the call of a node which gives Python a value."""
    function = node.op
    operands = resolver(node.args, places)
    assert not isinstance(function, Op)
    return lambda *objects: function(*operands(objects))


def fallback(spans: Sequence[Span], start: int, numbers: int) -> Callable[[int], bool]:
    """Return the function that takes over when a step declines. The spans count from the step `start`.

    torch makes that one op, so it raises its own error or gives its own answer, and the plan goes on.
    Otherwise the function returns False, and the call is handed back whole.
    """
    firsts = [start + span.first for span in spans]

    def take_over(address: int) -> bool:
        frame = Frame(address)
        place = bisect.bisect_right(firsts, frame.next_step - 1) - 1
        if place < 0 or frame.next_step > start + spans[place].end:  # the prologue or the commit has declined
            return False
        node = (span := spans[place]).node
        if span.recovery is Recovery.HAND_BACK:
            frame.settled = 0  # a node's steps decline before they have any effect
            return False
        if span.left_to_torch or node.gives is not None:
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
        places: dict[Root | type[Symbol], int] = {root: place for place, root in enumerate(objects)}
        call = torch_call(node, places | {Symbol: len(places)}, span.recovery is Recovery.RETRY, as_roots=False)
        results = call(*objects.values(), numbers and object_at(frame.slots[numbers].object))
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
