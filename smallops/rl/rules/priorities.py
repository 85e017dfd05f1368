"""Rules for `rl.priorities`."""

from collections.abc import Sequence

import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Sample, TensorMaker, sample
from smallops.dispatch.program import Returned
from smallops.dispatch.values import Buffer, GeneratorArgument, Number, UnsupportedError
from smallops.kernels import storage
from smallops.ops import stream
from smallops.ops.gathering import sample_indices
from smallops.ops.iteration import dense
from smallops.ops.routine import Data, evaluate, new_like, write
from smallops.rl.rules import checks, rings

MAX_PRIORITY = 1e290  # no sum of such priorities overflows


def _leaves(tree: Buffer, capacity: int = 1) -> int:
    checks.state((tree.numel,), torch.float64, tree)
    if tree.numel.bit_count() != 1 or tree.numel < 2 * capacity:
        raise UnsupportedError("the tree does not have a leaf for each row")
    return tree.numel // 2


def _in_miniature(tree: Buffer, rows: int) -> rings.Smaller:
    return {tree: tree.narrowed({0: 2 << rows.bit_length()})}


def append_ranked_(
    plan: PlanBuilder,
    fields: Sequence[Buffer],
    added: Buffer,
    tree: Buffer,
    greatest: Buffer,
    values: Sequence[Data],
    mask: Data | None,
) -> None:
    ring = rings.Fields(plan, fields)
    leaves = _leaves(tree, ring.capacity)
    count = ring.batch_size(values)
    checks.state((), torch.float64, greatest)
    ring.evaluate(count, _in_miniature(tree, count))
    rows = ring.put(added, values, mask)
    write(plan, tree, beside=[greatest])
    plan.run(storage.set_leaves, tree, leaves, rows, greatest, 0, count)


def draw_ranked(
    plan: PlanBuilder,
    fields: Sequence[Buffer],
    tree: Buffer,
    size: int,
    beta: Number,
    numpy: bool,
    generator: GeneratorArgument | None,
) -> Returned:
    ring = rings.Fields(plan, fields)
    leaves = _leaves(tree, ring.capacity)
    *expected, expected_rows, expected_weights = ring.evaluate(max(size, 0), _in_miniature(tree, 1))
    checks.positive(plan, tree.view((), (), 1))
    exponent = checks.fraction(plan, beta)
    shares = stream.Draws(stream.DOUBLES, torch.float64, (size,), generator).either_way(plan)
    rows, weights = new_like(plan, expected_rows), new_like(plan, expected_weights)
    plan.run(storage.find_rows, rows, shares, tree, leaves, size, ring.capacity)
    plan.run(storage.importance_weights, weights, tree.view((leaves,), (1,), leaves), rows, exponent, size)
    return *ring.take(expected, rows), rows, weights


def rank_(
    plan: PlanBuilder, tree: Buffer, greatest: Buffer, indices: Data, priorities: Data, alpha: Number, filled: Number
) -> None:
    leaves = _leaves(tree)
    count = indices.numel
    checks.state((), torch.float64, greatest)
    evaluate(plan, count, checks.float_dtype(priorities), _in_miniature(tree, 1), zeros=[indices])
    rows = dense(plan, indices, torch.int64)
    weights = plan.scratch(torch.float64, (count,))
    for limit in (filled, leaves):
        checks.in_range(plan, rows, plan.operand(limit, torch.int64))
    exponent = plan.operand(alpha, torch.float64)
    plan.check(storage.raise_priorities, weights, dense(plan, priorities), exponent, count, MAX_PRIORITY)
    write(plan, tree, greatest)
    plan.run(storage.set_leaves, tree, leaves, rows, weights, 1, count)
    plan.run(storage.raise_ceiling, greatest, weights, count)


def _tree(rows: int) -> torch.Tensor:
    """Return a tree in which each row has the weight 1."""
    level = (torch.arange(1 << (rows - 1).bit_length()) < rows).double()
    levels = [level]
    while len(level) > 1:
        levels.append(level := level.view(-1, 2).sum(1))
    return torch.cat([level * 0, *reversed(levels)])


def append_samples(make: TensorMaker) -> list[Sample]:
    return [
        sample(fields, added, _tree(len(fields[0])), torch.tensor(2.0).double(), values, mask)
        for (fields, added, values, mask, _), _ in rings.append_samples(make)
    ]


def draw_samples(make: TensorMaker) -> list[Sample]:
    return [sample(rings.sample_fields(make, 500), _tree(500), rings.sample_size(make), 0.4, False, None)]


def rank_samples(make: TensorMaker) -> list[Sample]:
    return [sample(_tree(500), torch.tensor(0.5).double(), sample_indices(make, 500, make.size), make(), 0.6, 500)]
