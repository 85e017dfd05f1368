"""Hot methods that are given objects, or return them."""

import dataclasses
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import smallops
from smallops.dispatch import allowance
from tests.fusion.support import recordings
from tests.patching.support import DECLINED, Agent, X, both_ways, heat, if_native, impatient, replayed, warm


@dataclasses.dataclass
class Step:
    obs: torch.Tensor
    scale: float
    value: torch.Tensor | None = None


@dataclasses.dataclass(slots=True)
class SlottedStep:
    obs: torch.Tensor
    scale: float
    value: torch.Tensor | None = None


KINDS = [Step, SlottedStep, types.SimpleNamespace]


class Critic(Agent):
    def fill(self, step):
        step.value = torch.mul(self.body(step.obs), step.scale)
        return step

    def advance(self, step):
        return type(step)(obs=step.obs.tanh(), scale=step.scale / 2, value=self.body(step.obs))

    def compare(self, first, second):
        first.value = self.body(first.obs)
        return self.body(second.obs) + (1 if second.value is None else second.value)

    def outer(self, step):
        return self.inner(step) + self.fill(step).value

    def inner(self, step):
        value = self.body(step.obs).tanh() * 2
        print(end="")
        return value


def new_step(kind):
    return kind(obs=torch.randn(2, 4), scale=torch.rand(()).item(), value=None)


def with_a_surplus():
    allowance.spend(-4 * allowance.SURPLUS)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", ["fill", "advance"])
def test_each_call_may_have_a_new_object(kind, method):
    def make_call():
        critic = Critic()

        def call():
            step = new_step(kind)
            result = critic.fill(step) if method == "fill" else critic.advance(step)
            result.value.sum().backward()
            assert (type(result), result is step) == (kind, method == "fill")
            return result.obs, result.scale, result.value, critic.body[0].bias.grad.clone()

        return call

    both_ways(make_call, [f"Critic.{method}"])


@pytest.mark.parametrize("kind", KINDS)
def test_two_arguments_may_turn_out_to_be_one(kind):
    critic = Critic()
    with impatient():
        warm(call := lambda: critic.compare(new_step(kind), new_step(kind)))
        assert replayed(call) == if_native("Critic.compare")
        assert_close(critic.compare(step := new_step(kind), step), 2 * critic.body(step.obs))


@pytest.mark.parametrize("kind", KINDS)
def test_an_object_dies_when_it_is_dropped(kind):
    critic = Critic()
    gc.disable()
    try:
        with impatient():
            for _ in range(40):
                held = weakref.ref(critic.fill(new_step(kind)).obs)
                assert held() is None
    finally:
        gc.enable()


def test_a_subclass_or_a_new_property_is_noticed(monkeypatch):
    class Doubled(Step):
        scale = property(lambda _: 2.0, lambda *_: None)

    critic = Critic()
    expected = critic.body(X)
    with impatient():
        warm(lambda: critic.fill(Step(X, 1.0)))
        assert_close(critic.fill(Doubled(X, 1.0)).value, 2 * expected)
        monkeypatch.setattr(Step, "scale", property(lambda _: 3.0, lambda *_: None), raising=False)
        assert_close(critic.fill(Step(X, 1.0)).value, 3 * expected)


@pytest.mark.native
def test_they_wait_until_the_allowance_has_a_surplus():
    critic = Critic()
    with smallops.accelerate(), torch.no_grad():
        heat(call := lambda: critic.fill(new_step(Step)))
        assert replayed(call) == {"Sequential.forward"}
        with_a_surplus()
        warm(call, 4000)
        assert replayed(call) == {"Critic.fill"}


@pytest.mark.native
def test_an_obstacle_rules_out_the_methods_that_led_to_it():
    critic = Critic()
    with smallops.accelerate(), torch.no_grad():
        with_a_surplus()
        warm(call := lambda: critic.outer(new_step(Step)), 2000)
        with recordings() as made:
            assert replayed(call) == {"Sequential.forward", "Critic.fill"}
    assert not made
    assert DECLINED["Critic.outer"].code == "compiled-call"
    assert "Critic.inner" not in DECLINED


def test_a_tensordict():
    tensordict = pytest.importorskip("tensordict")
    modules = pytest.importorskip("tensordict.nn")

    def make_call():
        torch.manual_seed(0)
        first = modules.TensorDictModule(nn.Sequential(nn.Linear(4, 3), nn.Tanh()), ["obs"], [("inner", "hidden")])
        policy = modules.TensorDictSequential(
            first, modules.TensorDictModule(nn.Linear(3, 1), [("inner", "hidden")], ["value"])
        )

        def call():
            data = tensordict.TensorDict({"obs": torch.randn(2, 4)}, [2])
            assert policy(data) is data
            assert data["inner"].batch_size == (2,)
            return data.to_dict()

        return call

    both_ways(make_call, ["TensorDictSequential.forward"])


def test_a_tianshou_batch():
    data = pytest.importorskip("tianshou.data")

    class Policy(Agent):
        def forward(self, batch):
            logits = self.body(torch.as_tensor(batch.obs))
            return data.Batch(logits=logits, act=logits.argmax(1), state=None)

    def make_call():
        policy, random = Policy(), np.random.default_rng(0)
        return lambda: dict(policy(data.Batch(obs=random.random((2, 4), np.float32), info={})).items())

    both_ways(make_call, ["Policy.forward"])
