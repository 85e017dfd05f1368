"""What the workers of `test_workers.py` run. It is a module of its own, so that spawned processes can import it."""

import gymnasium
import numpy as np
import torch

import smallops


@smallops.fuse(strict=True)
def squashed(x):
    return (x * 2).tanh()


def work(x):
    """Return whether single ops, a fused function and `accelerate` were right and fast."""
    expected = torch.tanh(torch.mul(x, 2))
    with smallops.profile() as profile, smallops.accelerate():
        results = [each for _ in range(2) for each in (smallops.tanh(smallops.mul(x, 2)), squashed(x), (2 * x).tanh())]
    return all(torch.allclose(each, expected) for each in results) and profile.routes["numba"] >= 10


def work_on_shared(x):
    assert work(x)
    smallops.add_(x, 1)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return smallops.full((3,), float(index)), work(torch.ones(3))


class Checked(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation if work(torch.from_numpy(observation)) else np.full_like(observation, np.nan)


def make_environment():
    return Checked(gymnasium.make("CartPole-v1"))
