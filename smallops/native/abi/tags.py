"""The words of a signature, and the entry's reasons for handing a call to torch.

A signature is a header, a tag for each argument (breadth first through sequences) with any payload
after it, and then the size and stride of each dimension of each tensor.
"""

from typing import NamedTuple

from smallops.compiler.primitives import compiled

HEADER_LENGTH = 3  # the function's identity, the epoch, and the thread's tag

# The kinds of tag. The comments give each kind's `Tag.detail`; `Tag.flags`; `Tag.size`.
THREAD = 0  # the default dtype; GRAD, INFERENCE, POLYMORPHIC; the number of arguments
TENSOR = 1  # its dtype; GRAD, INFERENCE; its rank
ARRAY = 2  # its dtype; READ_ONLY; its rank. The payload is its sizes and its strides in bytes.
WORD = 3  # its index in the function's vocabulary
GENERATOR = 4
OBJECT = 5  # minus the reason to refuse it. Only a fused function takes these, and dicts.
TUPLE, LIST, SLICE, DICT = CONTAINERS = range(6, 10)  # none; none; its length, counting both keys and values
BOOL, INT, FLOAT, NUMPY_INT64, NUMPY_FLOAT32, NUMPY_FLOAT64 = range(10, 16)  # its magnitude, or its value as payload

GRAD = 1
INFERENCE = 2
POLYMORPHIC = 4
READ_ONLY = 8
FITS_ANY, FITS_32_BITS, FITS_64_BITS = range(3)  # a number's magnitude

# Why a call goes to torch. `dispatch.decisions` puts these into words.
(
    WATCHED,
    UNKNOWN_TYPE,
    UNKNOWN_WORD,
    UNUSUAL_TENSOR,
    UNUSUAL_DTYPE,
    UNUSUAL_STORAGE,
    UNUSUAL_ARRAY,
    NEEDS_GRAD,
    FORWARD_AD,
    TOO_LARGE,
    TOO_MANY_DIMENSIONS,
    TOO_MANY_ARGUMENTS,
    HUGE_INTEGER,
    EVER_CHANGING,
    OVERLAP,
    UNRECORDED,
    PLANNED_FOR_TORCH,
    DEBUGGED,
    FROZEN,
) = range(-2, -21, -1)


class Tag(NamedTuple):
    kind: int
    detail: int
    flags: int
    size: int
    keyword: int  # the keyword's index in the vocabulary plus one, or zero for a positional argument
    payload: int  # how many words follow the tag

    @classmethod
    def unpack(cls, word: int) -> "Tag":
        return cls(word & 0xFF, word >> 8 & 0xFF, word >> 16 & 0xFF, word >> 24 & 0xFFFF, word >> 40 & 0xFF, word >> 48)


@compiled
def tag(kind: int, detail: int, flags: int, size: int) -> int:
    return kind | detail << 8 | flags << 16 | size << 24


KEYWORD_SHIFT = 40
PAYLOAD_SHIFT = 48
