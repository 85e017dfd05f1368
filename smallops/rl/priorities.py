"""Prioritised replay, on the sum tree that `kernels.storage` describes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from smallops.ops.routine import Array, routine
from smallops.rl import checks, rings
from smallops.rl.buffers import Ring
from smallops.rl.rules import priorities as rules
from smallops.rl.rules.priorities import MAX_PRIORITY
from smallops.rl.state import lazy_zeros, padded, zeros


class PrioritizedReplayBuffer(Ring):
    """Like `ReplayBuffer`, but it draws a transition in proportion to `priority ** alpha` (Schaul et al., 2016).

    A new transition gets the highest priority so far. One whose priority is zero is never drawn.
    """

    _never_negative = ("added", "weights", "greatest_weight")

    def __init__(
        self,
        capacity: int,
        fields: Mapping[str, object],
        *,
        alpha: float = 0.6,
        numpy: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        self._alpha = checks.fraction(alpha=alpha)
        super().__init__((checks.count(capacity=capacity),), fields, numpy, device)
        self._tree = lazy_zeros((2 * self._leaf_count,), torch.float64, self._added.device)
        self._greatest = zeros((), torch.float64, device).fill_(1)

    def add(self, /, *values: Array, mask: Array | None = None, **named: Array) -> None:
        """As `ReplayBuffer.add`."""
        try:
            values = self._ordered(values, named) if named else values
            append_ranked_(self._fields, self._added, self._tree, self._greatest, values, mask)
        except (TypeError, ValueError) as error:
            self._name_field(error)
            raise

    def sample(
        self, size: int, *, beta: float = 0.4, generator: Generator | None = None
    ) -> tuple[dict[str, Array], Array, Array]:
        """Draw `size` transitions with replacement. Return their fields, indices and importance weights.

        A weight is `probability ** -beta`, scaled so that the greatest in the batch is 1.
        """
        *fields, indices, weights = draw_ranked(self._fields, self._tree, size, beta, self._numpy, generator)
        return dict(zip(self._names, fields, strict=True)), indices, weights

    def update_priorities(self, indices: Array, priorities: Array) -> None:
        """Give sampled transitions new priorities, such as their absolute TD errors. Of repeats, the last counts."""
        rank_(self._tree, self._greatest, indices, priorities, self._alpha, len(self))

    def clear(self) -> None:
        super().clear()
        self._tree.zero_()
        self._greatest.fill_(1)

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        super().load_state_dict(state)
        self._tree[self._leaf_count + len(self) :] = 0
        self._sum_up()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tree": self._state(None)["weights"].clone()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._tree = padded(self._tree, 2 * self._leaf_count, start=self._leaf_count)
        self._sum_up()

    @property
    def _leaf_count(self) -> int:
        return 1 << (self.capacity - 1).bit_length()

    def _sum_up(self) -> None:
        width = self._leaf_count
        while width := width // 2:
            self._tree[width : 2 * width] = self._tree[2 * width : 4 * width].view(-1, 2).sum(1)

    def _state(self, saved: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
        leaves = self._tree[self._leaf_count :][: self._filled(saved)]
        return {**super()._state(saved), "weights": leaves, "greatest_weight": self._greatest}


def _set_leaves_(tree: Tensor, rows: Tensor, weights: Tensor) -> None:
    """Give some distinct rows new weights, and update the sums above them."""
    nodes = rows + len(tree) // 2
    unversioned = tree.data  # so that the changes count as one, whatever the depth
    unversioned[nodes] = weights
    for _ in range(len(tree).bit_length() - 2):
        nodes = nodes // 2
        unversioned[nodes] = unversioned[2 * nodes] + unversioned[2 * nodes + 1]
    torch.autograd.graph.increment_version(tree)


@routine(rules.append_ranked_, rules.append_samples, ignores_grad=True)
def append_ranked_(
    fields: Sequence[Tensor], added: Tensor, tree: Tensor, greatest: Tensor, values: Sequence[Array], mask: Array | None
) -> None:
    """The routine behind `PrioritizedReplayBuffer.add`."""
    _set_leaves_(tree, rings.put_rows(fields, added, values, mask), greatest)


@routine(rules.draw_ranked, rules.draw_samples)
def draw_ranked(
    fields: Sequence[Tensor], tree: Tensor, size: int, beta: float, numpy: bool, generator: Generator | None
) -> tuple[Array, ...]:
    """The routine behind `PrioritizedReplayBuffer.sample`."""
    size = checks.count(size=size)
    beta = checks.fraction(beta=beta)
    if not tree[1] > 0:
        raise ValueError("the buffer is empty, or every priority is zero")
    shares = torch.rand(size, dtype=tree.dtype, device=tree.device, generator=generator) * tree[1]
    nodes = torch.ones(size, dtype=torch.int64, device=tree.device)
    for _ in range(len(tree).bit_length() - 2):
        left = tree[2 * nodes]
        right = tree[2 * nodes + 1]
        turn = (shares >= left) & (right > 0)
        nodes = 2 * nodes + turn
        shares = shares - left * turn
    rows = (nodes - len(tree) // 2).clamp(max=len(fields[0]) - 1)
    weights = (tree[nodes].min() / tree[nodes]).pow(beta).to(torch.get_default_dtype())
    extras = [each.numpy(force=True) if numpy else each for each in (rows, weights)]
    return *rings.rows_of(fields, rows, numpy), *extras


@routine(rules.rank_, rules.rank_samples, ignores_grad=True)
def rank_(tree: Tensor, greatest: Tensor, indices: Array, priorities: Array, alpha: float, filled: float) -> None:
    """The routine behind `PrioritizedReplayBuffer.update_priorities`."""
    checks.same_shape(indices=indices, priorities=priorities)
    integral = not (indices.is_floating_point() or indices.dtype == torch.bool) or not indices.numel()
    indices = indices.long()
    if not (integral and ((indices >= 0) & (indices < filled)).all()):
        raise ValueError(f"indices must be integers below {filled}, the length of the buffer, and not negative")
    priorities = priorities.to(tree).flatten()
    if not ((priorities >= 0) & (priorities <= MAX_PRIORITY)).all():
        raise ValueError(f"priorities must be from 0 to {MAX_PRIORITY}, and not NaN")
    weights = priorities.pow(alpha).where(priorities > 0, 0)
    rows, inverse = indices.to(tree.device).flatten().unique(return_inverse=True)
    last = torch.zeros_like(rows).scatter_reduce(0, inverse, torch.arange(len(inverse), device=tree.device), "amax")
    _set_leaves_(tree, rows, weights[last])
    greatest.copy_(torch.cat([weights, greatest[None]]).max())
