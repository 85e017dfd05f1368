"""`smallops.rl` and `smallops.optim` against torch and the RL libraries."""

import functools

import numpy as np
import torch
from torch import nn

from smallops import optim, rl
from smallops.tuning.timing import statement

from .races import _Races, peer

FIELDS = {"obs": ((4,), np.float32), "next_obs": ((4,), np.float32), "action": np.int64, "reward": np.float32}
FIELDS["terminated"] = bool
CALLS = {
    "add": "buffer.add(obs, obs, action, reward, done)",
    "add by name": "buffer.add(obs=obs, next_obs=obs, action=action, reward=reward, terminated=done)",
    "sample": "buffer.sample(256)",
}


def _bare_gae(values, next_values, rewards, ended, gamma, lam):
    """What a program would write for Numba, given flat float64 arrays with the terminal values already zeroed."""
    advantages, total = np.empty_like(rewards), 0.0
    for at in range(len(rewards) - 1, -1, -1):
        decay = 0.0 if ended[at] else gamma * lam
        total = advantages[at] = rewards[at] + gamma * next_values[at] - values[at] + decay * total
    return advantages


def gae():
    import numba

    r, v, nv = torch.randn(3, 128, 4).unbind()
    terminated, truncated = (torch.rand(2, 128, 4) < 0.02).unbind()
    done = terminated | truncated
    ours = "gae(r, v, nv, terminated, truncated, gamma=0.99, lam=0.95)"
    runners = {"smallops": statement(ours, gae=rl.gae, r=r, v=v, nv=nv, terminated=terminated, truncated=truncated)}
    flat = [each.T.flatten().double().numpy() for each in (v, nv, r)] + [done.T.flatten().numpy()]
    kernels = {"bare Numba": numba.njit(_bare_gae)}
    if tianshou := peer("tianshou.algorithm.algorithm_base"):
        kernels["Tianshou"] = tianshou._gae
    for name, kernel in kernels.items():
        runners[name] = statement(
            "gae(v, nv, r, d, 0.99, 0.95)", gae=kernel, **dict(zip(("v", "nv", "r", "d"), flat, strict=True))
        )
    if torchrl := peer("torchrl.objectives.value.functional"):
        arrays = [each.T.unsqueeze(-1).contiguous() for each in (v, nv, r, done, terminated)]
        runners["TorchRL"] = statement("gae(0.99, 0.95, *a)", gae=torchrl.vec_generalized_advantage_estimate, a=arrays)
    return runners


def categorical():
    names = {"logits": torch.randn(1, 4), "Categorical": torch.distributions.Categorical, "rl": rl}
    theirs = "d = Categorical(logits=logits, validate_args={}); d.log_prob(d.sample())"
    return {
        "smallops": statement("rl.sample_categorical(logits)", **names),
        "torch": statement(theirs.format(None), **names),
        "tuned torch": statement(theirs.format(False), **names),
    }


def _policy():
    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return model


def adam():
    makers = {
        "smallops": optim.Adam,
        "torch": torch.optim.Adam,
        "tuned torch": functools.partial(torch.optim.Adam, fused=True),
    }
    return {name: statement("o.step()", o=make(_policy().parameters())) for name, make in makers.items()}


def clipping(parameters):
    def runner(clip):
        model = _policy()
        listed = list(model.parameters())
        # A falling limit, so that every call scales the gradients.
        timed = statement(
            f"limit *= 0.9999; clip({parameters}, limit)", clip=clip, model=model, listed=listed, limit=1.0
        )

        def run(count):
            for parameter in listed:
                parameter.grad.normal_()
            return timed(count)

        return run

    return {"smallops": runner(optim.clip_grad_norm_), "torch": runner(nn.utils.clip_grad_norm_)}


def polyak(modules):
    target, source = _policy().requires_grad_(False), _policy().requires_grad_(False)
    names = {"a": list(target.parameters()), "b": list(source.parameters()), "target": target, "source": source}
    ours, theirs = ("target, source", "[*target.parameters()], [*source.parameters()]") if modules else ("a, b",) * 2
    return {
        "smallops": statement(f"update({ours}, 0.005)", update=rl.polyak_update_, **names),
        "torch": statement(f"update({theirs}, 0.005)", update=torch._foreach_lerp_, **names),
    }


def _step():
    """Return one transition of a vector environment with one member."""
    return {
        "obs": np.ones((1, 4), np.float32),
        "action": np.ones(1, np.int64),
        "reward": np.ones(1),
        "done": np.zeros(1, bool),
    }


def _filled(buffer):
    count = buffer.capacity // 100
    for _ in range(100):
        buffer.add(**{name: torch.randn(count, *buffer[name].shape[1:]).to(buffer[name].dtype) for name in FIELDS})
    return buffer


def uniform(capacity, call):
    ours = _filled(rl.ReplayBuffer(capacity, FIELDS))
    runners = {"smallops": statement(CALLS[call], buffer=ours, **_step())}
    if buffers := peer("stable_baselines3.common.buffers"):
        spaces = buffers.spaces.Box(-9, 9, (4,)), buffers.spaces.Discrete(2)
        theirs = buffers.ReplayBuffer(capacity, *spaces, device="cpu", handle_timeout_termination=False)
        theirs.full = True
        for name in ("observations", "next_observations", "actions", "rewards", "dones"):
            getattr(theirs, name)[:] = 1
        code = CALLS[call] if call == "sample" else "buffer.add(obs, obs, action, reward, done, infos)"
        runners["Stable-Baselines3"] = statement(code, buffer=theirs, infos=[{}], **_step())
    return runners


def prioritised(capacity, call):
    ours, priorities = _filled(rl.PrioritizedReplayBuffer(capacity, FIELDS)), np.random.default_rng(0).random(capacity)
    ours.update_priorities(np.arange(capacity), priorities)
    runners = {"smallops": statement(CALLS[call], buffer=ours, **_step())}
    if data := peer("tianshou.data"):
        theirs, obs = data.PrioritizedReplayBuffer(capacity, alpha=0.6, beta=0.4), np.ones(4, np.float32)
        batch = data.Batch(obs=obs, obs_next=obs, act=1, rew=1.0, terminated=False, truncated=False)
        theirs.add(batch)
        theirs._size = capacity  # a million calls of its `add` would take minutes
        for name in ("obs", "obs_next", "act", "rew"):
            getattr(theirs, name)[:] = 1
        theirs.update_weight(np.arange(capacity), priorities)
        runners["Tianshou"] = statement(
            CALLS[call] if call == "sample" else "buffer.add(batch)", buffer=theirs, batch=batch
        )
    return runners


CASES = {
    "GAE, 128x4": gae,
    "categorical sample and log-prob, 1x4": categorical,
    "Adam step": adam,
    "clip_grad_norm_, a list": functools.partial(clipping, "listed"),
    "clip_grad_norm_, parameters()": functools.partial(clipping, "model.parameters()"),
    "polyak, lists": functools.partial(polyak, False),
    "polyak, modules": functools.partial(polyak, True),
    **{
        f"{kind.__name__} replay {call}, {size:,}": functools.partial(kind, size, call)
        for kind in (uniform, prioritised)
        for call in CALLS
        for size in (100_000, 1_000_000)
    },
}
RIVALS = ["torch", "tuned torch", "bare Numba", "Stable-Baselines3", "Tianshou", "TorchRL"]


class RL(_Races, cases=CASES, rivals=RIVALS):
    def setup_cache(self):
        return self.measure()

    setup_cache.timeout = 1800
