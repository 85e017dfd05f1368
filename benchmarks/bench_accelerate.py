"""Unmodified programs under `accelerate`, against default torch and against torch with its own speed-ups on."""

import contextlib
import functools
import time

import torch
from torch import nn
from torch.distributions import Distribution

import smallops
from smallops.tuning.timing import statement

from .races import QUICK, _Races, peer


@contextlib.contextmanager
def _without_validation():
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(True)


SETTINGS = {"smallops": smallops.accelerate, "torch": contextlib.nullcontext, "tuned torch": _without_validation}


def _each_way(make_runner):
    """`make_runner` takes the optimizer's options, since tuned torch also has `fused=True`."""

    def within(setting, runner, count):
        with setting():
            return runner(count)

    return {
        rival: functools.partial(within, setting, make_runner({"fused": True} if rival == "tuned torch" else {}))
        for rival, setting in SETTINGS.items()
    }


def _agent(name, options):
    options = {"eps": 1e-5, **options} if name == "PPO" else options  # its default, which other options would replace
    return getattr(peer("stable_baselines3"), name)(
        "MlpPolicy", "CartPole-v1", seed=0, device="cpu", policy_kwargs={"optimizer_kwargs": options}
    )


def learning(name, steps):
    """A new agent with the library's default settings, from its construction on."""

    def make_runner(options):
        def run(count):
            start = time.perf_counter()
            for _ in range(count):
                _agent(name, options).learn(200 if QUICK else steps)
            return time.perf_counter() - start

        return run

    return _each_way(make_runner)


def predicting():
    def make_runner(options):
        agent = _agent("PPO", options)
        env = agent.get_env()

        def play():
            obs = env.reset()
            for _ in range(100):
                obs, *_ = env.step(agent.predict(obs)[0])

        return statement("play()", play=play)

    return _each_way(make_runner)


def training(make_network, shape):
    """Supervised steps, in which there is little to gain."""

    def make_runner(options):
        network, x, y = make_network(), torch.randn(shape), torch.randint(10, shape[:1])
        optimizer = torch.optim.Adam(network.parameters(), 1e-6, **options)

        def step():
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x), y).backward()
            optimizer.step()

        return statement("step()", step=step)

    return _each_way(make_runner)


def _wide():
    return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))


def _convolutional():
    layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(1568, 10)
    return nn.Sequential(*layers)


def operators_with_grad():
    """The worst case: every call is seen, and handed to torch."""

    def make_runner(_):
        weight = torch.full((16,), 0.5, requires_grad=True)

        def unrolled():
            state = weight
            for _ in range(50):
                state = (state * weight + weight).tanh()
            state.sum().backward()

        return statement("unrolled()", unrolled=unrolled)

    return _each_way(make_runner)


CASES = {
    "2 * a": lambda: _each_way(lambda _: statement("2 * a", a=torch.ones(5))),
    "training an MLP, batch 512": functools.partial(training, _wide, (512, 784)),
    "training a conv net, batch 64": functools.partial(training, _convolutional, (64, 3, 32, 32)),
    "tiny operators, all with grad": operators_with_grad,
}
for _case in CASES.values():
    _case.rounds = 61  # a step takes a whole turn, and the differences are small
if peer("stable_baselines3"):
    CASES["Stable-Baselines3 predict"] = predicting
    for _name, _steps in (("PPO", 4096), ("DQN", 5000)):
        CASES[f"Stable-Baselines3 {_name}"] = functools.partial(learning, _name, _steps)
        CASES[f"Stable-Baselines3 {_name}"].rounds = 5


class Accelerate(_Races, cases=CASES, rivals=["torch", "tuned torch"]):
    def setup_cache(self):
        return self.measure()

    setup_cache.timeout = 3600
