"""The returns and lengths of episodes."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from smallops.dispatch.op import Accuracy
from smallops.ops.routine import Array, routine
from smallops.rl import checks
from smallops.rl.rules import episodes as rules
from smallops.rl.state import Stateful, environments, zeros


class EpisodeTracker(Stateful):
    """Adds up each environment's rewards and steps, and keeps those of the latest finished episodes.

    Args:
        envs: The number of environments, or None for one whose rewards are plain numbers.
        window: How many finished episodes to keep.
    """

    _never_negative = ("episodes", "running_lengths", "lengths")

    def __init__(self, envs: int | None = None, *, window: int = 100, device: torch.device | str | None = None) -> None:
        self._running, self._finished = (
            (zeros(shape, torch.float64, device), zeros(shape, torch.int64, device))
            for shape in (environments(envs), (checks.count(window=window),))
        )
        self._episodes = zeros((), torch.int64, device)

    def update(
        self, rewards: Array, terminated: Array, truncated: Array | None = None, *, mask: Array | None = None
    ) -> int:
        """Take in one step of each environment, and return how many episodes it ended. The flags are as in `gae`."""
        return track_episodes_(*self._running, *self._finished, self._episodes, rewards, terminated, truncated, mask)

    @property
    def episodes(self) -> int:
        """How many episodes have ever finished."""
        return int(self._episodes)

    @property
    def returns(self) -> Tensor:
        """The undiscounted returns of the latest episodes, oldest first."""
        return self._latest(self._finished[0])

    @property
    def lengths(self) -> Tensor:
        """The numbers of steps of the latest episodes, oldest first."""
        return self._latest(self._finished[1])

    def _latest(self, ring: Tensor) -> Tensor:
        return ring[: self.episodes].roll(-self.episodes % len(ring) if self.episodes > len(ring) else 0)

    def _state(self, saved: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
        names = ("running_returns", "running_lengths", "returns", "lengths", "episodes")
        return dict(zip(names, (*self._running, *self._finished, self._episodes), strict=True))


@routine(rules.track_episodes_, rules.samples, Accuracy.EXACT, ignores_grad=True)
def track_episodes_(
    returns: Tensor,
    lengths: Tensor,
    finished_returns: Tensor,
    finished_lengths: Tensor,
    episodes: Tensor,
    rewards: Array,
    terminated: Array,
    truncated: Array | None,
    mask: Array | None,
) -> int:
    """The routine behind `EpisodeTracker.update`. Finished episode n is stored at index `n % window`."""
    kept, ended = checks.step(returns, rewards, terminated, truncated, mask)
    ended = ended & kept
    window = len(finished_returns)
    count = int(ended.sum())
    indices = ((episodes + torch.arange(count, device=episodes.device)) % window)[-window:]
    for running, finished, gain in ((returns, finished_returns, rewards), (lengths, finished_lengths, kept)):
        totals = (running + gain.to(running)).where(kept, running)
        finished[indices] = totals[ended][-window:]
        running.copy_(totals.masked_fill(ended, 0))
    episodes += count
    return count
