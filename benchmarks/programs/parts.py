"""What several of the programs use."""

import itertools

from torch import nn


def environment(name="CartPole-v1"):
    import gymnasium

    env = gymnasium.make(name)
    env.action_space.seed(0)
    return env, env.reset(seed=0)[0]


def mlp(*widths, activation=nn.Tanh):
    layers = [each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
