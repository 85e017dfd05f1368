"""What a release's folder holds. Run by that release, `python tests/released/contents.py FOLDER` writes it."""

import pickle
import sys
from pathlib import Path

import torch

import smallops
from smallops import optim, rl, thresholds

FIELDS = {"x": torch.float32}

# How to make each object, and how to use it.
STATEFUL = {
    "moments": (rl.RunningMeanStd, lambda it: it.update(2.0)),
    "scaler": (lambda: rl.RewardScaler(gamma=0.5), lambda it: it.scale(2.0, False)),
    "episodes": (lambda: rl.EpisodeTracker(window=2), lambda it: it.update(2.0, True)),
    "rollout": (lambda: rl.RolloutBuffer(4, None, FIELDS), lambda it: it.add(2.0)),
    "replay": (lambda: rl.ReplayBuffer(3, FIELDS), lambda it: it.add(2.0)),
    "prioritised": (lambda: rl.PrioritizedReplayBuffer(3, FIELDS), lambda it: it.add(2.0)),
}


def used(name):
    make, use = STATEFUL[name]
    use(item := make())
    return item


def step(optimizer):
    [param] = optimizer.param_groups[0]["params"]
    param.grad = torch.tensor([0.5, -1.0])
    optimizer.step()
    return optimizer


def optimizers():
    kinds = optim.Adam, optim.AdamW, optim.RMSprop, lambda params: optim.SGD(params, momentum=0.9)
    return [step(kind([torch.ones(2, requires_grad=True)])) for kind in kinds]


def functions():
    return [smallops.mul, smallops.add_, smallops.functional.relu, smallops.linalg.vector_norm, rl.gae, optim.Adam]


def public_names():
    """Return every public function and class by its path."""
    owners = smallops, smallops.functional, smallops.linalg, optim, rl, thresholds
    found = {f"{owner.__name__}.{name}": getattr(owner, name) for owner in owners for name in owner.__all__}
    return {path: item for path, item in found.items() if callable(item)}


def module():
    layer = torch.nn.Linear(2, 1)
    layer.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
    return torch.nn.Sequential(layer, torch.nn.Tanh())


def save_under_accelerate(folder):
    """Save a plain model whose calls are being replayed."""
    model = module()
    with smallops.accelerate(), torch.no_grad():
        for _ in range(3000):
            model(torch.ones(2))
        with smallops.profile() as profile:
            model(torch.ones(2))
        assert any("Sequential.forward" in name and route == "numba" for name, route, _ in profile.calls), profile
        torch.save(model, folder / "accelerated_model.pt")
        (folder / "accelerated_model.pickle").write_bytes(pickle.dumps(model))


def first(x):
    return x[0]


def choose_thresholds():
    thresholds.set("mul", numba=123)
    thresholds.set("functional.linear", numba=4567, dtype=torch.float32)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from tests.released.contents import first as importable

    folder = Path(sys.argv[1])
    torch.save({name: used(name).state_dict() for name in STATEFUL}, folder / "state_dicts.pt")
    torch.save(torch.nn.Sequential(smallops.fuse(module(), strict=True)), folder / "fused_module.pt")
    objects = {"stateful": {name: used(name) for name in STATEFUL}, "optimizers": optimizers()}
    objects |= {"functions": functions(), "fused": smallops.fuse(torch.tanh), "kernel": smallops.kernel(importable)}
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))
    (folder / "names.pickle").write_bytes(pickle.dumps(public_names()))
    save_under_accelerate(folder)  # 457af29 recorded no models, so its folder has none
    choose_thresholds()
    thresholds.save(folder / "thresholds.toml")
