"""The mode through which a recording sees what never gets below autograd: value reads, `.grad`, symbolic numbers."""

import types
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from smallops.capture import scalars, training, transforms
from smallops.capture.conversions import Conversions
from smallops.capture.custom_functions import CustomFunctions
from smallops.capture.dispatch_mode import DispatchMode
from smallops.capture.node_builder import NodeBuilder
from smallops.capture.screening import IN_A_MODE, SUBSCRIPTS, TAKING_DATA, check_call, parts_of_index
from smallops.capture.size_tracking import is_understood
from smallops.capture.splicing import Splicer
from smallops.capture.training import AutogradWatcher
from smallops.capture.windows import is_window_key
from smallops.dispatch import modes
from smallops.dispatch.obstacles import Code, Obstacle, UnrecordableError
from smallops.dispatch.trees import Args, Kwargs, leaves, tensors_in
from smallops.graph.ir import as_array
from smallops.native.abi.probe import DTYPES
from smallops.observer.objects import PLAIN_ATOMS
from smallops.observer.status import Outlook
from smallops.observer.switches import Switches, saved_tensors_hooks
from smallops.observer.tracing import call_muted, call_unmuted
from smallops.observer.warner import Warner
from smallops.ops import OPS
from smallops.torch_internals import DisableTorchFunction, TensorBase, dispatch_stack_length

_MAX_LIST = 10_000

_WANTING_A_FORM = {"to", "type_as", "view_as", "reshape_as", "expand_as", "new", "new_tensor"}
_READS = {"item", "tolist", "numpy"}
_COMPILED = {
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
}
_PLAIN = PLAIN_ATOMS | {Tensor, torch.nn.Parameter}
_FOLLOWED = {*(each.rpartition(".")[2] for each in OPS), *_READS, *TAKING_DATA}
_FOLLOWED |= {"shape", "size", "numel", "__len__", "_set_grad_enabled"}


class FunctionMode(TorchFunctionMode):
    """Checks and makes each call of a torch function in one recorded call.

    Attributes:
        has_met_unknown_function: Whether it has met a function that is not known to read tensors only through its ops.
    """

    def __init__(
        self,
        nodes: NodeBuilder,
        dispatch_mode: DispatchMode,
        conversions: Conversions,
        splicer: Splicer,
        autograd: AutogradWatcher,
        functions: CustomFunctions,
        switches: Switches,
        warner: Warner,
    ) -> None:
        super().__init__()
        self._nodes = nodes
        self._status = nodes.status
        self._tape = nodes.tape
        self._tracker = nodes.tracker
        self._sizes = nodes.sizes
        self._dispatch_mode = dispatch_mode
        self._conversions = conversions
        self._splicer = splicer
        self._autograd = autograd
        self._functions = functions
        self._switches = switches
        self._warner = warner
        self.has_met_unknown_function = False

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if self._status.obstacle:
            name = name_of(func)
            given = leaves((args, kwargs))
            call_muted(self._status.survey, check_call, name, args, kwargs or {}, given)
            with self._dispatch_mode.aside_for(name):
                return self._warner.listened_to(func)(*args, **kwargs or {})
        return call_muted(self._call, func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: Any) -> object:
        name = name_of(func)
        given = leaves((args, kwargs))
        self._tape.receive(given)
        if transforms.is_transformed(tensors_in(given)):
            return self._transformed(name, func, args, kwargs, given)
        in_python = []
        with self._status.attempt:
            self._inspect(name, args, kwargs, given)
            if name == "backward" or (name == "grad" and kwargs):  # without them, it is the attribute
                in_python = self._before_pass(name, args, kwargs)
        if self._status.obstacle:
            return self._as_written(name, func, args, kwargs)
        if in_python:
            with self._functions.within(in_python, self):
                return self._make(func, args, kwargs)
        if self._sizes.is_on:
            with DisableTorchFunction(), self._nodes.unwatched:
                if (size := self._sizes.answer(name, args, kwargs)) is not None:
                    return size
                args, kwargs = self._sizes.enter(name, args, kwargs)
        with self._status.attempt:
            if name in _READS and (value := self._read(name, args[0], kwargs)) is not None:
                return value
            if name in SUBSCRIPTS and not _needs_grad(given):
                args = args[0], self._with_numbers(args[1]), *args[2:]
            if (
                name in ("tensor", "as_tensor")
                and len(args) == 1
                and scalars.can_fill_with(self._tape, args[0], kwargs)
            ):
                func = torch.full
                args = ((), *args)
            elif np.ndarray in map(type, given) or (name in TAKING_DATA and any(map(self._tape.is_symbolic, given))):
                func, args, kwargs = self._conversions.with_tensors(name, func, args, kwargs)
        if name in ("__bool__", "is_nonzero") and args[0].dtype is not torch.bool and args[0].numel() == 1:
            args = (args[0] != 0,)  # so that only its truth is relied on
        return self._make_checked(name, func, args, kwargs, given)

    def _as_written(self, name: str, func: Any, args: Any, kwargs: Any) -> object:
        with self._dispatch_mode.aside_for(name):
            return call_unmuted(self._warner.listened_to(func), args, kwargs)

    def _transformed(self, name: str, func: Any, args: Any, kwargs: Any, given: list[object]) -> object:
        """Make a call within a transform. Its ops differ from the usual ones, so no number or size is followed."""
        args, kwargs = self._tape.pinned((args, kwargs)) if self._tape.symbolic_in(given) else (args, kwargs)
        self.has_met_unknown_function = True
        with self._status.attempt, DisableTorchFunction():
            transforms.admit(self._nodes, self._switches, name, args, kwargs, given)
        if self._status.obstacle:
            return self._as_written(name, func, args, kwargs)
        was_transformed = self._dispatch_mode.is_transformed
        self._dispatch_mode.is_transformed = True
        try:
            return self._make_checked(name, func, args, kwargs, given)
        finally:
            self._dispatch_mode.is_transformed = was_transformed

    def _make_checked(self, name: str, func: Any, args: Any, kwargs: Any, given: list[object]) -> object:
        is_known = scalars.op_of(name) or name in SUBSCRIPTS or name in _WANTING_A_FORM
        if is_known or not (counts := _integer_tensors(given)):
            return self._make(func, args, kwargs)
        return self._make_with_counts(func, args, kwargs, [transforms.layers_of(each)[-1] for each in counts])

    def _make_with_counts(self, func: Any, args: Any, kwargs: Any, counts: list[Tensor]) -> object:
        """Make a call with integer tensors. If no op gets one, compiled code has read it, as a packed RNN does."""
        outer = self._dispatch_mode.operands
        operands = self._dispatch_mode.operands = []
        try:
            result = self._make(func, args, kwargs)
        finally:
            self._dispatch_mode.operands = None if outer is None else outer + operands
        with self._status.attempt:
            if operands and not {*map(id, counts)} <= {*map(id, operands + leaves(result))}:
                raise UnrecordableError(Code.RAW_VALUES, f"`{name_of(func)}` reads a tensor's values outside any op")
        return result

    def _make(self, func: Any, args: Any, kwargs: Any) -> object:
        dispatch_mode = self._dispatch_mode
        name = name_of(func)
        key = parts_of_index(args[1]) if name in SUBSCRIPTS else ()
        if key and is_window_key(self._tape, key) and not _needs_grad(leaves(args)):
            window = self._window(args[0], key)
            return window if name == "__getitem__" else self._make(func, (window, ..., args[2]), {})
        numbers = []
        values = (args, kwargs)
        given = leaves(values)
        if self._tape.symbolic_in(given):
            args, kwargs = scalars.followable(self._tape, name, args, kwargs, self._make)
            numbers = self._tape.symbolic_in((args, kwargs))
            values = self._tape.plain((args, kwargs))
        outer = dispatch_mode.within_function, dispatch_mode.numbers, dispatch_mode.matches
        dispatch_mode.within_function = True
        dispatch_mode.numbers = numbers
        dispatch_mode.matches = []
        try:
            is_spliced = name == "one_hot" and not (self._status.obstacle or dispatch_mode.is_transformed)
            if is_spliced and kwargs.get("num_classes", args[-1]) is not args[0]:
                return self._splicer.splice(OPS["functional.one_hot"], func, args, kwargs)  # torch's reads values
            call = self._warner.listened_to(func)
            return call(*values[0], **values[1]) if _runs_no_python(func, given) else call_unmuted(call, *values)
        except Exception:  # the function may catch it, and another size might not raise it
            self._sizes.tie()
            raise
        finally:
            if numbers and sorted(map(id, dispatch_mode.matches)) != sorted(map(id, numbers)):
                self._tape.pin(numbers)  # it is not certain which operand each became
            dispatch_mode.within_function, dispatch_mode.numbers, dispatch_mode.matches = outer

    def _window(self, base: Tensor, key: tuple[Any, ...]) -> object:
        known = self._tape.plain(key)
        try:
            view = cast(Tensor, call_unmuted(Tensor.__getitem__, (base, known), {}))
        except Exception:  # which the function may catch
            self._tape.pin(key)
            raise
        if not self._status.obstacle:
            with self._status.attempt:
                self._nodes.windows.open(base, key, view)
        return view

    def _with_numbers(self, key: object) -> object:
        """Return a key with numbers for its 0-dimensional index tensors, which torch reads in order to give a view."""
        parts = parts_of_index(key)
        tensors = [each for each in parts if isinstance(each, Tensor)]
        if not tensors or any(each.dim() or each.dtype is not torch.int64 for each in tensors):
            return key
        return tuple(self._read("item", each, {}) if isinstance(each, Tensor) else each for each in parts)

    def _read(self, name: str, tensor: Tensor, options: Kwargs) -> object:
        """Return what Python gets of a tensor's values, or None to have torch make the call."""
        if name == "item":  # a bool is a branch
            is_number = tensor.numel() == 1 and tensor.dtype is not torch.bool
            return self._nodes.read(name, TensorBase.item, tensor) if is_number else None
        if name == "tolist":
            if tensor.numel() > _MAX_LIST:
                raise UnrecordableError(Code.LIMIT, f"it makes a list of more than {_MAX_LIST:,} of a tensor's values")
            return self._nodes.read(name, TensorBase.tolist, tensor)
        needs_grad = tensor.requires_grad and torch.is_grad_enabled() and not options.get("force")
        if tensor.dtype not in DTYPES or needs_grad:
            reason = "it uses `.numpy` on a tensor that needs grad, or whose dtype has no kernels"
            raise UnrecordableError(Code.NUMPY, reason)
        self._nodes.shared.check_may_last([self._tracker.root(tensor)])
        self._nodes.shared.share(self._tracker.root(tensor), values := self._nodes.read(name, as_array, tensor))
        return values

    def _inspect(self, name: str, args: Any, kwargs: Any, given: list[object]) -> None:
        tensors = tensors_in(given)
        check_call(name, args, kwargs, given)
        self.has_met_unknown_function |= not (name in _FOLLOWED or is_understood(name))
        if modes.changes_ops() or not dispatch_stack_length():
            raise UnrecordableError(Code.MODE, IN_A_MODE)
        for tensor in tensors:
            self._tracker.meet(tensor)
        if training.is_differentiated(tensors):
            self._switches.builds_a_graph()
        if name == "data=" and len(set(map(self._tracker.view, args))) > 1:  # `p.data -= x` is fine
            raise UnrecordableError(Code.TENSOR_METADATA, "it assigns to `.data`")
        if name in ("grad", "grad=", "_grad", "_grad=") and not kwargs:
            if args[0].is_leaf or not self._tracker.is_input(args[0]):
                self._tracker.touch_gradient(args[0])
            else:  # a guard would have to read its `.grad`, at which torch warns. The next call may have a leaf
                obstacle = Obstacle(Code.GRADIENT, "it uses the gradient of a tensor that is not a leaf")
                self._status.give_up(obstacle, Outlook.SUSPECT)

    def _before_pass(self, name: str, args: Any, kwargs: Any) -> list[object]:
        """Check a backward pass, and return its nodes that run the program's Python."""
        if not self._status.is_asked:
            raise UnrecordableError(Code.SIDE_EFFECT, "it runs a backward pass")
        creates_graph = bool(kwargs.get("create_graph"))
        return self._autograd.before_pass(leaves(args[0]), name == "backward", creates_graph, self._functions.has_made)


def name_of(func: Any) -> str:
    """Return `grad` for reading that attribute, and `grad=` for assigning it."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "__name__", "")
        return attribute if name == "__get__" else f"{attribute}="
    return name


def _runs_no_python(func: object, given: list[object]) -> bool:
    """Return whether a call runs only compiled code, so that the observer need not listen."""
    return type(func) in _COMPILED and _PLAIN.issuperset(map(type, given)) and not saved_tensors_hooks(True)


def _needs_grad(values: list[object]) -> bool:
    return any(each.requires_grad for each in tensors_in(values))


def _integer_tensors(values: list[object]) -> list[Tensor]:
    with DisableTorchFunction():
        return [each for each in tensors_in(values) if not each.is_floating_point()]
