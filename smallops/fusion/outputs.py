"""The steps that make what a fused call returns, and the gradients that it leaves."""

import collections
from typing import Any, NamedTuple

import torch

from smallops.dispatch.assembler import FRAME, Made
from smallops.dispatch.values import Buffer, version_of
from smallops.fusion import torch_steps
from smallops.fusion.capture.arguments import Arguments
from smallops.fusion.capture.numbers import is_symbolic, pinned
from smallops.fusion.capture.python.objects import ATOMS
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.capture.tracking import is_addressable
from smallops.fusion.graph import External, Layout, Root, Symbol, UnrecordableError, View, leaves, rebuilt
from smallops.fusion.linker import Linker
from smallops.native.runtime import replay, steps
from smallops.ops.iteration import copy

_CONTAINERS = (list, dict, collections.OrderedDict)


class Output(NamedTuple):
    """A tensor that outlasts the call."""

    view: View
    is_root: bool  # the very object, of an external
    inference: bool
    tracked: bool  # whether autograd knows it as a view of an external
    version: int
    identity: int  # two objects may be alike in all else


class Container(NamedTuple):
    blank: Any
    items: list[Any]
    attributes: "Container | None"  # as a state dict has


class Outputs:
    def __init__(self, recorder: Recorder, arguments: Arguments, result: Any) -> None:
        self._recorder, self._arguments = recorder, arguments
        self._by_root: dict[Root, dict[Output, None]] = collections.defaultdict(dict)
        self._slots: dict[Output, int] = {}
        self._remade: dict[int, int] = {}  # the slots of copies in the other mode, by those of their originals
        self._result = self._describe(result)
        changed = [holder for holder, before in recorder.tracker.gradients.items() if holder.grad is not before]
        self._gradients = [(holder, self._describe(holder.grad)) for holder in changed]
        self._from_torch = {root for node in recorder.nodes if node.is_for_torch for root in node.makes}

    def described(self) -> list[Any]:
        return [self._result, *(grad for _, grad in sorted(self._gradients, key=lambda each: id(each[0])))]

    def kept(self) -> dict[Root, tuple[Layout, int] | None]:
        """Return for `Linker.link` the roots that are needed at the end."""
        kept: dict[Root, tuple[Layout, int] | None] = {}
        for root, outputs in self._by_root.items():
            [first, *_] = outputs
            if not self._is_alone(root):
                kept[root] = root.layout, first.version
            elif first.view.layout.extent == root.layout.extent:
                kept[root] = first.view.layout, first.version
            else:
                kept[root] = None  # the part that is seen is copied out of scratch memory
        return kept

    def add_steps(self, linker: Linker) -> Made:
        returned = self._make(linker, self._result)
        for holder, slot in [(holder, self._make(linker, grad)) for holder, grad in self._gradients]:
            linker.run(replay.set_attribute, FRAME, linker.hold(holder), linker.hold("grad"), slot)
        return Made(returned)

    def _is_alone(self, root: Root) -> bool:
        """Return whether only one view of a root is seen, so that it can have memory of its own."""
        [first, *others] = self._by_root[root]
        native = not isinstance(root, External) and root not in self._from_torch
        return native and not others and first.view.layout.is_compact and is_addressable(first.view.layout)

    def _describe(self, value: Any) -> Any:
        if is_symbolic(value):
            return Symbol(self._recorder.tape.place_of(value))
        if isinstance(value, torch.Tensor):
            return self._describe_tensor(value)
        if isinstance(value, (*ATOMS, torch.Size)) or self._recorder.state.has(value):
            return value
        if _is_tuple(value) or (type(value) in _CONTAINERS and not self._arguments.is_container(value)):
            items = [self._describe(item) for item in (value.values() if isinstance(value, dict) else value)]
            if isinstance(value, dict):
                blank = type(value).fromkeys(map(self._describe_key, value))
            else:
                blank = rebuilt(value, [None] * len(items))
            has_attributes = type(value) is collections.OrderedDict and vars(value)
            return Container(blank, items, self._describe(vars(value)) if has_attributes else None)
        raise UnrecordableError(f"it returns a {type(value).__name__} that it cannot make again")

    def _describe_key(self, key: Any) -> Any:
        key = pinned(key)
        if not all(isinstance(each, ATOMS) or self._recorder.state.has(each) for each in leaves(key)):
            raise UnrecordableError(f"it returns a dict with a key that it cannot make again, a {type(key).__name__}")
        return key

    def _describe_tensor(self, tensor: torch.Tensor) -> Output:
        view = self._recorder.tracker.view(tensor)
        external = isinstance(view.root, External)
        is_root = isinstance(view.root, External) and tensor is view.root.tensor
        if tensor.requires_grad and not is_root and (torch.is_grad_enabled() or not external):
            raise UnrecordableError(
                "it returns a tensor that requires grad: call it under `torch.no_grad()`, or detach"
            )
        if not is_root and type(tensor) is not torch.Tensor:
            raise UnrecordableError(f"it returns a new {type(tensor).__name__}")
        if not is_root and vars(tensor):
            raise UnrecordableError("it returns a new tensor that has Python attributes")
        tracked = external and tensor._is_view()
        output = Output(view, is_root, tensor.is_inference(), tracked, version_of(tensor), id(tensor))
        self._by_root[view.root][output] = None
        return output

    def _make(self, linker: Linker, value: Any) -> int:
        if type(value) is Output:
            if value not in self._slots:
                self._slots[value] = self._make_tensor(linker, value)
            return self._slots[value]
        if type(value) is Symbol:
            return linker.call_python(torch_steps.number(value), Made(linker.numbers)).slot
        if type(value) is not Container:
            return linker.make(replay.put_object, linker.hold(value)).slot
        blank, slots = value.blank, [self._make(linker, item) for item in value.items]
        if type(blank) is tuple or hasattr(blank, "n_sequence_fields"):
            return linker.make(steps.pack, linker.hold(type(blank)), len(slots), slots).slot
        made = linker.call_python(lambda *items: rebuilt(blank, list(items)), *map(Made, slots))
        if value.attributes:
            linker.call_python(
                lambda new, found: new.__dict__.update(found), made, Made(self._make(linker, value.attributes))
            )
        return made.slot

    def _make_tensor(self, linker: Linker, output: Output) -> int:
        view, slot = output.view, linker.homes[output.view.root].slot
        if output.is_root:
            return slot
        if self._is_alone(view.root) and not view.is_whole:
            slot = linker.new_tensor(view.layout, output.version)
            copy(linker, Buffer(*view.layout, slot), linker.address(view))  # type: ignore[arg-type]
            view = View(Root(view.layout, 0), view.layout, 0)
        if isinstance(view.root, External):
            return linker.call_python(torch_steps.output_view(view, output.tracked), Made(slot)).slot
        # A new tensor is made in the caller's mode, which may not be the one that the function was in.
        if output.inference != torch.is_inference_mode_enabled():
            if slot not in self._remade:
                self._remade[slot] = linker.call_python(torch_steps.remade(output.inference), Made(slot)).slot
            slot = self._remade[slot]
        if view.is_whole and slot not in self._slots.values():
            return slot
        return linker.call_python(torch_steps.output_view(view, False), Made(slot)).slot


def _is_tuple(value: Any) -> bool:
    """Any other subclass may have a constructor of its own."""
    is_named = isinstance(value, tuple) and (hasattr(value, "_make") or hasattr(value, "n_sequence_fields"))
    return type(value) is tuple or is_named
