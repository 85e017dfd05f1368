"""Ordinary Python that has no effects is no obstacle, however it is spelled."""

import argparse
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import inspect
import itertools
import json
import logging
import math
import numbers
import operator
import os
import random
import re
import statistics
import typing
import warnings

import numba
import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.utils import _pytree as pytree

import smallops
from tests.fusion.support import check


@dataclasses.dataclass
class Config:
    scale: float = 2.0
    sizes: list = dataclasses.field(default_factory=lambda: [1, 2])


class Side(enum.Enum):
    LEFT, RIGHT = 1, 2


class Options(dict):
    __getattr__ = dict.__getitem__


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 2)


CONFIG, FLAGS, OPTIONS, TABLE = Config(), argparse.Namespace(scale=2.0), Options(scale=3.0), np.arange(4.0)
LAYER, LAYERS, HOOKED = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), nn.Tanh()
INNER = smallops.fuse(nn.Sequential(nn.Tanh()))
VARIABLE, ROOT = contextvars.ContextVar("variable", default=1), numba.njit(lambda n: math.sqrt(n))
SQUASHED = nn.utils.parametrize.register_parametrization(nn.Linear(4, 4), "weight", nn.Tanh())
HOOKED.register_forward_hook(lambda _, __, output: output * 2)


@functools.singledispatch
def dispatched(_):
    raise TypeError


dispatched.register(torch.Tensor, torch.neg)


@contextlib.contextmanager
def evaluating(module):
    was_training = module.training
    module.eval()
    try:
        yield
    finally:
        module.train(was_training)


def imports(x):
    from math import pi

    import torch.nn.functional

    return torch.nn.functional.relu(x) * pi


def local_class(x):
    class Scaled:
        scale: typing.ClassVar[int] = 2

        def value(self) -> torch.Tensor | None:
            return x * self.scale

    return Scaled().value()


def blocks(x):
    token = VARIABLE.set(2)
    with (
        evaluating(LAYER),
        contextlib.ExitStack(),
        torch.autocast("cpu", enabled=False),
        torch.profiler.record_function("block"),
    ):
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"), torch.device("cpu"):
            warnings.warn("unheard", stacklevel=1)
        result = x * LAYER.training + VARIABLE.get()
    VARIABLE.reset(token)
    return result


def generators(x):
    def parts():
        given = yield 1
        yield from [given, 2]

    next(each := parts())
    return x * each.send(3) * sum(each)


def containers(x):
    lists = collections.defaultdict(list)
    lists["x"].append(x)
    return lists["x"][0] * collections.Counter("aab")["a"] + collections.namedtuple("Pair", "a b")(x, 2).a


IDIOMS = {
    **{each.__name__: each for each in (imports, local_class, blocks, generators, containers, dispatched)},
    "dataclasses": lambda x: x * dataclasses.asdict(dataclasses.replace(CONFIG, scale=3))["scale"] * Config().scale,
    "copies": lambda x: x * copy.copy(CONFIG).scale * copy.deepcopy(CONFIG).sizes[1],
    "enums": lambda x: x * Side(2).value * Side["LEFT"].value * len(Side) * {Side.LEFT: 2}[Side.LEFT],
    "settings": lambda x: x * vars(FLAGS)["scale"] * ("scale" in FLAGS) * OPTIONS.scale * len(os.getenv("UNSET", "ab")),
    "quiet logging": lambda x: logging.getLogger(__name__).debug("%s", x) or x + 1,
    "NumPy": lambda x: x * float(np.prod(x.shape) * np.clip(3, 0, 2) * np.linalg.norm(TABLE) * TABLE[1:].mean()),
    "Numba": lambda x: x * ROOT(2.0),
    "text": lambda x: x * len(re.compile("a").sub("bb", f"a{CONFIG}")) * json.loads(json.dumps({"a": 2}))["a"],
    "operator": lambda x: operator.methodcaller("relu")(x) * max([CONFIG], key=operator.attrgetter("scale")).scale,
    "itertools": lambda x: functools.reduce(operator.add, itertools.chain([x], map(torch.relu, [x]))),
    "statistics": lambda x: x * statistics.mean(CONFIG.sizes) * random.Random(0).random(),
    "types": lambda x: x * isinstance(CONFIG.sizes, typing.Sequence) * isinstance(CONFIG.scale, numbers.Number),
    "inspection": lambda x: x * len(inspect.signature(LAYER.forward).parameters) * len(dir(CONFIG)) * len(locals()),
    "torch's settings": lambda x: x * torch.get_num_threads() + torch.cuda.is_available() + torch.jit.is_tracing(),
    "modules made now": lambda x: nn.ReLU()(LAYERS[1:][0](x)),
    "hooks": HOOKED,
    "parametrizations": SQUASHED,
    "functional_call": lambda x: torch.func.functional_call(LAYER, {"weight": torch.ones(4, 4)}, (x,)),
    "a fused module": lambda x: INNER(x) * INNER.training,
    "torch.compiler.disable": torch.compiler.disable(lambda x: LAYER(x)),
    "autograd.Function": Doubling.apply,
    "pytrees": lambda x: pytree.tree_map(torch.relu, {"x": [x]}),
    "kl_divergence": lambda x: distributions.kl_divergence(
        distributions.Normal(x, 1.0), distributions.Normal(0.0, 2.0)
    ),
    "stars": lambda x: torch.add(*(x for _ in range(2))).view(*x.shape),
}


@pytest.mark.parametrize("name", IDIOMS)
@pytest.mark.parametrize("accelerated", [False, True])
@torch.no_grad()
def test_it_is_replayed(name, accelerated):
    with smallops.accelerate(record=False) if accelerated else contextlib.nullcontext():
        check(IDIOMS[name], torch.linspace(-1, 1, 12).view(3, 4))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:smallops")
def test_a_lazy_module():
    fused, x = smallops.fuse(layer := nn.LazyLinear(2)), torch.ones(3)
    results = [fused(x) for _ in range(4)]
    torch.testing.assert_close(results, [layer(x)] * 4)
