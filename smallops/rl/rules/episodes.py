"""The rule for `rl.episodes`."""

import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.program import Made
from smallops.dispatch.values import Buffer
from smallops.kernels import statistics
from smallops.ops.iteration import dense
from smallops.ops.routine import Data, evaluate, write
from smallops.rl.rules import checks


def track_episodes_(
    plan: PlanBuilder,
    returns: Buffer,
    lengths: Buffer,
    finished_returns: Buffer,
    finished_lengths: Buffer,
    episodes: Buffer,
    rewards: Data,
    terminated: Data,
    truncated: Data | None,
    mask: Data | None,
) -> Made:
    evaluate(plan, rewards.numel, checks.float_dtype(rewards))
    running = (returns, lengths)
    finished = (finished_returns, finished_lengths)
    window = finished_returns.numel
    for shape, (totals, steps) in ((rewards.shape, running), ((window,), finished)):
        checks.state(shape, torch.float64, totals)
        checks.state(shape, torch.int64, steps)
    checks.state((), torch.int64, episodes)
    step = dense(plan, rewards), checks.ended(plan, terminated, truncated), checks.kept(plan, mask, rewards.shape)
    write(plan, *running, *finished, episodes)
    count = plan.scratch(torch.int64, ())
    plan.run(statistics.track_episodes, count, running, finished, episodes, *step, rewards.numel, window)
    return plan.boxed(count)


def samples(make: TensorMaker) -> list[Sample]:
    state = [make(size, dtype=dtype) for size in (make.size, 4) for dtype in (torch.float64, torch.int64)]
    flags = [(make() > 0.8, None), (None, make() > 0.3)]
    return [sample(*state, torch.tensor(3), make(), make() > 0.8, truncated, mask) for truncated, mask in flags]
