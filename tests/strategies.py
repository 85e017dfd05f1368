"""Awkward inputs, for Hypothesis."""

import math

import torch
from hypothesis import strategies as st

from smallops.ops.registry import EVERY_DTYPE

SPECIAL_FLOATS = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    2.0,
    2.5,
    0.1,
    1e-40,
    1e30,
    -1e30,
    89.0,
    math.inf,
    -math.inf,
    math.nan,
]
SPECIAL_INTEGERS = {
    # Not the least integers, on which torch's own division crashes.
    torch.int64: [2**63 - 1, -(2**63) + 1, 2**31, 2**24 + 1, 64],
    torch.int32: [2**31 - 1, -(2**31) + 1, 2**24 + 1, 32],
    torch.uint8: [255, 128, 8],
}

dtypes = st.sampled_from(EVERY_DTYPE)
shapes = st.lists(st.sampled_from([1, 2, 3, 3, 9, 17, 0]), max_size=4).filter(lambda shape: math.prod(shape) < 500)
numbers = st.one_of(
    st.sampled_from([*SPECIAL_FLOATS, 1e300]),
    st.integers(-3, 3),
    st.sampled_from([255, 256, 300, 2**31 + 1, -(2**40) + 1, 2**63 + 5, 2**64]),
    st.booleans(),
)


def values(count, dtype, seed, special):
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.randint(2, (count,), generator=generator).bool()
    if dtype.is_floating_point:
        plain, choices = 3 * torch.randn(count, generator=generator, dtype=dtype), SPECIAL_FLOATS
    else:
        plain = torch.randint(0 if special else 1, 9, (count,), generator=generator, dtype=dtype)
        plain *= 1 if dtype == torch.uint8 else torch.randint(2, (count,), generator=generator, dtype=dtype) * 2 - 1
        choices = SPECIAL_INTEGERS[dtype]
    odd = torch.tensor(choices, dtype=dtype)[torch.randint(len(choices), (count,), generator=generator)]
    return torch.where(torch.rand(count, generator=generator) < 0.4 * special, odd, plain)


@st.composite
def tensors(draw, shape, dtype, writable=False):
    """A tensor of the shape: dense, or permuted, sliced and expanded, with other values around it."""
    shape, rank = list(shape), len(shape)
    seed, special = draw(st.integers(0, 999)), draw(st.booleans())
    if draw(st.booleans()):
        return values(math.prod(shape), dtype, seed, special).view(shape)
    strides, stride = [0] * rank, draw(st.sampled_from([1, 1, 2]))
    for dim in draw(st.permutations(range(rank))):
        if writable or draw(st.integers(0, 5)):
            strides[dim] = stride
            stride *= max(shape[dim], 1) + draw(st.sampled_from([0, 0, 1]))
    offset = draw(st.integers(0, 3))
    return values(offset + stride + 2, dtype, seed, special).as_strided(shape, strides, offset)


@st.composite
def broadcastable(draw, shape):
    if draw(st.integers(0, 2)):
        return shape
    return [size if draw(st.booleans()) else 1 for size in shape[draw(st.integers(0, len(shape))) :]]
