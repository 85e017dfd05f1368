"""Compares `fuse` with torch on random programs that are called with ever new numbers of rows.

python -m tests.fuzz.sizes FIRST_SEED COUNT
"""

import functools
import random
import sys

import torch
from torch.nn import functional

import smallops
from tests.fuzz.support import tally

# Each makes a new `y`, mostly of four columns. {n} is a number that may follow the size.
LINES = [
    *(
        "y @ w",
        "y.tanh()",
        "y + y.mean(0)",
        "y / torch.cat([y, w]).var(0).add(1)",
        "y * {n}",
        "y / ({n} + 99)",
        "y.softmax(0)",
        "y.cumsum(0)",
    ),
    *(
        "torch.cat([y, x])",
        "y[1:]",
        "y[:-1]",
        "y[:{n}]",
        "y[-{n}:]",
        "y[::2]",
        "y + y[{n}]",
        "y.flip(0)",
        "y.repeat(2, 1)",
    ),
    *(
        "(y @ y.T).softmax(1) @ y",
        "y.T.reshape(-1, 4)",
        "y.view(len(y), 2, 2).transpose(1, 2).flatten(1)",
        "y.chunk(3)[-1]",
    ),
    *("y + torch.arange(len(y))[:, None]", "y if {n} > 9 else -y", "y + torch.rand(len(y), 1)", "y.split(8)[0]"),
    *(
        "y.sum(0).expand({n}, 4)",
        "y.topk(3, 0).values",
        "y.squeeze(0)",
        "y + F.mse_loss(y, y.detach() * 2)",
        "y.roll({n}, 0)",
    ),
    *(
        "F.pad(y, (0, 0, 1, {n}))",
        "y + (y @ y.T).tril().sum(1, True)",
        "y.unflatten(0, (-1, 2)).sum(1)",
        "y.narrow(0, 2, 3)",
    ),
]
NUMBERS = [
    "3",
    "len(y)",
    "len(x)",
    "(y.shape[0] - 2)",
    "(x.numel() // 4)",
    "(len(y) // 2)",
    "min(len(x), 20)",
    "(len(x) % 3)",
]


def outcome(function, weight, rows, seed):
    torch.manual_seed(seed)
    try:
        y = function(torch.randn(rows, 4, dtype=torch.float64))
        return y, torch.autograd.grad(y.sin().sum(), weight), torch.rand(())
    except (RuntimeError, IndexError, ValueError) as error:
        return len(type(error).__name__)


def check(seed):
    """Return how many plans were worked out from other sizes."""
    chance = random.Random(seed)
    lines = [line.format(n=chance.choice(NUMBERS)) for line in chance.choices(LINES, k=chance.randint(1, 3))]
    text = "\n    ".join(["def program(x):", "y = x @ w", *(f"y = {line}" for line in lines), "return y * 2"])
    weight = torch.linspace(-1, 1, 16, dtype=torch.float64).view(4, 4).requires_grad_()
    exec(text, scope := {"torch": torch, "F": functional, "w": weight})
    fused = smallops.fuse(scope["program"], strict=True)
    low, step = chance.choice([(2, 1), (4, 2), (6, 6), (22, 1)])
    sizes = [*chance.sample(range(low, low + 6 * step, step), 4), *chance.sample(range(40), 6)]
    for call, rows in enumerate(sizes):
        try:
            outcomes = [outcome(each, weight, rows, call) for each in (fused, scope["program"])]
            torch.testing.assert_close(*outcomes, rtol=1e-7, atol=1e-7, equal_nan=True)
        except (AssertionError, TypeError) as error:
            error.add_note(f"# seed {seed}, call {call} of {sizes}\n{text}")
            raise
    return sum(each.origin is not None for each in fused.__smallops__.store.plans)


fuzz = functools.partial(tally, check)


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:])
    print("Programs by their number of derived plans:", dict(sorted(fuzz(range(first, first + count)).items())))
