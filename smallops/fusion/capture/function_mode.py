"""The mode through which a recording sees what never gets below autograd.

That is values being read, gradients being assigned, and which number went where.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from smallops.dispatch import modes
from smallops.dispatch.op import NumberUse, Op
from smallops.dispatch.trees import Args, Kwargs, leaves, mapped, tensors_in
from smallops.fusion.capture import training
from smallops.fusion.capture.dispatch_mode import RANDOM_FILLS, DispatchMode
from smallops.fusion.capture.errors import UnrecordableError
from smallops.fusion.capture.numbers import KINDS, is_symbolic, pinned, plain
from smallops.fusion.capture.python.tracing import call_muted, call_unmuted
from smallops.fusion.capture.recorder import Recorder
from smallops.native.runtime.arguments import FLOAT32_MAX
from smallops.ops import OPS

_ESCAPES = {
    *("tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage", "_typed_storage"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "apply_", "map_", "map2_", "share_memory_"),
    *("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "_version", "storage_offset"),
    *("_pack_padded_sequence", "_pad_packed_sequence", "as_strided", "as_strided_"),
}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
# The ops that pass their numbers on, by each name that a torch function may have for them, less its underscores.
_OPS = {
    name.removesuffix(".default").rpartition(".")[2].strip("_"): op
    for op in OPS.values()
    if op.numbers is not NumberUse.UNKNOWN and not op.functional
    for name in (op.name, *op.methods, *(each for each in op.aten if hasattr(Tensor, each.partition(".")[0])))
}


class FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder, below: DispatchMode) -> None:
        super().__init__()
        self._recorder, self._below = recorder, below

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if self._recorder.failure:
            return func(*plain(args), **plain(kwargs or {}))
        return call_muted(self._call, func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: Any) -> object:
        recorder, below = self._recorder, self._below
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            name = getattr(func.__self__, "__name__", "") + "=" * (name != "__get__")
        given = leaves((args, kwargs))
        if not recorder.failure:
            with recorder.attempt:
                self._inspect(name, args, kwargs, given)
        if name in ("tensor", "as_tensor") and len(args) == 1 and _stands_for_a_python_number(args[0]):
            func, name, args = torch.full, "full", ((), *args)
        numbers, values = [], (args, kwargs)
        if any(is_symbolic(each) or type(each) is slice for each in given):
            args, kwargs = self._followable(name, args, kwargs)
            numbers, values = [each for each in leaves((args, kwargs)) if is_symbolic(each)], plain((args, kwargs))
        outer = below.within_function, below.numbers, below.matches
        below.within_function, below.numbers, below.matches = True, numbers, []
        try:
            if name == "one_hot" and not recorder.failure and kwargs.get("num_classes", args[-1]) is not args[0]:
                return recorder.splice(OPS["functional.one_hot"], func, args, kwargs)  # torch's reads values
            return call_unmuted(func, *values)
        finally:
            if numbers and sorted(map(id, below.matches)) != sorted(
                map(id, numbers)
            ):  # so it is not certain which went where
                pinned(numbers)
            below.within_function, below.numbers, below.matches = outer

    def _followable(self, name: str, args: Args, kwargs: Kwargs) -> tuple[object, object]:
        """Return the arguments with only those symbolic numbers left whose every use the recording will see."""
        given = leaves((args, kwargs))
        op = _op_of(name)
        use = op.numbers if op else NumberUse.OPERAND if f"{name.strip('_')}_" in RANDOM_FILLS else NumberUse.UNKNOWN
        if use is NumberUse.UNKNOWN or not any(map(is_symbolic, given)):
            return pinned(args), pinned(kwargs)
        # Below, a number is known only by its value, so it must be an operand and equal no constant beside it.
        constants = [each for each in given if type(each) in KINDS]

        def if_plain_to_see(value: object) -> object:
            return value if is_symbolic(value) and value.value not in constants else pinned(value)

        args, kwargs = tuple(map(if_plain_to_see, args)), {key: if_plain_to_see(kwargs[key]) for key in kwargs}
        tensors = tensors_in(given)
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):
            return args, kwargs
        # Autograd saves a number's plain value, which the backward pass would then have as a constant.
        parameters = op.signature.parameters.keys() if op else set[str]()
        is_scaled = "alpha" in parameters and ("alpha" in kwargs or len(args) != 2)
        if use is NumberUse.NOT_IN_GRADIENT and not is_scaled:
            return args, kwargs
        numbers = [cast(float, plain(each)) for each in given if isinstance(each, KINDS)]
        fit = not any(FLOAT32_MAX < abs(each) < np.inf for each in numbers)
        fit &= len(tensors) == 1 or "weight" in parameters  # torch mixes numbers and tensors by reading the tensors
        fit &= parameters.isdisjoint(("min", "max")) or training.clamps_agree_at_bounds()
        if not (use is NumberUse.LIKE_A_TENSOR and fit and kwargs.keys() <= {"other", "min", "max", "weight"}):
            return pinned(args), pinned(kwargs)

        def as_tensor(value: object) -> object:
            if not isinstance(value, KINDS):
                return value
            return self._call(torch.full, ((), value), {"dtype": tensors[0].dtype})

        return mapped(as_tensor, (args, kwargs))

    def _inspect(self, name: str, args: Any, kwargs: Any, given: list[object]) -> None:
        recorder = self._recorder
        tensors = tensors_in(given)
        if name in _ESCAPES or (name == "tensor_split" and len(tensors) > 1):
            raise UnrecordableError(f"it uses `.{name}`, which a recording cannot follow")
        if any(isinstance(each, np.ndarray) for each in given):
            raise UnrecordableError("it uses a NumPy array")
        if any(map(_is_list_of_tensors, _taken_as_data(name, args, kwargs))):
            raise UnrecordableError("it makes a tensor of a list of tensors, which reads them: use `torch.stack`")
        if modes.changes_ops() or not torch._C._len_torch_dispatch_stack():
            raise UnrecordableError("it enters a torch mode, a function transform or autocast")
        for tensor in tensors:
            recorder.tracker.meet(tensor)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            recorder.switches.builds_a_graph()
        if name == "data=" and len(set(map(recorder.tracker.view, args))) > 1:  # `p.data -= x` is fine
            raise UnrecordableError("it assigns to `.data`")
        if name in ("grad", "grad=", "_grad", "_grad=") and not kwargs:
            recorder.tracker.touch_gradient(args[0])
        elif name in ("backward", "grad"):
            training.check_graph(recorder.tracker, leaves(args[0]), kwargs, accumulates=name == "backward")
            recorder.switches.differentiates(recorder.tracker.leaves)


def _op_of(name: str) -> Op | None:
    """Return `mul` for `mul_`, `__mul__`, `__rmul__` and `__imul__`."""
    bare = name.strip("_")
    return _OPS.get(bare) or (_OPS.get(bare[1:]) if name.startswith(("__r", "__i")) else None)


def _stands_for_a_python_number(value: object) -> bool:
    return is_symbolic(value) and type(value.value) in (int, float)


def _taken_as_data(name: str, args: Args, kwargs: Kwargs) -> Any:
    """Return the arguments of which torch makes a tensor if they are lists."""
    if name in ("__getitem__", "__setitem__"):
        return args[1] if type(args[1]) is tuple else [args[1]]
    return (*args, *kwargs.values()) if name in _FROM_DATA else ()


def _is_list_of_tensors(value: object) -> bool:
    return not isinstance(value, Tensor) and any(isinstance(each, Tensor) for each in leaves(value))
