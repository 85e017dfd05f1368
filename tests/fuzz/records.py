"""Compares every op with torch on its record's samples, at random sizes and in random layouts, some of them spoiled.

`python -m tests.fuzz.records FIRST_SEED END_SEED [OP ...]`
"""

import collections
import random
import sys

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import smallops
from smallops.ops import OPS
from smallops.ops.functions import FUNCTIONS
from smallops.ops.routine import Routine
from smallops.tuning.inputs import Maker
from tests.support import check, is_taken_as_dense

# torch itself reads beyond operands of these that are too small, and may crash.
TRUSTING = ("aten.", "lstm")


def relaid(tensor, choose):
    """Return the same values with their dimensions in another order in memory, and perhaps with gaps."""
    order = choose.sample(range(tensor.dim()), tensor.dim())
    memory = tensor.new_zeros(*(tensor.shape[dim] for dim in order), choose.choice([1, 1, 2]))[..., 0]
    return memory.permute([order.index(dim) for dim in range(tensor.dim())]).copy_(tensor)


def spoiled(tensor, choose):
    if not tensor.dim() or choose.random() < 0.3:
        return tensor.to(choose.choice([torch.float32, torch.float64, torch.int64]))
    dim = choose.randrange(tensor.dim())
    return choose.choice(
        [tensor.narrow(dim, 0, 1), tensor.narrow(dim, 0, tensor.shape[dim] - 1), tensor[0], tensor[None]]
    )


def run_one(seed, names):
    choose = random.Random(seed)
    op = OPS[choose.choice(names)]
    make = Maker(
        choose.choice([2, 5, 9, 17, 40, 70, 150]), choose.choice(op.dtypes), torch.Generator().manual_seed(seed)
    )
    leaves, structure = tree_flatten(tuple(choose.choice(op.samples(make))))
    places = [place for place, each in enumerate(leaves) if isinstance(each, torch.Tensor)]
    for place in places:
        if choose.random() < 0.5 and not is_taken_as_dense(op.name, leaves[place]):
            leaves[place] = relaid(leaves[place], choose)
    if places and not op.name.startswith(TRUSTING) and choose.random() < 0.3:
        leaves[place] = spoiled(leaves[place := choose.choice(places)], choose)
    args, kwargs = tree_unflatten(leaves, structure)
    try:
        check(FUNCTIONS[op.name], *args, **kwargs, route=None)
    except AssertionError as error:
        shown = [(each.dtype, each.shape, each.stride()) if torch.is_tensor(each) else each for each in leaves]
        raise AssertionError(f"seed {seed}: {op.name} of {shown}") from error
    return smallops.explain(FUNCTIONS[op.name], *args, **kwargs).route


def fuzz(seeds, names=()):
    names = names or [name for name, op in OPS.items() if not isinstance(op, Routine)]
    return collections.Counter(run_one(seed, names) for seed in seeds)


if __name__ == "__main__":
    print(fuzz(range(*map(int, sys.argv[1:3])), sys.argv[3:]))
