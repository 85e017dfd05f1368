"""A multiplicative hash, for the plan cache and the pool."""

import numpy as np

_ODD = np.uint64(0x9E3779B97F4A7C15)


def mix(state: int, word: int) -> int:
    return int(np.int64((np.uint64(state) ^ np.uint64(word)) * _ODD))  # unsigned, so that it may wrap


def top_bits(state: int, count: int) -> int:
    """Return the bits that depend on all of the input."""
    return state >> (64 - count) & ((1 << count) - 1)
