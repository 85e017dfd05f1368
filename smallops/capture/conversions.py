"""Records conversions between tensors, NumPy arrays and numbers, and what NumPy does with arrays that change.

An array that torch is given becomes a root. What NumPy works out is part of the graph's arithmetic.
"""

import functools
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from smallops.capture.custom_functions import CustomFunctions
from smallops.capture.node_builder import UNKNOWN_ARRAYS, NodeBuilder
from smallops.capture.screening import SUBSCRIPTS
from smallops.capture.sharing import Array
from smallops.capture.training import AutogradWatcher, is_known_function
from smallops.dispatch.obstacles import Code, Obstacle, UnrecordableError
from smallops.dispatch.stock import is_stock
from smallops.dispatch.trees import Args, Kwargs, leaves, mapped
from smallops.dispatch.warned import Overheard, listening
from smallops.graph.forms import form_of
from smallops.graph.ir import Layout, Node, Root
from smallops.graph.templates import flat_call
from smallops.native.abi.probe import DTYPES
from smallops.observer import objects
from smallops.observer.call_instructions import NoConversions
from smallops.observer.state import State
from smallops.observer.status import Outlook
from smallops.observer.tape import KINDS, form_of_array
from smallops.observer.tracing import call_muted, call_unmuted
from smallops.observer.warner import Warner
from smallops.system.interruptions import raise_if_from_a_signal

# NumPy's functions and methods that change nothing, and whose results' shapes do not depend on the elements.
_VIEWING = (
    "reshape ravel squeeze transpose swapaxes moveaxis expand_dims atleast_1d atleast_2d asarray ascontiguousarray"
)
_COMPUTING = (
    "array astype copy flatten clip round sum prod mean std var max min argmax argmin any all cumsum dot item tolist "
    "concatenate stack hstack vstack append zeros_like ones_like"
)
_NUMPY = {
    getattr(owner, name): name
    for owner in (np, np.ndarray)
    for name in f"{_VIEWING} {_COMPUTING}".split()
    if hasattr(owner, name)
} | dict.fromkeys((np.linalg.norm, np.float32, np.float64, np.int64), "")
_MAY_RETURN_THEIR_OPERAND = {*_VIEWING.split(), "array", "astype", ""}
_MOVING = {*_VIEWING.split(), "array", "copy", "flatten", "item", "tolist", "concatenate", "stack"}
_AVERAGING = ("mean", "std", "var")
_OF_SEQUENCES = {sum, min, max, any, all, math.prod, math.fsum}
_OF_NUMBERS = {float, int, abs, round, pow, min, max, *(each for each in vars(math).values() if callable(each))}
_OF_NUMBERS |= {getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg")}
_OF_NUMBERS -= {math.frexp, math.modf}  # which give tuples
_TENSOR_OPTIONS = {"dtype", "device", "requires_grad"}
_SCALARS = (int, float, np.integer, np.floating, np.bool_)
_TYPED: list[Any] = [getattr(torch, f"{name}Tensor") for name in ("Float", "Double", "Long", "Int", "Byte", "Bool")]
_LEGACY = {torch.Tensor: None} | {each: each.dtype for each in _TYPED}
_CALLABLES = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    objects.NUMPY_DISPATCHER,
    np.ufunc,
    type,
    type(torch.Tensor),
    type(torch.FloatTensor),
)


class Conversions(NoConversions):
    """Makes and records the conversions of one recorded call, for the observer and for the function mode."""

    def __init__(
        self, nodes: NodeBuilder, state: State, autograd: AutogradWatcher, functions: CustomFunctions, warner: Warner
    ) -> None:
        self._sizes = nodes.sizes
        self._nodes = nodes
        self._status = nodes.status
        self._tape = nodes.tape
        self._tracker = nodes.tracker
        self._shared = nodes.shared
        self._state = state
        self._autograd = autograd
        self._functions = functions
        self._warner = warner
        self._tensors: dict[int, tuple[Array, torch.Tensor]] = {}  # by an array's id: the array and its tensor
        self._bases: dict[int, Array] = {}  # by id, the base of each view that is the same part of it at each call

    # For the observer

    def substitute(self, function: Any, args: Args, kwargs: Kwargs) -> Callable[..., object] | None:
        if type(function) not in _CALLABLES:
            return None
        if type(function) is types.BuiltinMethodType and type(function.__self__) is np.ndarray:
            args = function.__self__, *args
            function = getattr(np.ndarray, function.__name__)
        is_apply = type(function) is types.BuiltinMethodType and function.__name__ == "apply"
        if is_apply and is_known_function(function.__self__):
            return lambda *_, **__: call_muted(self._autograd.noting, call_unmuted, function, args, kwargs)
        if is_apply and isinstance(function.__self__, torch.autograd.function.FunctionMeta):
            return lambda *_, **__: call_muted(self._functions.apply, function, args, kwargs)
        handler = self._handler_of(function, args, kwargs)
        if not handler and (function in _NUMPY or type(function) in (np.ufunc, objects.NUMPY_DISPATCHER)):
            self._check_is_quiet(function, args, kwargs)
        return handler and (lambda *_, **__: call_muted(self._attempt, handler, function, args, kwargs))

    def takes_index(self, array: object, key: object) -> bool:
        parts: list[object] = []
        for each in leaves(key):
            parts += (each.start, each.stop, each.step) if type(each) is slice else [each]
        varies = self._tape.varies(array) or (self._state.has(array) and any(map(self._tape.varies, parts)))
        return varies and all(map(_is_data, parts))

    def takes_operands(self, left: object, right: object, is_in_place: bool, is_comparison: bool) -> bool:
        if is_comparison and torch.Size in (type(left), type(right)) and self._tape.symbolic_in((left, right)):
            return _is_a_shape(left) and _is_a_shape(right)
        if not ((self._tape.varies(left) or self._tape.varies(right)) and _is_data(left) and _is_data(right)):
            return False
        if np.ndarray in (type(left), type(right)):
            return not (is_in_place and type(left) is np.ndarray)
        return is_comparison or (isinstance(left, _SCALARS) and isinstance(right, _SCALARS))

    def operand(self, value: object) -> object:
        def apply(function: Callable[..., object], *others: Any) -> object:
            function = _OUT_OF_PLACE.get(function, function)  # no number is changed in place
            if np.ndarray in map(type, (value, *others)):
                return self._attempt(self._in_numpy, function, (value, *others), {})
            if isinstance(value, tuple):
                call, numbers = flat_call(function, (tuple(value), *map(tuple, others)), {}, self._tape.is_symbolic)
                return self._tape.compute(call, *numbers)
            return self._tape.compute(function, value, *others)

        return _Operand(functools.partial(call_muted, apply))

    def constant_operand(self, left: object, right: object) -> object:
        def apply(function: Callable[..., object], other: object) -> object:
            with self._status.attempt:
                self._check_is_quiet(function, (left, other), {})
            return self._tape.listened_to(function)(left, other)

        is_numpys = any(isinstance(each, np.ndarray | np.generic) for each in (left, right))
        may_warn = is_numpys and _is_data(left) and _is_data(right)
        return _Operand(functools.partial(call_muted, apply)) if may_warn else left

    def _check_is_quiet(self, function: Callable[..., object], args: Args, kwargs: Kwargs) -> None:
        """Raise `UnrecordableError` if NumPy may warn of a call on constants, since a replay has only its result."""
        if not all(map(_is_data, leaves((args, kwargs)))):
            return
        args, kwargs = mapped(lambda leaf: leaf.copy("K") if type(leaf) is np.ndarray else leaf, (args, kwargs))
        outer = dict(self._tape.callers_handling)
        heard = list[object]()
        # Only the errors that the function itself ignores are safe: another caller may not ignore the rest.
        handling: Any = {
            kind: "ignore" if each == "ignore" != outer[kind] else "raise" for kind, each in np.geterr().items()
        }
        try:
            with np.errstate(**handling):
                listening(function, heard.append)(*args, **kwargs)
        except FloatingPointError as error:
            heard.append(error)
        except Exception as error:  # the real call is about to raise it too
            raise_if_from_a_signal(error)
        if heard:
            raise UnrecordableError(Code.WARNING, "NumPy may warn of what it works out from constants")

    def rows(self, array: Array) -> list[object]:
        return [self._in_numpy(operator.getitem, (array, index), {}) for index in range(len(array))]

    # For the function mode

    def with_tensors(self, name: str, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """Return the same call with tensors for its arrays, and for its lists of changing numbers."""
        if name in SUBSCRIPTS:
            key = tuple(map(self._as_index, args[1])) if type(args[1]) is tuple else self._as_index(args[1])
            args = args[0], key, *args[2:]
        elif name in ("tensor", "as_tensor", "asarray") and len(args) == 1 and kwargs.keys() <= _TENSOR_OPTIONS:
            if type(args[0]) is np.ndarray and (args[0].ndim or name != "asarray"):
                options = {"requires_grad": False} | ({"copy": True} if name == "tensor" else {})
                data = self._writable(args[0]) if name == "tensor" else args[0]
                func = torch.asarray
                args = (self._tensor_of(data),)
                kwargs = options | kwargs
            elif _can_be_stacked(args[0], kwargs.get("dtype")):
                with self._nodes.unwatched:
                    self._warner.listened_to(func)(*args, **kwargs)  # which warns once that this is slow
                rows = torch.stack([self._tensor_of(self._writable(each)) for each in args[0]])
                func = torch.asarray
                args = (rows,)
                kwargs = {"requires_grad": False} | kwargs
            elif not kwargs.get("requires_grad") and _has_only_numbers(args[0]):
                return torch.Tensor.detach, (self._nodes.convert(func, args, kwargs),), {}
        if np.ndarray in map(type, leaves((args, kwargs))):
            raise UnrecordableError(Code.NUMPY, UNKNOWN_ARRAYS.format(name))
        return func, args, kwargs

    def _as_index(self, index: Any) -> object:
        if type(index) is np.ndarray and index.dtype in (np.int64, np.int32, np.bool_):
            return self._tensor_of(index)
        has_symbolic = type(index) is list and any(map(self._tape.is_symbolic, index))
        if has_symbolic and all(isinstance(each, int | np.int64) for each in index):
            return self._nodes.convert(torch.tensor, (index,), {})
        return index

    def _tensor_of(self, array: Array) -> torch.Tensor:
        """Return `torch.from_numpy(array)`, with a root in the graph. Each has its own storage and version counter."""
        like = self._view_of_root(array)
        with self._nodes.unwatched:
            tensor = self._tape.listened_to(torch.from_numpy)(array)
            self._tracker.add_conversion(tensor, like)
        return tensor

    def _view_of_root(self, array: Array) -> torch.Tensor:
        if id(array) in self._bases and form_of(array) and array.size:
            base = self._view_of_root(self._bases[id(array)])
            strides = [each // array.itemsize for each in array.strides]
            start = array.ctypes.data - base.data_ptr()
            return base.as_strided(array.shape, strides, start // array.itemsize)
        if id(array) not in self._tensors:
            self._tensors[id(array)] = array, self._new_root(array)
        return self._tensors[id(array)][1]

    def _writable(self, array: Array) -> Array:
        """Return an array, or a copy if it is read-only, which torch would warn of. The caller must only read it."""
        if array.flags.writeable:
            return array
        if self._tape.varies(array) or self._state.has(array):
            return self._in_numpy(np.ndarray.copy, (array, "K"), {})
        return array.copy("K")

    def _new_root(self, array: Array) -> torch.Tensor:
        state = self._state
        with self._nodes.unwatched, self._status.noting_errors:
            tensor = self._tape.listened_to(torch.from_numpy)(array)
            slot = state.slots.of(array)
            if form_of(array) and (slot or state.has(array)):
                self._tracker.add_array(tensor, array, slot)
            elif self._tape.varies(array):
                self._shared.check_unwritten([array])
                node = functools.partial(Node, "from_numpy", torch.from_numpy, (self._tape.symbol(array),))
                node = functools.partial(node, may_raise=True, left_to_torch="NumPy works out its operand")
                self._nodes.add(self._nodes.finish(node, tensor, []))
            else:
                state.contents(array)
                if not Layout.of(tensor).is_compact and tensor.numel():
                    raise UnrecordableError(Code.NUMPY, "it makes a tensor of a NumPy array that has gaps")
                constant = self._tracker.add_constant(Layout.of(tensor).new_tensor().copy_(tensor))
                node = functools.partial(Node, "clone", torch.ops.aten.clone.default, (constant.whole,))
                self._nodes.add(self._nodes.finish(node, tensor, []))
                self._shared.add_constant(self._tracker.root(tensor), array, state.memories.shared_with([tensor]))
            root = self._tracker.root(tensor)
            is_own = array.flags.owndata and self._tape.varies(array)
            self._shared.share(root, array, is_copied=type(root) is Root and not is_own)
        return tensor

    # Handlers

    def _handler_of(self, function: Any, args: Args, kwargs: Kwargs) -> Callable[..., object] | None:
        is_one = len(args) == 1 and not kwargs
        if function is torch.from_numpy:
            return self._to_tensor if is_one and type(args[0]) is np.ndarray else None
        if function in _LEGACY:
            is_data = is_one and type(args[0]) in (np.ndarray, list, tuple) and getattr(args[0], "ndim", 1) > 0
            return self._to_tensor if is_data else None
        if function is len and is_one and type(args[0]) is torch.Tensor and self._sizes.is_on:
            return self._length if is_stock(self._state.special_method(args[0], "__len__")) else None
        if function in (float, int) and is_one and type(args[0]) in (torch.Tensor, torch.nn.Parameter):
            return self._to_number
        if function in _OF_SEQUENCES and args and type(args[0]) in (list, tuple) and not kwargs:
            given = [*args[0], *args[1:]]  # type: ignore[misc]
            are_numbers = all(type(each) in (*KINDS, bool) for each in given)
            return self._in_numpy if are_numbers and any(map(self._tape.varies, given)) else None
        if function in _OF_NUMBERS or function is bool:
            are_numbers = not kwargs and all(type(each) in (*KINDS, bool) for each in args)
            is_array = is_one and function in (float, int, bool) and type(args[0]) is np.ndarray
            return self._in_numpy if (are_numbers or is_array) and any(map(self._tape.varies, args)) else None
        if function in _NUMPY or (type(function) is np.ufunc and (len(args), function.nout) == (function.nin, 1)):
            given = leaves((args, kwargs))
            if _NUMPY.get(function) in _AVERAGING and not self._has_elements_to_average(args, kwargs):
                return None
            if any(map(self._tape.varies, given)) and all(map(_is_data, given)) and "out" not in kwargs:
                is_view_of_constant = _NUMPY.get(function) in _VIEWING.split() and not self._any_varies(args[:1])
                return None if is_view_of_constant else self._in_numpy
        return None

    def _has_elements_to_average(self, args: Args, kwargs: Kwargs) -> bool:
        """Return whether an average is of a fixed count of elements, not zero. NumPy's Python warns of too few."""
        options = *args[1:], *kwargs.values()
        return all(getattr(each, "size", 1) for each in args[:1]) and not self._any_varies(options)

    def _any_varies(self, values: Args) -> bool:
        return any(map(self._tape.varies, leaves(tuple(values))))

    def _attempt(
        self, handler: Callable[..., object], function: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        if not self._status.obstacle:
            with self._status.attempt:
                return handler(function, args, kwargs)
        return self._tape.listened_to(function)(*args, **kwargs)

    def _to_tensor(self, function: Any, args: Any, _: Kwargs) -> torch.Tensor:
        if function is torch.from_numpy:
            return torch.as_tensor(args[0])
        return torch.as_tensor(args[0], dtype=_LEGACY[function] or torch.get_default_dtype())

    def _length(self, _: object, args: Any, __: Kwargs) -> object:
        return args[0].size(0) if args[0].dim() else len(args[0])

    def _to_number(self, kind: Any, args: Any, _: Kwargs) -> object:
        grad_mode = torch.is_grad_enabled()
        with self._nodes.unwatched, torch.set_grad_enabled(grad_mode), self._status.noting_errors:
            listening(kind, Overheard.give)(args[0])  # for torch's own errors, and a warning that it gives once
        value = args[0].item()
        return value if type(value) is kind else self._tape.compute(kind, value)

    def _in_numpy(self, function: Callable[..., object], args: Args, kwargs: Kwargs) -> Any:
        tape = self._tape
        given = leaves((args, kwargs))
        arrays = [each for each in given if type(each) is np.ndarray]
        if not arrays and function in _OF_NUMBERS and len(given) == len(args) and type(args[0]) not in (list, tuple):
            return tape.compute(function, *args)
        args = mapped(lambda leaf: tape.pinned(leaf) if type(leaf) is slice else leaf, args)
        with self._status.noting_errors:
            result: Any = tape.listened_to(function)(*args, **kwargs)
        with self._status.attempt:
            self._shared.check_unwritten(arrays)
            if _NUMPY.get(function) in _AVERAGING and not np.isfinite(result).all():
                self._status.note(Obstacle(Code.WARNING, "its arithmetic gives a warning"), Outlook.SUSPECT)
            others = arrays[1:] if _NUMPY.get(function, "") in _MAY_RETURN_THEIR_OPERAND else arrays
            if any(result is each for each in others):
                raise UnrecordableError(Code.NUMPY, "it has NumPy write to an array")
            call, operands = flat_call(function, args, kwargs, lambda x: tape.varies(x) or type(x) is np.ndarray)
            # Copy an array that the call made, since it may change later. One that it found is read at each call.
            operands = [each if tape.varies(each) or self._state.has(each) else each.copy("K") for each in operands]
            has_index_arrays = function is operator.getitem and len(arrays) != 1
            has_fixed_form = not (has_index_arrays or any(map(tape.is_symbolic, given)))
            self._state.memories.note_step()
            may_raise = not (has_fixed_form and arrays) or function is int
            result = tape.note(call, operands, result, may_raise, _computes(function, arrays, result))
            if type(result) is np.ndarray and not has_fixed_form:
                tape.compute(form_of_array, result)
            elif type(result) is np.ndarray and len(arrays) == 1:
                self._note_view(result, arrays[0])
        return result

    def _note_view(self, result: Array, source: Array) -> None:
        base = self._bases.get(id(source), source)
        is_view = result is not base and result.dtype == base.dtype and np.may_share_memory(result, base)
        if is_view and self._state.slots.of(base):
            self._bases[id(result)] = base


class _Operand:
    """Replaces an operand on Python's stack for one instruction, and passes the operator on to `apply`."""

    def __init__(self, apply: Callable[..., object]) -> None:
        self._apply = apply

    @property
    def T(self) -> object:
        return self._apply(np.transpose)


def _operator(function: Callable[..., object]) -> Callable[..., object]:
    return lambda self, *others: self._apply(function, *others)


_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift lt le gt ge eq ne neg pos invert"
_IN_PLACE = "iadd isub imul imatmul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift"
for _name in (*_OPERATORS.split(), *_IN_PLACE.split(), "getitem"):
    setattr(_Operand, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
_OUT_OF_PLACE = {getattr(operator, f"__{name}__"): getattr(operator, f"__{name[1:]}__") for name in _IN_PLACE.split()}


def _can_be_stacked(data: Any, dtype: Any) -> bool:
    """Return whether stacking a list of arrays gives the same as `torch.tensor`, which converts number by number."""
    if not (type(data) in (list, tuple) and all(type(each) is np.ndarray and form_of(each) for each in data)):
        return False
    is_alike = len({(each.dtype, each.shape) for each in data}) == 1 and data[0].ndim and data[0].size
    return bool(is_alike) and (dtype in (None, torch.float32, torch.float64) or DTYPES.get(dtype) == data[0].dtype)


def _has_only_numbers(data: object) -> bool:
    return all(isinstance(each, (*KINDS, bool)) for each in leaves(data))


def _is_data(value: Any) -> bool:
    """Return whether NumPy can work on something without running the program's Python."""
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    is_dtype = isinstance(value, np.dtype) or (type(value) is type and value in objects.PLAIN_ATOMS)
    return type(value) in objects.PLAIN_ATOMS or is_dtype


def _computes(function: Any, arrays: list[Array], result: object) -> bool:
    """Return whether a NumPy call computes, and so may warn. Moving elements does not, unless it casts them."""
    is_cast = type(result) is np.ndarray and any(each.dtype != result.dtype for each in arrays)
    only_moves = _NUMPY.get(function) in _MOVING and arrays and not is_cast
    return not (function in (operator.getitem, float, bool) or only_moves)


def _is_a_shape(value: Any) -> bool:
    return type(value) in (tuple, torch.Size) and all(type(each) is int for each in value)
