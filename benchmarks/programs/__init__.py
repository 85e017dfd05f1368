"""Programs that know nothing of smallops. Each gives an iterator, every item of which is a step of training.

The steps are as many as take torch 10 to 30 s, or for the later hard programs 2 to 7 s.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import continuous, control, hard, idioms, libraries, sequences


class Program(NamedTuple):
    start: Callable
    steps: int
    needs: str = "torch"


_GYM, _SB3 = "gymnasium", "stable_baselines3"

# The headline is the mean of these.
TYPICAL = {
    "PPO": Program(control.ppo, 200, _GYM),
    "PPO with an LSTM": Program(control.recurrent_ppo, 30_000, _GYM),
    "DQN": Program(control.dqn, 70_000, _GYM),
    "actor-critic": Program(control.actor_critic, 80_000, _GYM),
    "REINFORCE": Program(control.reinforce, 80_000, _GYM),
    "DDPG": Program(continuous.ddpg, 10_000, _GYM),
    "SAC": Program(continuous.sac, 1_500, _GYM),
    "RNN cell": Program(sequences.rnn, 30_000),
    "GRU decoder with attention": Program(sequences.attention, 1_500),
    "Stable-Baselines3 PPO": Program(partial(libraries.stable_baselines, "PPO", 2048), 20, _SB3),
    "Stable-Baselines3 A2C": Program(partial(libraries.stable_baselines, "A2C", 1000), 36, _SB3),
    "Stable-Baselines3 DQN": Program(partial(libraries.stable_baselines, "DQN", 1000), 40, _SB3),
    "Stable-Baselines3 SAC": Program(partial(libraries.stable_baselines, "SAC", 100, "Pendulum-v1"), 14, _SB3),
}
HARD = {
    "RecurrentPPO": Program(libraries.recurrent_ppo, 12, "sb3_contrib"),
    "TorchRL PPO": Program(libraries.torchrl_ppo, 12, "torchrl"),
    "Tianshou DQN": Program(libraries.tianshou_dqn, 5_000, "tianshou"),
    "a sweep of short trials": Program(libraries.sweep, 18, _SB3),
    "new policies of 70 calls each": Program(hard.population, 1_500),
    "a forward that is mostly Python": Program(hard.mostly_python, 8_000),
    "random batch sizes": Program(hard.random_batches, 8_000),
    "a new batch size at each step": Program(hard.growing_batches, 3_000),
    "random sequence lengths": Program(hard.random_lengths, 800),
    "tiny operators with grad and a hook": Program(hard.hooked, 6_000),
    "a spiking net": Program(partial(idioms.repeated, idioms.spiking), 2_500),
    "a loop of autograd.grad": Program(partial(idioms.repeated, idioms.gradient_of_each_sample), 3_000),
    "a classifier fed by DataLoader": Program(idioms.fed_by_a_loader, 5_000),
    "wide MLP": Program(hard.wide, 60),
    "conv net": Program(hard.images, 200),
}
