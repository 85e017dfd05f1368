"""Rules for `rl.normal`."""

import math
from typing import Any

import torch

from smallops.compiler.primitives import compiled, like
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, GeneratorArgument
from smallops.kernels import rows
from smallops.kernels.arithmetic import maximum, minimum
from smallops.kernels.floats import HALF, TWO, fabs
from smallops.ops import stream
from smallops.ops.arithmetic import ADD, MUL, SUB, square
from smallops.ops.elementwise import Formula, built_on
from smallops.ops.iteration import apply, computed, dense, require
from smallops.ops.routine import Data, evaluate, new_like
from smallops.ops.rows import reduce_rows, sample_matrix
from smallops.ops.transcendental import ATANH, LOG, LOG1P_EXP, TANH
from smallops.rl.rules import checks

LOG_SQRT_TAU = 0.5 * math.log(math.tau)
LOG_2 = math.log(2)

# The trapezoid rule for a mean under the standard normal distribution.
NODES = [step / 8 for step in range(-48, 49)]
WEIGHTS = [math.exp(-0.5 * node**2 - LOG_SQRT_TAU) / 8 for node in NODES]


_POINT = Formula(lambda mean, std, noise: mean + std * noise)
_LOG_DENSITY = built_on(
    lambda log: lambda x, mean, std: -HALF * square((x - mean) / std) - log(std) - like(x, LOG_SQRT_TAU), LOG
)
_ENTROPY = built_on(lambda log: lambda std: log(std) + like(std, LOG_SQRT_TAU + 0.5), LOG)
_LOG_SLOPE = built_on(lambda softplus: lambda x: TWO * (like(x, LOG_2) - fabs(x) - softplus(-TWO * fabs(x))), LOG1P_EXP)
_UNSQUASHED = built_on(lambda atanh: lambda action, edge: atanh(minimum(maximum(action, -edge), edge)), ATANH)


class _NormalSteps:
    def __init__(self, plan: PlanBuilder, mean: Buffer, std: Buffer, cost: int = 1) -> None:
        self.results = [new_like(plan, each) for each in evaluate(plan, mean.numel * cost, mean.dtype)]
        checks.floats(mean)
        checks.no_nan(plan, mean)
        self._plan = plan
        self.mean = mean
        self.std = checks.positive(plan, dense(plan, std, mean.dtype)).expand(mean.shape)

    def compute(self, formula: Formula, *inputs: Buffer) -> Buffer:
        return computed(self._plan, self.mean.dtype, formula.for_dtype(self.mean.dtype), *inputs)

    def draw(self, generator: GeneratorArgument | None, out: Buffer) -> None:
        draws = stream.Draws(stream.normals_for(self.mean), self.mean.dtype, self.mean.shape, generator)
        noise = draws.either_way(self._plan)
        apply(self._plan, out, _POINT.general, self.mean, self.std, noise)

    def checked(self, actions: Buffer) -> Buffer:
        checks.no_nan(self._plan, actions)
        return dense(self._plan, actions, self.mean.dtype)

    def finish_log_prob(self, points: Buffer, squashed: bool) -> Buffer:
        density = self.compute(_LOG_DENSITY, points, self.mean, self.std)
        return self.finish(self.compute(SUB, density, self.compute(_LOG_SLOPE, points)) if squashed else density)

    def finish(self, terms: Buffer) -> Buffer:
        """Sum each event's terms into the last result."""
        out = self.results[-1]
        reduce_rows(self._plan, out, rows.float_total, terms.reshape(out.numel, terms.numel // out.numel))
        return out


@compiled
def _is_squashed(action: Any) -> bool:
    return fabs(action) <= 1


def sample_normal(
    plan: PlanBuilder, mean: Data, std: Data, event_dims: int, rsample: bool, generator: GeneratorArgument | None
) -> Returned:
    normal = _NormalSteps(plan, mean, std)
    actions = normal.results[0]
    normal.draw(generator, actions)
    return actions, normal.finish_log_prob(actions, squashed=False)


def normal_log_prob(plan: PlanBuilder, mean: Data, std: Data, actions: Data, event_dims: int) -> Buffer:
    normal = _NormalSteps(plan, mean, std)
    return normal.finish_log_prob(normal.checked(actions), squashed=False)


def normal_entropy(plan: PlanBuilder, mean: Data, std: Data, event_dims: int) -> Buffer:
    normal = _NormalSteps(plan, mean, std)
    return normal.finish(normal.compute(_ENTROPY, normal.std))


def sample_tanh_normal(
    plan: PlanBuilder, mean: Data, std: Data, event_dims: int, rsample: bool, generator: GeneratorArgument | None
) -> Returned:
    normal = _NormalSteps(plan, mean, std)
    actions = normal.results[0]
    points = plan.scratch(mean.dtype, mean.shape)
    normal.draw(generator, points)
    apply(plan, actions, TANH.for_dtype(mean.dtype), points)
    return actions, normal.finish_log_prob(points, squashed=True)


def tanh_normal_log_prob(plan: PlanBuilder, mean: Data, std: Data, actions: Data, event_dims: int) -> Buffer:
    normal = _NormalSteps(plan, mean, std)
    actions = normal.checked(actions)
    edge = plan.operand(1 - torch.finfo(mean.dtype).eps, mean.dtype)
    require(plan, _is_squashed, actions)
    return normal.finish_log_prob(normal.compute(_UNSQUASHED, actions, edge), squashed=True)


def tanh_normal_entropy(plan: PlanBuilder, mean: Data, std: Data, event_dims: int) -> Buffer:
    normal = _NormalSteps(plan, mean, std, cost=len(NODES))
    means, stds = (dense(plan, each).reshape(mean.numel, 1) for each in (mean, normal.std))
    slopes = normal.compute(_LOG_SLOPE, normal.compute(_POINT, means, stds, plan.constant(NODES, mean.dtype)))
    expected = plan.scratch(mean.dtype, mean.shape)
    reduce_rows(plan, expected, rows.float_total, normal.compute(MUL, slopes, plan.constant(WEIGHTS, mean.dtype)))
    return normal.finish(normal.compute(ADD, normal.compute(_ENTROPY, normal.std), expected))


def parameter_samples(make: TensorMaker) -> list[Sample]:
    matrix = sample_matrix(make)
    return [sample(make(), make()), sample(matrix, make(matrix.shape[1]), event_dims=1), sample(make(), 0.5)]


def action_samples(make: TensorMaker) -> list[Sample]:
    return [sample(mean, std, make(*mean.shape), **options) for (mean, std), options in parameter_samples(make)]
