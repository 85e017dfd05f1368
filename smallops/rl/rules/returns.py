"""Rules for `rl.returns`. They round as the definitions do, step by step."""

from collections.abc import Sequence
from typing import Any

import torch

from smallops.compiler.primitives import compiled, like
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, Number, UnsupportedError
from smallops.kernels import returns as kernels
from smallops.kernels.arithmetic import minimum
from smallops.ops.arithmetic import ADD, MUL
from smallops.ops.iteration import apply, computed, copy, dense, fill
from smallops.ops.routine import Data, alike, evaluate, new_like
from smallops.ops.transcendental import EXP
from smallops.rl.rules import checks

_COUNTED_STEPS = 16  # the definitions pay for each step of time, so only a wide rollout suits them


class _RolloutSteps:
    """A call's arrays with time first. `values` and `outs` are dense matrices, with a row for each step."""

    def __init__(
        self,
        plan: PlanBuilder,
        values: Sequence[Buffer | None],
        flags: tuple[Buffer, Buffer | None, Buffer | None],
        time_dim: int | None,
    ) -> None:
        given = [each for each in (*values, *flags) if each]
        alike(*given)
        self._plan = plan
        first = given[0]
        time = None if time_dim is None or not first.rank else time_dim % first.rank
        self._order = sorted(range(first.rank), key=lambda dim: dim != time)
        self.steps = 1 if time is None else first.shape[time]
        self.width = first.numel // max(self.steps, 1)
        smaller = {each: each.corner(2) for each in given}
        expected = evaluate(plan, min(self.steps, _COUNTED_STEPS) * self.width, checks.float_dtype(*values), smaller)

        self._results = [new_like(plan, each, first.shape) for each in expected]
        self.dtype = self._results[0].dtype
        self.terminated = self._matrix(flags[0])
        self._truncated, self._mask = (each and self._matrix(each) for each in flags[1:])
        self.values = [self._masked(each) if each else plan.operand(0, self.dtype) for each in values]
        direct = self._results[0].permute(self._order).is_dense
        self.outs = [each.reshape(self.steps, self.width) if direct else self.scratch() for each in self._results]

    def scratch(self, dtype: torch.dtype | None = None, extra_rows: int = 0) -> Buffer:
        return self._plan.scratch(dtype or self.dtype, (self.steps + extra_rows, self.width))

    def goes_on(self) -> Buffer:
        plan = self._plan
        flags = self.scratch(torch.bool)
        last = self.steps - 1
        apply(plan, flags, _neither, self.terminated, self._truncated or self.terminated)
        if self._mask and last:
            early = _rows(flags, 0, last)
            apply(plan, early, _all_three, early, _rows(self._mask, 0, last), _rows(self._mask, 1, last))
        fill(plan, _rows(flags, last, 1), False)
        return flags

    def accumulate(self, totals: Buffer, decay: Buffer, goes_on: Buffer) -> None:
        self._plan.run(kernels.accumulate, totals, decay, decay.rank > 0, goes_on, goes_on.numel, self.width)

    def finish(self) -> Any:
        for result, out in zip(self._results, self.outs, strict=True):
            if out.slot != result.slot:
                moved = result.permute(self._order)
                copy(self._plan, moved, out.reshape(*moved.shape))
        return tuple(self._results) if len(self._results) > 1 else self._results[0]

    def _matrix(self, array: Buffer, dtype: torch.dtype | None = None) -> Buffer:
        return dense(self._plan, array.permute(self._order), dtype).reshape(self.steps, self.width)

    def _masked(self, array: Buffer) -> Buffer:
        matrix = self._matrix(array, self.dtype)
        return computed(self._plan, self.dtype, _if_set, matrix, self._mask) if self._mask else matrix


def _rows(matrix: Buffer, start: int, count: int) -> Buffer:
    return matrix.view((count, matrix.shape[1]), matrix.strides, start * matrix.shape[1])


@compiled
def _neither(a: Any, b: Any) -> bool:
    return (a == 0) & (b == 0)


@compiled
def _all_three(a: Any, b: Any, c: Any) -> bool:
    return (a != 0) & (b != 0) & (c != 0)


@compiled
def _if_set(x: Any, flag: Any) -> Any:
    return x if flag != 0 else like(x, 0)


@compiled
def _target(reward: Any, next_value: Any, terminated: Any, gamma: float) -> Any:
    return reward + like(reward, gamma) * _if_set(next_value, terminated == 0)


@compiled
def _error(reward: Any, next_value: Any, terminated: Any, gamma: float, value: Any) -> Any:
    return _target(reward, next_value, terminated, gamma) - value


@compiled
def _target_at_end(reward: Any, next_value: Any, terminated: Any, gamma: float, goes_on: bool) -> Any:
    return _target(reward, _if_set(next_value, not goes_on), terminated, gamma)


@compiled
def _shared_target(reward: Any, next_value: Any, terminated: Any, gamma: float, goes_on: bool, lam: float) -> Any:
    return _target(reward, like(reward, 1 - lam) * next_value if goes_on else next_value, terminated, gamma)


@compiled
def _clipped_product(x: Any, ratio: Any, limit: Any) -> Any:
    return minimum(ratio, limit) * x


@compiled
def _vtrace_advantage(error: Any, ratio: Any, limit: Any, decay: Any, later: Any, goes_on: bool) -> Any:
    return _clipped_product(error + decay * _if_set(later, goes_on), ratio, limit)


def gae(
    plan: PlanBuilder,
    rewards: Data,
    values: Data,
    next_values: Data,
    terminated: Data,
    truncated: Data | None,
    gamma: Number,
    lam: Number,
    time_dim: int,
    mask: Data | None,
) -> Returned:
    rollout = _RolloutSteps(plan, (rewards, values, next_values), (terminated, truncated, mask), time_dim)
    rewards, values, next_values = rollout.values
    advantages, returns = rollout.outs
    discount = checks.fraction(plan, gamma)
    decay = computed(plan, rollout.dtype, MUL.general, discount, checks.fraction(plan, lam))
    apply(plan, advantages, _error, rewards, next_values, rollout.terminated, discount, values)
    rollout.accumulate(advantages, decay, rollout.goes_on())
    apply(plan, returns, ADD.general, advantages, values)
    return rollout.finish()


def td_targets(
    plan: PlanBuilder, rewards: Data, next_values: Data, terminated: Data, gamma: Number, mask: Data | None
) -> Returned:
    rollout = _RolloutSteps(plan, (rewards, next_values), (terminated, None, mask), None)
    apply(plan, rollout.outs[0], _target, *rollout.values, rollout.terminated, checks.fraction(plan, gamma))
    return rollout.finish()


def discounted_returns(
    plan: PlanBuilder,
    rewards: Data,
    next_values: Data | None,
    terminated: Data,
    truncated: Data | None,
    gamma: Number,
    time_dim: int,
    mask: Data | None,
) -> Returned:
    rollout = _RolloutSteps(plan, (rewards, next_values), (terminated, truncated, mask), time_dim)
    [returns] = rollout.outs
    goes_on = rollout.goes_on()
    apply(plan, returns, _target_at_end, *rollout.values, rollout.terminated, checks.fraction(plan, gamma), goes_on)
    rollout.accumulate(returns, plan.operand(gamma, rollout.dtype), goes_on)
    return rollout.finish()


def lambda_returns(
    plan: PlanBuilder,
    rewards: Data,
    next_values: Data,
    terminated: Data,
    truncated: Data | None,
    gamma: Number,
    lam: Number,
    time_dim: int,
    mask: Data | None,
) -> Returned:
    rollout = _RolloutSteps(plan, (rewards, next_values), (terminated, truncated, mask), time_dim)
    [returns] = rollout.outs
    goes_on = rollout.goes_on()
    discount, trace = checks.fraction(plan, gamma), checks.fraction(plan, lam)
    apply(plan, returns, _shared_target, *rollout.values, rollout.terminated, discount, goes_on, trace)
    rollout.accumulate(returns, computed(plan, rollout.dtype, MUL.general, discount, trace), goes_on)
    return rollout.finish()


def n_step_returns(
    plan: PlanBuilder,
    rewards: Data,
    next_values: Data,
    terminated: Data,
    truncated: Data | None,
    gamma: Number,
    n: int,
    time_dim: int,
    mask: Data | None,
) -> Returned:
    rollout = _RolloutSteps(plan, (rewards, next_values), (terminated, truncated, mask), time_dim)
    [returns] = rollout.outs
    times = min(n, rollout.steps) - 1
    if times * returns.numel > 1 << 26:
        raise UnsupportedError("the work is too long to hold the GIL for")
    apply(plan, returns, _target, *rollout.values, rollout.terminated, checks.fraction(plan, gamma))
    discount = plan.operand(gamma, rollout.dtype)
    goes_on = rollout.goes_on()
    plan.run(kernels.lengthen, returns, rollout.values[0], discount, goes_on, returns.numel, rollout.width, times)
    return rollout.finish()


def vtrace(
    plan: PlanBuilder,
    rewards: Data,
    values: Data,
    next_values: Data,
    log_ratios: Data,
    terminated: Data,
    truncated: Data | None,
    gamma: Number,
    lam: Number,
    max_rho: Number,
    max_c: Number,
    time_dim: int,
    mask: Data | None,
) -> Returned:
    rollout = _RolloutSteps(plan, (rewards, values, next_values, log_ratios), (terminated, truncated, mask), time_dim)
    rewards, values, next_values, log_ratios = rollout.values
    advantages, targets = rollout.outs
    dtype = rollout.dtype
    goes_on = rollout.goes_on()
    discount = checks.fraction(plan, gamma)
    decay = computed(plan, dtype, MUL.general, discount, checks.fraction(plan, lam))
    rho_limit, c_limit = checks.positive(plan, max_rho, dtype), checks.positive(plan, max_c, dtype)
    ratios = computed(plan, dtype, EXP.for_dtype(dtype), log_ratios)
    errors = computed(plan, dtype, _error, rewards, next_values, rollout.terminated, discount, values)

    padded = rollout.scratch(extra_rows=1)  # nothing goes on into the last row, so it is never used
    corrections, later = _rows(padded, 0, rollout.steps), _rows(padded, 1, rollout.steps)
    apply(plan, corrections, _clipped_product, errors, ratios, rho_limit)
    rollout.accumulate(corrections, computed(plan, dtype, _clipped_product, decay, ratios, c_limit), goes_on)
    apply(plan, advantages, _vtrace_advantage, errors, ratios, rho_limit, decay, later, goes_on)
    apply(plan, targets, ADD.general, values, corrections)
    return rollout.finish()


def _samples(make: TensorMaker, arrays: int, **options: object) -> list[Sample]:
    steps = min(make.size, _COUNTED_STEPS)

    def rollout(*shape: int) -> list[torch.Tensor]:
        return [*(make(*shape) for _ in range(arrays)), make(*shape) > 0.8, make(*shape) > 0.8]

    width = make.size // steps
    return [
        sample(*rollout(steps, width), gamma=0.9, **options),
        sample(*rollout(width, steps), gamma=0.9, time_dim=-1, mask=make(width, steps) > 0.2, **options),
    ]


def gae_samples(make: TensorMaker) -> list[Sample]:
    return _samples(make, 3, lam=0.8)


def td_samples(make: TensorMaker) -> list[Sample]:
    return [sample(make(), make(), make() > 0.8, gamma=0.9, mask=mask) for mask in (None, make() > 0.2)]


def discounted_samples(make: TensorMaker) -> list[Sample]:
    return [*_samples(make, 2), sample(make(), None, make() > 0.8, gamma=0.9)]


def lambda_samples(make: TensorMaker) -> list[Sample]:
    return _samples(make, 2, lam=0.8)


def n_step_samples(make: TensorMaker) -> list[Sample]:
    return _samples(make, 2, n=3)


def vtrace_samples(make: TensorMaker) -> list[Sample]:
    return _samples(make, 4, max_rho=1.5)
