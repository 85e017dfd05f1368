"""The Python that a fused plan calls: for ops that are torch's, for results, and when a native step declines."""

import _thread
import bisect
import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from smallops.fusion.graph import External, Layout, Node, Symbol, View, leaves, rebuilt
from smallops.native.abi.cpython import object_at
from smallops.native.abi.plan import SCRATCH_SLOT, Frame
from smallops.native.interruptions import raise_if_from_a_signal

Builder = Callable[[Sequence[Any]], Any]  # from the objects that a step is given

_other_threads = _thread._count
_below_autograd = torch._C._AutoDispatchBelowADInplaceOrView  # the plan itself counts the writes


def builder(value: Any, places: dict[Any, int]) -> Builder:
    """Return how to make a value again. `places` tells where each root's tensor is given, and `Symbol` the numbers."""
    if isinstance(value, View):
        at, (_, shape, strides), start = places[value.root], value.layout, value.start
        if value.is_whole:
            return lambda objects: objects[at]
        return lambda objects: objects[at].as_strided(shape, strides, objects[at].storage_offset() + start)
    if isinstance(value, Symbol):
        return lambda objects: objects[places[Symbol]][1][value.place]
    if isinstance(value, tuple | list | dict) and any(isinstance(each, View | Symbol) for each in leaves(value)):
        parts = [builder(item, places) for item in (value.values() if isinstance(value, dict) else value)]
        return lambda objects: rebuilt(value, [part(objects) for part in parts])
    return lambda _: value


def torch_call(node: Node, places: dict[Any, int], hands_back: bool) -> Callable[..., Any]:
    """Return a function that makes a node's call, and returns the new tensors.

    If it `hands_back`, it returns None rather than raise. The function then runs as written, so the error
    passes through its own `finally` and `with` blocks.
    """
    function: Any = node.function
    args, kwargs = [builder(each, places) for each in node.args], builder(node.kwargs, places)
    new = [place for place, root in enumerate(node.results) if root]
    found = {place for root, place in places.items() if isinstance(root, External)}
    is_op = isinstance(function, torch._ops.OpOverload)
    function = function._op if is_op else function

    def call(*objects: Any) -> tuple[Any, ...] | None:
        if _other_threads():  # one may give a weight other memory while the op reads it, but an alias keeps the old
            objects = tuple(each.detach() if place in found else each for place, each in enumerate(objects))
        try:
            with _below_autograd():
                result = function(*[each(objects) for each in args], **kwargs(objects))
        except Exception as error:
            raise_if_from_a_signal(error)
            if not hands_back:
                raise
            return None
        if isinstance(result, torch.Tensor) and new:
            return (result,)
        returned = list(leaves(result))
        return tuple(returned[place] if len(returned) == len(node.results) else None for place in new)

    return call


class Home(NamedTuple):
    """Where a root is while a plan runs. In the scratch slot it is only memory, and in any other a tensor."""

    slot: int
    offset: int = 0


class Span(NamedTuple):
    """The steps of one node."""

    first: int
    end: int
    node: Node
    homes: dict[Any, Home]
    after_effects: bool


def rescuer(spans: list[Span]) -> Callable[[int], bool]:
    """Return the function that takes over when a step declines.

    torch makes that one op, so it raises its own error or gives its own answer, and the plan goes on.
    Only a call that has had no effects yet can be handed back whole.
    """
    firsts = [span.first for span in spans]

    def fallback(address: int) -> bool:
        frame = Frame(address)
        span = spans[bisect.bisect_right(firsts, frame.next_step - 1) - 1]
        node = span.node
        if not node.fragment:
            if not span.after_effects:
                return False
            if node.function is None:
                raise ValueError(f"a value is outside what a distribution or a function allows, at {node.note}")
            raise RuntimeError(f"{node.name} gave a result of another shape than when smallops.fuse recorded it")
        objects, copies, scratch = [], {}, frame.slots[SCRATCH_SLOT].data
        for root, home in span.homes.items():
            if home.slot == SCRATCH_SLOT:  # a copy, since a traceback could keep it beyond the call
                copies[root] = _copy_of(scratch + home.offset, root.layout)
            objects.append(copies[root] if root in copies else object_at(frame.slots[home.slot].object))
        places = {root: place for place, root in enumerate(span.homes)}
        results = torch_call(node, places, hands_back=not span.after_effects)(*objects)
        if results is None:
            return False
        with _below_autograd():
            for root, result in zip(node.makes, results, strict=True):
                objects[places[root]].as_strided(result.shape, node.made_as[root].strides).copy_(result)
        for root, copy in copies.items():
            ctypes.memmove(scratch + span.homes[root].offset, copy.data_ptr(), root.layout.nbytes)
        frame.next_step = span.end
        return True

    return fallback


def _copy_of(address: int, layout: Layout) -> torch.Tensor:
    tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype)
    ctypes.memmove(tensor.data_ptr(), address, layout.nbytes)
    return tensor


def output_view(view: View, tracked: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return how to make a returned tensor of its root's, where that is not the root's itself."""
    build = builder(view, {view.root: 0})
    if tracked and view.is_whole:
        return torch.ops.aten.alias.default
    return lambda root: build([root if tracked else root.detach()])


def remade(inference: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    return torch.inference_mode(inference)(lambda root: root.clone())


def number(symbol: Symbol) -> Callable[[Any], Any]:
    return lambda numbers: numbers[1][symbol.place]
