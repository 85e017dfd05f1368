"""A multiplicative hash, for signatures and layouts."""

_ODD = 0x9E3779B97F4A7C15 - (1 << 64)


def mix(state: int, word: int) -> int:
    return (state ^ word) * _ODD


def top_bits(state: int, count: int) -> int:
    """Return the bits that depend on all of the input."""
    return state >> (64 - count) & ((1 << count) - 1)
