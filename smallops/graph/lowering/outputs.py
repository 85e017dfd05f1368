"""The steps that make the objects which outlast a replay: its result, and what it stores in Python's state."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from smallops.dispatch import views
from smallops.dispatch.checking import set_version
from smallops.dispatch.program import FRAME, Held, Made, ProgramBuilder
from smallops.dispatch.sizes import present, varies
from smallops.dispatch.values import UnsupportedError
from smallops.graph import interpreter
from smallops.graph.ir import Argument, Container, Graph, Input, Output, Symbol, View
from smallops.graph.lowering.arithmetic import NumberLowering
from smallops.graph.lowering.memory import Memory
from smallops.graph.lowering.torch_steps import Span
from smallops.graph.references import Reference
from smallops.native.runtime import replay, steps
from smallops.torch_internals import CreationMeta, InferenceMode, TensorBase


class Attached:
    """The slots of a graph's `attached` tensors, by index. A derived tensor's slot must be set before it is read."""

    def __init__(self, outputs: Sequence[Output], made: dict[Any, Made], make: Callable[[Output], Made]) -> None:
        self._outputs = outputs
        self._made = made
        self._make = make

    def __getitem__(self, index: int) -> Made:
        if (output := self._outputs[index]).is_derived and output not in self._made:
            raise UnsupportedError("its backward pass needs a view that it returns, but no gradient of that")
        return self._make(output)

    def __setitem__(self, index: int, made: Made) -> None:
        self._made[self._outputs[index]] = made


Attach = Callable[[ProgramBuilder, Attached], None]  # adds the steps that give results their autograd nodes


class OutputLowering:
    """Adds the steps that make each output, container and number, once for each."""

    def __init__(
        self,
        builder: ProgramBuilder,
        memory: Memory,
        numbers: NumberLowering,
        graph: Graph,
        spans: list[Span],
    ) -> None:
        self._graph = graph
        self._builder = builder
        self._memory = memory
        self._numbers = numbers
        self._made: dict[Output | Container | Symbol, Made] = {}
        self._remade: dict[Made, Made] = {}  # aliases with inference mode switched, by their originals
        self._made_by_torch = {root for span in spans if span.left_to_torch for root in span.node.makes}

    def lower(self, attach: Attach | None) -> Made:
        if attach:
            self._builder.run(steps.count_writes, FRAME)  # or autograd would take the call's writes for later ones
            # The first output on a root gets the root's own tensor, so those that need grad go first.
            for output in sorted(self._graph.attached, key=lambda each: not each.needs_grad):
                if not output.is_derived:
                    self.make(output)
            attach(self._builder, Attached(self._graph.attached, self._made, self.make))
        return self.make(self._graph.result)

    def make(self, value: object) -> Made:
        if type(value) is Argument:
            return Made(value.slot)
        if type(value) is Reference:
            return self._memory.slot_of(value)
        if not (type(value) is Output or type(value) is Container or type(value) is Symbol):
            return self._builder.make(replay.put_object, Held(value))
        if value not in self._made:
            if type(value) is Output:
                self._made[value] = self._make_tensor(value)
            elif type(value) is Container:
                self._made[value] = self._make_container(value)
            elif type(value) is Symbol:
                self._made[value] = self._numbers.object_of(value)
        return self._made[value]

    def _make_container(self, container: Container) -> Made:
        blank = container.blank
        parts = list(map(self.make, (*container.items, *container.attributes.values())))
        if type(blank) is tuple or (isinstance(blank, tuple) and hasattr(blank, "n_sequence_fields")):
            return self._builder.tuple_of(type(blank), parts)
        return self._builder.call_python(interpreter.maker(container), *parts)

    def _make_tensor(self, output: Output) -> Made:
        view = output.view
        root = Made(self._memory.homes[output.view.root].slot)
        if output.is_input:
            return root
        if output.base:
            return self._builder.call_python(_alias_maker(output, output.base.view), self.make(output.base))
        if isinstance(view.root, Input):
            maker = _conversion(output) if view.root.is_array else _alias_maker(output, view.root.whole)
            return self._builder.call_python(maker, root)
        # A new tensor is made in the caller's mode, which may not be the one that the function was in.
        if output.inference != torch.is_inference_mode_enabled():
            if root not in self._remade:
                self._remade[root] = self._builder.call_python(_mode_changer(output), root)
            root = self._remade[root]
        # What torch has made may be a view, which cannot be given an autograd node.
        is_torchs = view.root in self._made_by_torch
        can_be_root = view.is_whole and not (output.has_own_version or (output.needs_grad and is_torchs))
        if can_be_root and root not in self._made.values():
            return root
        return self._builder.call_python(_alias_maker(output, view.root.whole), root)


def _alias_maker(output: Output, source: View) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that makes an output from another tensor on its memory."""
    is_a_view = output.creation is not None or output.inference  # torch does not track those of an inference tensor
    if not (is_a_view or output.has_own_version) and source.is_whole and output.view.is_whole:
        return TensorBase.detach
    _, shape, strides = output.view.layout
    form = shape, strides, output.view.start - source.start, (output.creation or CreationMeta.DEFAULT).value
    view_of_base = views.quick_view_of_base()
    changes = varies(form)

    def view(tensor: torch.Tensor) -> torch.Tensor:
        return view_of_base(tensor, *(present(form) if changes else form))

    if is_a_view:
        return view
    if output.has_own_version:
        return lambda tensor: view(tensor.detach()).data
    return lambda tensor: view(tensor.detach()).detach()


def _conversion(output: Output) -> Callable[[Any], torch.Tensor]:
    """Return a function that makes an output as `from_numpy` did, given the array that it is a part of."""
    view = output.view
    part = interpreter.resolver(view, {view.root: 0})

    def of_a_part(array: Any) -> torch.Tensor:
        return torch.from_numpy(part([array]).numpy())

    make = torch.from_numpy if view.is_whole and view.layout.is_dense else of_a_part
    is_in_its_mode = output.inference == torch.is_inference_mode_enabled()
    return make if is_in_its_mode else torch.inference_mode(output.inference)(make)


def _mode_changer(output: Output) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that gives a tensor on another's memory, made in or out of inference mode as an output was."""

    def remade(root: torch.Tensor) -> torch.Tensor:
        with InferenceMode(output.inference):
            tensor = root.new_empty(0).set_(root)  # type: ignore[call-overload]
        if not output.inference:
            set_version(tensor, output.version)
        return tensor

    return remade
