"""The op records, by family. Importing this package fills `OPS`."""

from smallops.dispatch.op import OPS
from smallops.ops import (  # noqa: F401
    activations,
    arithmetic,
    backward,
    comparison,
    construction,
    convolution,
    extremes,
    gathering,
    losses,
    movement,
    normalization,
    products,
    reductions,
    sampling,
    selection,
    sorting,
    subscripts,
    transcendental,
)

__all__ = ["OPS"]
