"""What `accelerate` leaves as written, although `fuse` would replay it."""

import operator

import pytest
import torch

import smallops
from tests.patching.support import DECLINED, Agent, X, heat

pytestmark = pytest.mark.native


class Varied(Agent):
    def forgetful(self, x):
        self.body[0].bias.grad = self.body(x).detach().sum(0).repeat(2)[:4]

    def differentiating(self, x):
        return torch.autograd.grad(self.body(x).sum(), self.body[0].bias)

    def learning(self, x):
        self.body(x).sum().backward()

    def gambling(self, x):
        return self.body(x) if torch.rand(()) < 2 else None

    def rare(self, x):
        return torch.add(x.detach(), 1).cosh().sinh()

    def large(self, x):
        return self.body(x.detach() * 2 + 1), x.repeat(100, 100).cosh()


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("forgetful", "side-effect", "assigns a gradient"),
        ("differentiating", "side-effect", "runs a backward pass"),
        ("learning", "side-effect", "runs a backward pass"),
        ("gambling", "side-effect", "draws random numbers"),
        ("rare", "no-gain", "has no kernels"),
        ("large", "no-gain", "is large"),
    ],
)
def test_a_method(name, code, words):
    agent = Varied()
    with smallops.accelerate():
        heat(lambda: operator.methodcaller(name, X)(agent))
    obstacle = DECLINED.pop(f"Varied.{name}")
    assert (obstacle.code, words in obstacle.reason) == (code, True)
