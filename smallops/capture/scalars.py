"""Decides which symbolic numbers a recording can follow into a torch function. The others are pinned."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from smallops.capture import training
from smallops.capture.dispatch_mode import RANDOM_FILLS
from smallops.dispatch.op import NumberUse, Op
from smallops.dispatch.trees import Args, Kwargs, leaves, mapped, tensors_in
from smallops.native.runtime.arguments import FLOAT32_MAX
from smallops.observer.switches import saved_tensors_hooks
from smallops.observer.tape import KINDS, Tape, plain_number
from smallops.ops import OPS

# The ops that pass their numbers on, by each name that a torch function may have for them, less its underscores.
_OPS = {
    name.removesuffix(".default").rpartition(".")[2].strip("_"): op
    for op in OPS.values()
    if op.numbers is not NumberUse.UNKNOWN and not op.functional
    for name in (op.name, *op.methods, *(each for each in op.aten if hasattr(Tensor, each.partition(".")[0])))
}


def followable(tape: Tape, name: str, args: Args, kwargs: Kwargs, make: Callable[..., object]) -> tuple[object, object]:
    """Return the arguments with only those symbolic numbers left whose every use the recording will see.

    `make` makes and records a call of a torch function, for a number that has to become a tensor.
    """
    given = leaves((args, kwargs))
    op = op_of(name)
    use = op.numbers if op else NumberUse.OPERAND if f"{name.strip('_')}_" in RANDOM_FILLS else NumberUse.UNKNOWN
    if use is NumberUse.UNKNOWN or not any(map(tape.is_symbolic, given)):
        return tape.pinned((args, kwargs))
    # The dispatch mode knows a number only by its value, so it must be an operand and equal no other constant.
    constants = [plain_number(each) for each in given if type(each) in KINDS and not tape.is_symbolic(each)]

    def pinned_unless_distinct(value: object) -> object:
        is_distinct = tape.is_symbolic(value) and plain_number(value) not in constants
        return value if is_distinct else tape.pinned(value)

    args = tuple(map(pinned_unless_distinct, args))
    kwargs = {key: pinned_unless_distinct(kwargs[key]) for key in kwargs}
    tensors = tensors_in(given)
    if not training.is_differentiated(tensors):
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
        return tape.pinned((args, kwargs))

    def as_tensor(value: object) -> object:
        if not isinstance(value, KINDS):
            return value
        return make(torch.full, ((), value), {"dtype": tensors[0].dtype})

    return mapped(as_tensor, (args, kwargs))


def can_fill_with(tape: Tape, value: Any, options: Kwargs) -> bool:
    """Return whether `full` gives the same tensor of a number as `tensor` does. It is stricter about overflow."""
    if not tape.is_symbolic(value):
        return False
    dtype = options.get("dtype") or (torch.get_default_dtype() if type(value) is float else torch.int64)
    if type(value) is int:
        is_usual = dtype in (torch.float32, torch.float64, torch.int64)
        return is_usual and tape.compute(_fits_int64, value, may_raise=False)
    if dtype is torch.float32:
        return tape.compute(_fits_float32, value, may_raise=False)
    return dtype is torch.float64


def op_of(name: str) -> Op | None:
    """Return `mul` for `mul_`, `__mul__`, `__rmul__` and `__imul__`."""
    bare = name.strip("_")
    return _OPS.get(bare) or (_OPS.get(bare[1:]) if name.startswith(("__r", "__i")) else None)


def _fits_float32(number: float) -> bool:
    return not FLOAT32_MAX < abs(number) < np.inf


def _fits_int64(number: int) -> bool:
    return -(2**63) <= number < 2**63
