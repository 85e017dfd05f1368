"""Notes the function's own calls of torch, above autograd. A gradient of a gradient needs them made again."""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, cast

import torch

from smallops.dispatch.trees import Args, Kwargs, leaves
from smallops.fusion.capture.errors import UnrecordableError
from smallops.fusion.capture.numbers import Tape, is_symbolic
from smallops.fusion.capture.tracking import Tracker
from smallops.fusion.graph.arithmetic import Operation
from smallops.fusion.graph.ir import Input, Node, Root, Symbol, copy_of
from smallops.fusion.graph.templates import flat_call

_next_sequence_number = torch.autograd._get_sequence_nr


class Mark(NamedTuple):
    """How many of each thing there were after a call."""

    sequence_number: int  # of autograd's nodes
    operations: int
    places: int
    nodes: int


class ScriptWriter:
    """Each tensor and changing number has a place.

    Attributes:
        sources: For the places that no call fills: an `Input`, a `Symbol`, or the root of a copy that a node makes.
        failure: Why the calls would not do what the function did, if that is so.
    """

    def __init__(self, tape: Tape, tracker: Tracker, nodes: list[Node]) -> None:
        self._tape, self._tracker, self._nodes = tape, tracker, nodes
        self.operations: list[Operation] = []
        self.sources: dict[int, Root | Symbol] = {}
        self.failure = "" if torch.is_grad_enabled() else "grad mode is off"
        self._places: dict[int, tuple[int, object]] = {}  # by id, with the object so that no other gets that
        self._marks: list[Mark] = []
        self._count, self._is_within_a_call = 0, False

    def clear(self) -> None:
        self.operations.clear()
        self._places.clear()

    def spoil(self, reason: str) -> None:
        self.failure = self.failure or reason

    def place_of(self, tensor: torch.Tensor) -> int | None:
        return self._places.get(id(tensor), (None,))[0]

    def call(self, make: Callable[..., Any], function: Callable[..., object], args: Args, kwargs: Kwargs) -> Any:
        """Have `make` make a call, and note it unless it is part of another."""
        if self.failure or self._is_within_a_call:
            return make(function, args, kwargs)
        grad_mode, self._is_within_a_call = torch.is_grad_enabled(), True
        try:
            call, operands = flat_call(
                function, args, kwargs, lambda leaf: is_symbolic(leaf) or isinstance(leaf, torch.Tensor)
            )
            places = tuple(map(self._operand, operands))
            result = make(function, args, kwargs)
        finally:
            self._is_within_a_call = False
        if (result is None and places) or any(isinstance(each, torch.Tensor) for each in leaves(result)):
            self._add(call if grad_mode else functools.partial(_without_grad, call), places, result)
            self._marks.append(Mark(_next_sequence_number(), len(self.operations), self._count, len(self._nodes)))
        return result

    def end_of(self, results: Collection[torch.Tensor]) -> Mark:
        """Return how far the calls had got once the graph of some tensors was complete. No later one bears on it."""
        last_node = max(cast(Any, each.grad_fn)._sequence_nr() for each in results)
        last_place = max(self.place_of(each) or 0 for each in results)
        return next(
            (each for each in self._marks if each.sequence_number > last_node and each.places > last_place),
            self._marks[-1],
        )

    def _add(self, function: Callable[..., object], operands: tuple[int, ...], result: object) -> None:
        self.operations.append(Operation(place := self._new_place(result), function, operands, may_raise=False))
        for index, item in enumerate(result) if isinstance(result, tuple | list) else ():
            self._add(operator.itemgetter(index), (place,), item)

    def _new_place(self, value: object) -> int:
        if isinstance(value, torch.Tensor):
            self._places[id(value)] = self._count, value
        self._count += 1
        return self._count - 1

    def _operand(self, value: Any) -> int:
        if (known := self.place_of(value)) is not None:
            return known
        place = self._new_place(value)
        if is_symbolic(value):
            self.sources[place] = self._tape.symbol(value)
            return place
        try:
            with torch._C.DisableTorchFunction():
                self.sources[place] = self._source_of(value)
        except UnrecordableError as error:
            self.spoil(str(error))
        return place

    def _source_of(self, tensor: torch.Tensor) -> Root:
        view = self._tracker.view(tensor)
        if isinstance(view.root, Input) and self._tracker.inputs[view.root].tensor is tensor:
            return view.root
        if tensor.requires_grad:
            raise UnrecordableError("it makes a tensor that needs grad other than by a torch function")
        self._nodes.append(node := copy_of(view))  # which is dropped if no result needs grad
        return node.makes[0]


def _without_grad(function: Callable[..., object], *args: object) -> object:
    with torch.no_grad():
        return function(*args)
