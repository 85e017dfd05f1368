"""Small MLPs at batch 1: acting with a policy, and learning from one sample at a time."""

import torch
from torch import nn
from torch.distributions import Categorical

import smallops


def policy():
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))


def actor(network):
    @torch.no_grad()
    def act(obs):
        distribution = Categorical(logits=network(obs))
        action = distribution.sample()
        return action, distribution.log_prob(action)

    return act


def classifier():
    return nn.Sequential(nn.Linear(784, 200), nn.Sigmoid(), nn.Linear(200, 10), nn.Sigmoid())


def learner(network, rate=0.1):
    optimizer = torch.optim.SGD(network.parameters(), lr=rate)

    def learn(image, target):
        optimizer.zero_grad()
        loss = (network(image) - target).square().sum()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return learn


if __name__ == "__main__":
    act, learn = smallops.fuse(actor(policy())), smallops.fuse(learner(classifier()))
    print(smallops.explain(act, torch.ones(1, 4)))
    image, target = torch.rand(1, 784), torch.eye(10)[3:4]
    losses = [learn(image, target) for _ in range(8)]
    assert losses[-1] < losses[0] / 2
    print("losses:", *(f"{loss:.3f}" for loss in losses))
