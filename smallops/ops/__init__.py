"""The op records, by family. Importing this package fills `OPS`."""

from smallops.dispatch.op import OPS
from smallops.ops import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    backward,
    comparison,
    construction,
    convolution,
    draws,
    extremes,
    gathering,
    losses,
    lstm,
    matrices,
    movement,
    normalization,
    products,
    reductions,
    sampling,
    scattering,
    selection,
    solving,
    sorting,
    subscripts,
    transcendental,
)
from smallops.system import trust

__all__ = ["OPS"]

trust.declare(__file__, trust.Trust.SKIPPED)
