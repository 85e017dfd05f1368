"""torch's optimizers and distributions, and the nets of RL libraries, as they come."""

import copy
import inspect

import numpy as np
import pytest
import torch
from torch import distributions as d
from torch import nn

from smallops.graph.lowering.transaction import Transaction
from tests.fusion.support import agree, randoms

OPTIMIZERS = [
    each for each in vars(torch.optim).values() if inspect.isclass(each) and each is not torch.optim.Optimizer
]


@pytest.mark.parametrize("kind", [each for each in OPTIMIZERS if each.__name__ not in ("LBFGS", "SparseAdam")])
@pytest.mark.parametrize("decays", [False, True])
def test_an_optimizer(kind, decays):
    def make():
        net = nn.Linear(3, 2, bias=kind.__name__ != "Muon").double()
        options = {"weight_decay": 0.1} if decays and "weight_decay" in inspect.signature(kind).parameters else {}
        optimizer = kind(net.parameters(), lr=0.01, **options)

        def step(x):
            optimizer.zero_grad()
            net(x.double()).square().sum().backward()
            optimizer.step()

        def between():
            optimizer.param_groups[0]["lr"] *= 0.9 if decays else 1
            return net.state_dict(), optimizer.state_dict()

        return step, between

    agree(make, randoms((4, 3), count=14), replays=4)


DISTRIBUTIONS = {
    "Bernoulli": lambda a, b: d.Bernoulli(logits=a),
    "Beta": lambda a, b: d.Beta(a.exp(), b),
    "Binomial": lambda a, b: d.Binomial(5, logits=a),
    "Categorical": lambda a, b: d.Categorical(a.softmax(-1)),
    "Cauchy": d.Cauchy,
    "Chi2": lambda a, b: d.Chi2(b),
    "Dirichlet": lambda a, b: d.Dirichlet(b),
    "Exponential": lambda a, b: d.Exponential(b),
    "Gamma": lambda a, b: d.Gamma(a.exp(), b),
    "Geometric": lambda a, b: d.Geometric(logits=a),
    "Gumbel": d.Gumbel,
    "HalfNormal": lambda a, b: d.HalfNormal(b),
    "Independent": lambda a, b: d.Independent(d.Normal(a, b), 1),
    "Kumaraswamy": lambda a, b: d.Kumaraswamy(a.exp(), b),
    "Laplace": d.Laplace,
    "LogNormal": d.LogNormal,
    "LowRank": lambda a, b: d.LowRankMultivariateNormal(a, a[:, None], b),
    "Mixture": lambda a, b: d.MixtureSameFamily(d.Categorical(logits=a), d.Normal(a, b)),
    "Multinomial": lambda a, b: d.Multinomial(4, logits=a),
    "MultivariateNormal": lambda a, b: d.MultivariateNormal(a, torch.diag(b)),
    "MultivariateNormal by its factor": lambda a, b: d.MultivariateNormal(a, scale_tril=torch.diag_embed(b)),
    "NegativeBinomial": lambda a, b: d.NegativeBinomial(b, logits=a),
    "Normal": d.Normal,
    "OneHotCategorical": lambda a, b: d.OneHotCategoricalStraightThrough(logits=a),
    "Pareto": lambda a, b: d.Pareto(b, a.exp() + 2),
    "Poisson": lambda a, b: d.Poisson(b),
    "RelaxedBernoulli": lambda a, b: d.RelaxedBernoulli(b[0], logits=a),
    "RelaxedOneHotCategorical": lambda a, b: d.RelaxedOneHotCategorical(b[0], logits=a),
    "StudentT": lambda a, b: d.StudentT(b + 2, a, b),
    "Tanh": lambda a, b: d.TransformedDistribution(d.Normal(a, b / 4), [d.TanhTransform(1), d.AffineTransform(0, 2)]),
    "Uniform": lambda a, b: d.Uniform(a, a + b),
    "Weibull": lambda a, b: d.Weibull(a.exp(), b),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution(name, monkeypatch):
    monkeypatch.setattr(Transaction, "admit", lambda _: None)  # beside pytest's threads, some would run as written

    def make():
        weight = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
        results = []

        def act(x):
            mean, log_scale = (weight * x).tanh()
            distribution = DISTRIBUTIONS[name](mean, log_scale.exp())
            sample = distribution.rsample() if distribution.has_rsample else distribution.sample()
            results.append(distribution.log_prob(sample).sum() + sample.sum())
            return sample

        return act, lambda: torch.autograd.grad(results.pop(), weight)

    agree(make, randoms((3,)))


def with_gradients(net, call):
    """Return what `agree` needs, for a function of a net that gives tensors."""
    net = copy.deepcopy(net)
    results = []

    def function(*args):
        results.append(call(net, *args))
        return results[-1]

    def gradients():
        loss = sum(each.sum() for each in results.pop() if each.requires_grad)
        return torch.autograd.grad(loss, [each for each in net.parameters() if each.requires_grad], allow_unused=True)

    return function, gradients


class TestStableBaselines:
    @staticmethod
    def policy(algorithm, environment, **options):
        return getattr(pytest.importorskip("stable_baselines3"), algorithm)("MlpPolicy", environment, **options).policy

    @pytest.mark.parametrize(("environment", "width"), [("CartPole-v1", 4), ("Pendulum-v1", 3)])
    def test_ppo(self, environment, width):
        policy = self.policy("PPO", environment)
        agree(lambda: with_gradients(policy, lambda net, obs: net(obs)), randoms((2, width)))
        actions = torch.as_tensor(policy.predict(np.ones((2, width)))[0])
        agree(lambda: with_gradients(policy, lambda net, obs: net.evaluate_actions(obs, actions)), randoms((2, width)))

    def test_sac(self):
        policy = self.policy("SAC", "Pendulum-v1", buffer_size=1, policy_kwargs={"net_arch": [8]})
        agree(lambda: with_gradients(policy.actor, lambda net, obs: net.action_log_prob(obs)), randoms((2, 3)))
        agree(lambda: with_gradients(policy.critic, lambda net, *args: net(*args)), randoms((2, 3), (2, 1)))

    @pytest.mark.parametrize(
        ("algorithm", "environment", "width"),
        [("PPO", "CartPole-v1", 4), ("DQN", "CartPole-v1", 4), ("SAC", "Pendulum-v1", 3), ("TD3", "Pendulum-v1", 3)],
    )
    def test_predict(self, algorithm, environment, width):
        policy = self.policy(algorithm, environment, policy_kwargs={"net_arch": [8]})
        agree(lambda: policy.predict, lambda: [[np.random.randn(width).astype(np.float32)] for _ in range(6)])


def test_torchrl():
    net = pytest.importorskip("torchrl.modules").MLP(3, 2, num_cells=[8, 8])
    agree(lambda: with_gradients(net, lambda net, x: [net(x)]), randoms((2, 3)))


def test_tianshou():
    common = pytest.importorskip("tianshou.utils.net.common")
    continuous = pytest.importorskip("tianshou.utils.net.continuous")
    net = common.Net(state_shape=3, action_shape=2, hidden_sizes=[8])
    actor = continuous.ContinuousActorProbabilistic(preprocess_net=net, action_shape=2)

    def observations():
        return [[np.random.randn(2, 3)] for _ in range(6)]

    agree(lambda: with_gradients(net, lambda net, obs: net(obs)[:1]), observations)
    agree(lambda: with_gradients(actor, lambda net, obs: net(obs)[0]), observations)
