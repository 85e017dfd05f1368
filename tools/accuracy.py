"""Measures the float32 transcendentals against float64: `python -m tools.accuracy [STRIDE]`.

With the default stride of 1 it tries every float32, which takes about a minute for each op.
"""

import functools
import sys
from collections.abc import Iterator

import torch

from smallops.dispatch.function import OpFunction
from smallops.dispatch.op import Accuracy
from smallops.ops import OPS
from smallops.tuning.crossover import pinned

BLOCK = 1 << 16
UNARY = [
    name
    for name, op in OPS.items()
    if op.accuracy is Accuracy.ULP and list(op.signature.parameters) == ["input", "out"]
]


def every_float32(stride: int) -> Iterator[torch.Tensor]:
    for start in range(-(2**31), 2**31, BLOCK * stride):
        yield torch.arange(start, min(start + BLOCK * stride, 2**31), stride).int().view(torch.float32)


def ulp_error(actual: torch.Tensor, true: torch.Tensor) -> float:
    """Return the worst error of float32 values. It is infinite if a NaN or infinity is misplaced."""
    rounded = true.float()
    same = (actual == rounded) & rounded.isinf() | actual.isnan() & rounded.isnan()
    ulp = (true.abs().clamp_min(2.0**-126).view(torch.int64) >> 52 << 52).view(torch.float64) * 2.0**-23
    return ((actual.double() - true).abs() / ulp).nan_to_num(torch.inf, torch.inf).masked_fill(same, 0).max().item()


@functools.cache
def _kernel(name: str) -> OpFunction:
    return pinned(OPS[name], "numba")


def worst_error(name: str, *inputs: torch.Tensor) -> float:
    """Return an op's worst error."""
    actual = _kernel(name)(*inputs)
    return ulp_error(actual, OPS[name].reference(*(tensor.double() for tensor in inputs)))


if __name__ == "__main__":
    stride = int(sys.argv[1]) if sys.argv[1:] else 1
    for name in UNARY:
        print(f"{name:8} {max(worst_error(name, block) for block in every_float32(stride)):.2f} ulp", flush=True)
