"""The mode through which a recording sees what never gets below autograd: value reads, `.grad`, symbolic numbers."""

import types
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from smallops.capture import training, transforms
from smallops.capture.conversions import Conversions
from smallops.capture.custom_functions import CustomFunctions
from smallops.capture.dispatch_mode import RANDOM_FILLS, DispatchMode
from smallops.capture.node_builder import UNKNOWN_ARRAYS, NodeBuilder
from smallops.capture.screening import SUBSCRIPTS, TAKING_DATA, check_call, parts_of_index
from smallops.capture.size_tracking import is_understood
from smallops.capture.splicing import Splicer
from smallops.capture.training import AutogradWatcher
from smallops.capture.windows import is_window_key
from smallops.dispatch import modes
from smallops.dispatch.obstacles import Code, Obstacle, UnrecordableError
from smallops.dispatch.op import NumberUse, Op
from smallops.dispatch.trees import Args, Kwargs, leaves, mapped, tensors_in
from smallops.graph.forms import form_of
from smallops.graph.ir import as_array
from smallops.native.abi.probe import DTYPES
from smallops.native.runtime.arguments import FLOAT32_MAX
from smallops.observer.objects import PLAIN_ATOMS
from smallops.observer.status import Outlook
from smallops.observer.switches import Switches, saved_tensors_hooks
from smallops.observer.tape import KINDS, plain_number
from smallops.observer.tracing import call_muted, call_unmuted
from smallops.observer.warner import Warner
from smallops.ops import OPS
from smallops.torch_internals import DisableTorchFunction, TensorBase, dispatch_stack_length

_MAX_LIST = 10_000
_IN_A_MODE = "it enters a torch mode, a function transform or autocast"

_WANTING_A_FORM = {"to", "type_as", "view_as", "reshape_as", "expand_as", "new", "new_tensor"}
_READS = {"item", "tolist", "numpy"}
_COMPILED = {
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
}
_PLAIN = PLAIN_ATOMS | {Tensor, torch.nn.Parameter}
_OPTIONS = {"dtype", "device", "requires_grad"}
# The ops that pass their numbers on, by each name that a torch function may have for them, less its underscores.
_OPS = {
    name.removesuffix(".default").rpartition(".")[2].strip("_"): op
    for op in OPS.values()
    if op.numbers is not NumberUse.UNKNOWN and not op.functional
    for name in (op.name, *op.methods, *(each for each in op.aten if hasattr(Tensor, each.partition(".")[0])))
}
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
            return self._transformed(func, name, args, kwargs, given)
        in_python = []
        with self._status.attempt:
            self._inspect(func, name, args, kwargs, given)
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
            if name in ("tensor", "as_tensor") and len(args) == 1 and self._can_fill_with(args[0], kwargs):
                func = torch.full
                args = ((), *args)
            elif np.ndarray in map(type, given) or (name in TAKING_DATA and any(map(self._tape.is_symbolic, given))):
                func, args, kwargs = self._with_tensors(name, func, args, kwargs)
        if name in ("__bool__", "is_nonzero") and args[0].dtype is not torch.bool and args[0].numel() == 1:
            args = (args[0] != 0,)  # so that only its truth is relied on
        return self._make_checked(name, func, args, kwargs, given)

    def _as_written(self, name: str, func: Any, args: Any, kwargs: Any) -> object:
        with self._dispatch_mode.aside_for(name):
            return call_unmuted(self._warner.listened_to(func), args, kwargs)

    def _transformed(self, func: Any, name: str, args: Any, kwargs: Any, given: list[object]) -> object:
        """Make a call within a transform. Its ops differ from the usual ones, so no number or size is followed."""
        args, kwargs = self._tape.pinned((args, kwargs)) if self._tape.symbolic_in(given) else (args, kwargs)
        with self._status.attempt, DisableTorchFunction():
            check_call(name, args, kwargs, given)
            transforms.check_call(name, args, kwargs, given)
            if not self._status.is_asked or dispatch_stack_length() != 1 or torch.is_autocast_enabled("cpu"):
                raise UnrecordableError(Code.MODE, _IN_A_MODE)
            self.has_met_unknown_function = True
            self._sizes.tie()
            self._switches.builds_a_graph()
            for tensor in (layer for each in tensors_in(given) for layer in transforms.layers_of(each)):
                self._tracker.meet(tensor)
        if self._status.obstacle:
            return self._as_written(name, func, args, kwargs)
        was_transformed, self._dispatch_mode.is_transformed = self._dispatch_mode.is_transformed, True
        try:
            return self._make_checked(name, func, args, kwargs, given)
        finally:
            self._dispatch_mode.is_transformed = was_transformed

    def _make_checked(self, name: str, func: Any, args: Any, kwargs: Any, given: list[object]) -> object:
        if _op_of(name) or name in SUBSCRIPTS or name in _WANTING_A_FORM or not (counts := _integer_tensors(given)):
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
            args, kwargs = self._followable(name, args, kwargs)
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

    def _can_fill_with(self, value: Any, options: Kwargs) -> bool:
        """Return whether `full` gives the same tensor of a number as `tensor` does. It is stricter about overflow."""
        if not self._tape.is_symbolic(value):
            return False
        dtype = options.get("dtype") or (torch.get_default_dtype() if type(value) is float else torch.int64)
        if type(value) is int:
            is_usual = dtype in (torch.float32, torch.float64, torch.int64)
            return is_usual and self._tape.compute(_fits_int64, value, may_raise=False)
        if dtype is torch.float32:
            return self._tape.compute(_fits_float32, value, may_raise=False)
        return dtype is torch.float64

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

    def _with_tensors(self, name: str, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """Return the same call with tensors for its arrays, and for its lists of changing numbers."""
        if name in SUBSCRIPTS:
            key = tuple(map(self._as_index, args[1])) if type(args[1]) is tuple else self._as_index(args[1])
            args = args[0], key, *args[2:]
        elif name in ("tensor", "as_tensor", "asarray") and len(args) == 1 and kwargs.keys() <= _OPTIONS:
            if type(args[0]) is np.ndarray and (args[0].ndim or name != "asarray"):
                options = {"requires_grad": False} | ({"copy": True} if name == "tensor" else {})
                data = self._conversions.writable(args[0]) if name == "tensor" else args[0]
                func = torch.asarray
                args = (self._conversions.tensor_of(data),)
                kwargs = options | kwargs
            elif _can_be_stacked(args[0], kwargs.get("dtype")):
                with self._nodes.unwatched:
                    self._warner.listened_to(func)(*args, **kwargs)  # which warns once that this is slow
                rows = torch.stack([self._conversions.tensor_of(self._conversions.writable(each)) for each in args[0]])
                func = torch.asarray
                args = (rows,)
                kwargs = {"requires_grad": False} | kwargs
            elif not kwargs.get("requires_grad") and _has_only_numbers(args[0]):
                return Tensor.detach, (self._nodes.convert(func, args, kwargs),), {}
        if np.ndarray in map(type, leaves((args, kwargs))):
            raise UnrecordableError(Code.NUMPY, UNKNOWN_ARRAYS.format(name))
        return func, args, kwargs

    def _as_index(self, index: Any) -> object:
        if type(index) is np.ndarray and index.dtype in (np.int64, np.int32, np.bool_):
            return self._conversions.tensor_of(index)
        has_symbolic = type(index) is list and any(map(self._tape.is_symbolic, index))
        if has_symbolic and all(isinstance(each, int | np.int64) for each in index):
            return self._nodes.convert(torch.tensor, (index,), {})
        return index

    def _followable(self, name: str, args: Args, kwargs: Kwargs) -> tuple[object, object]:
        """Return the arguments with only those symbolic numbers left whose every use the recording will see."""
        given = leaves((args, kwargs))
        op = _op_of(name)
        use = op.numbers if op else NumberUse.OPERAND if f"{name.strip('_')}_" in RANDOM_FILLS else NumberUse.UNKNOWN
        if use is NumberUse.UNKNOWN or not any(map(self._tape.is_symbolic, given)):
            return self._tape.pinned((args, kwargs))
        # The dispatch mode knows a number only by its value, so it must be an operand and equal no other constant.
        constants = [plain_number(each) for each in given if type(each) in KINDS and not self._tape.is_symbolic(each)]

        def pinned_unless_distinct(value: object) -> object:
            is_distinct = self._tape.is_symbolic(value) and plain_number(value) not in constants
            return value if is_distinct else self._tape.pinned(value)

        args = tuple(map(pinned_unless_distinct, args))
        kwargs = {key: pinned_unless_distinct(kwargs[key]) for key in kwargs}
        tensors = tensors_in(given)
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):
            return args, kwargs
        # Autograd saves a number's plain value, which the backward pass would then have as a constant.
        parameters = op.signature.parameters.keys() if op else set[str]()
        is_scaled = "alpha" in parameters and ("alpha" in kwargs or len(args) != 2)
        if use is NumberUse.NOT_IN_GRADIENT and not is_scaled:
            return args, kwargs
        numbers = [cast(float, each) for each in given if isinstance(each, KINDS)]
        fit = all(map(_fits_float32, numbers))
        fit &= not saved_tensors_hooks(True)  # a hook would see one more saved tensor
        fit &= len(tensors) == 1  # torch mixes numbers and tensors by reading the tensors
        fit &= parameters.isdisjoint(("min", "max")) or training.clamps_agree_at_bounds()
        if not (use is NumberUse.LIKE_A_TENSOR and fit and kwargs.keys() <= {"other", "min", "max"}):
            return self._tape.pinned((args, kwargs))

        def as_tensor(value: object) -> object:
            if not isinstance(value, KINDS):
                return value
            return self._make(torch.full, ((), value), {"dtype": tensors[0].dtype})

        return mapped(as_tensor, (args, kwargs))

    def _inspect(self, func: Any, name: str, args: Any, kwargs: Any, given: list[object]) -> None:
        tensors = tensors_in(given)
        check_call(name, args, kwargs, given)
        self.has_met_unknown_function |= not (name in _FOLLOWED or is_understood(name))
        if modes.changes_ops() or not dispatch_stack_length():
            raise UnrecordableError(Code.MODE, _IN_A_MODE)
        for tensor in tensors:
            self._tracker.meet(tensor)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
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
        return getattr(func.__self__, "__name__", "") + "=" * (name != "__get__")
    return name


def _runs_no_python(func: object, given: list[object]) -> bool:
    """Return whether a call runs only compiled code, so that the observer need not listen."""
    return type(func) in _COMPILED and _PLAIN.issuperset(map(type, given)) and not saved_tensors_hooks(True)


def _needs_grad(values: list[object]) -> bool:
    return any(each.requires_grad for each in tensors_in(values))


def _integer_tensors(values: list[object]) -> list[Tensor]:
    with DisableTorchFunction():
        return [each for each in tensors_in(values) if not each.is_floating_point()]


def _can_be_stacked(data: Any, dtype: Any) -> bool:
    """Return whether stacking a list of arrays gives the same as `torch.tensor`, which converts number by number."""
    if not (type(data) in (list, tuple) and all(type(each) is np.ndarray and form_of(each) for each in data)):
        return False
    is_alike = len({(each.dtype, each.shape) for each in data}) == 1 and data[0].ndim and data[0].size
    return bool(is_alike) and (dtype in (None, torch.float32, torch.float64) or DTYPES.get(dtype) == data[0].dtype)


def _has_only_numbers(data: object) -> bool:
    return all(isinstance(each, (*KINDS, bool)) for each in leaves(data))


def _op_of(name: str) -> Op | None:
    """Return `mul` for `mul_`, `__mul__`, `__rmul__` and `__imul__`."""
    bare = name.strip("_")
    return _OPS.get(bare) or (_OPS.get(bare[1:]) if name.startswith(("__r", "__i")) else None)


def _fits_float32(number: float) -> bool:
    return not FLOAT32_MAX < abs(number) < np.inf


def _fits_int64(number: int) -> bool:
    return -(2**63) <= number < 2**63
