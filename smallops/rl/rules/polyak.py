"""The rule for `rl.polyak`."""

from collections.abc import Sequence
from typing import Any

import torch

from smallops.compiler.primitives import compiled, like
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.values import Buffer, Number, UnsupportedError
from smallops.kernels.arithmetic import lerp
from smallops.ops.iteration import apply, copy
from smallops.ops.routine import alike, evaluate_in_miniature, write
from smallops.rl.rules import checks


@compiled
def _blended(old: Any, new: Any, tau: float) -> Any:
    return new if tau == 1 else lerp(old, new, like(old, tau))


@compiled
def _blended_unless_equal(old: Any, new: Any, tau: float) -> Any:
    return new if old == new else _blended(old, new, tau)


def blend_(plan: PlanBuilder, target: Sequence[Buffer], source: Sequence[Buffer], tau: Number) -> None:
    if len(target) != len(source):
        raise UnsupportedError("the lists differ in length")
    evaluate_in_miniature(plan, target)
    weight = checks.fraction(plan, tau)
    for old, new in zip(target, source, strict=True):
        alike(old, new)
        write(plan, old, beside=[new])
        if old.dtype.is_floating_point:
            apply(plan, old, _blended if new.requires_grad else _blended_unless_equal, old, new, weight)
        else:
            copy(plan, old, new)


def samples(make: TensorMaker) -> list[Sample]:
    def network() -> list[torch.Tensor]:
        return [make(), make(3), make(1, dtype=torch.int64)]

    return [sample(network(), network(), tau) for tau in (0.25, 1)]
