"""The tensors on which ops are timed and tested."""

import math
from dataclasses import dataclass, field

import torch

from smallops.dispatch.op import Op, Sample

_MOST_DRAWN = 1 << 14  # larger tensors repeat their values, since drawing them would take longer than timing


@dataclass
class Maker:
    """A `TensorMaker` of repeatable values, which leaves torch's global generator alone."""

    size: int
    dtype: torch.dtype
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or self.dtype
        shape = shape or (self.size,)
        count = math.prod(shape)
        if count > _MOST_DRAWN:
            return self(_MOST_DRAWN, dtype=dtype).repeat(-(-count // _MOST_DRAWN))[:count].view(shape)
        if dtype.is_floating_point:
            return torch.empty(shape, dtype=dtype).uniform_(0.1, 0.9, generator=self.generator)
        low, high = (0, 2) if dtype == torch.bool else (1, 6)
        return torch.randint(low, high, shape, dtype=dtype, generator=self.generator)


def typical_sample(op: Op, size: int, dtype: torch.dtype | None = None) -> Sample:
    return op.samples(Maker(size, dtype or op.dtypes[0]))[0]


def strided(sample: Sample) -> Sample:
    """Return the same call with a gap after each element of its first argument, if that is a tensor."""
    first, *rest = sample.args
    if isinstance(first, torch.Tensor):
        first = torch.stack([first, first], -1)[..., 0]
    return Sample((first, *rest), sample.kwargs)
