"""Planning and recording that nobody asked for come out of one account."""

import pytest
import torch
from torch import nn

import smallops
from smallops.dispatch import allowance
from tests.fusion.support import recordings
from tests.patching.support import Agent, X, heat, reasons, replayed, warm

pytestmark = pytest.mark.native


def test_ever_new_shapes_are_left_to_torch_until_plans_have_paid():
    with smallops.accelerate():
        for rows in range(1, 1000):
            X[0].expand(rows, 4).sum(1)
        with smallops.profile() as profile:
            X[0].expand(1000, 4).sum(1)
        assert profile.routes == {"torch": 1}
        warm(lambda: X[0].expand(1, 4).sum(1), 2000)
        with smallops.profile() as profile:
            X[0].expand(1000, 4).sum(1)
        assert profile.routes == {"numba": 1}


def test_modules_that_are_each_of_a_new_form_are_not_each_recorded():
    with smallops.accelerate(), torch.no_grad(), recordings() as made:
        for width in range(1, 150):
            net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))
            warm(lambda net=net: net(X), 70)
    assert 2 <= len(made) < 60


def test_nothing_is_recorded_or_planned_without_it():
    agent = Agent()
    with smallops.accelerate():
        allowance.spend(2 * allowance.balance())
        with recordings() as made, smallops.profile() as profile:
            heat(lambda: agent(X).sum().backward())
        assert not made
        assert reasons(profile, "backward") == {"its graph has not come often enough yet"}
        allowance.reset()
        heat(lambda: agent(X))
        assert replayed(lambda: agent(X)) == {"Agent.forward"}


class Long(Agent):
    def counting(self, x):
        return self.body(x) * sum([each % 7 for each in range(5000)])

    def forward(self, x):
        for _ in range(300):
            x = torch.tanh(x)
        return x


def test_a_method_that_is_mostly_python_waits_for_a_surplus():
    agent = Long()
    with smallops.accelerate():
        before = allowance.balance()
        heat(lambda: agent.counting(X))
        assert before - allowance.balance() < 50_000_000
        assert replayed(lambda: agent.counting(X)) == {"Sequential.forward"}
        allowance.spend(-4 * allowance.SURPLUS)
        heat(lambda: agent.counting(X))
        assert replayed(lambda: agent.counting(X)) == {"Long.counting"}


def test_a_long_method_waits_until_it_can_be_paid_for():
    agent = Long()
    with smallops.accelerate():
        allowance.spend(allowance.balance() - 10_000_000)
        with recordings() as made:
            warm(lambda: agent(X), 60)
        assert (len(made), replayed(lambda: agent(X))) == (1, set())
        warm(lambda: agent(X), 2500)
        assert replayed(lambda: agent(X)) == {"Long.forward"}


class Critic(Agent):
    def step(self, x):
        self.forward(x).sum().backward()


def test_a_method_that_names_backward_costs_no_recording():
    critic = Critic()
    with smallops.accelerate(), smallops.profile() as profile:
        warm(lambda: critic.step(X), 400)
    assert not reasons(profile, "Critic.step")
    assert any("one plan" in each for each in reasons(profile, "Critic.forward"))


def test_a_method_with_ever_other_sizes_waits_for_a_plan_that_serves_them_all():
    agent, batches = Agent(), [torch.ones(10 + turn * 7 % 31, 4) for turn in range(400)]
    with smallops.accelerate():
        allowance.spend(allowance.balance() + 1_000_000_000)
        for each in batches:
            agent(each)
        allowance.reset()
        for each in batches:
            agent(each)
        assert replayed(lambda: agent(torch.ones(77, 4))) == {"Agent.forward"}
