"""Trains random modules with and without `accelerate`, and compares what they give.

    python -m tests.fuzz.unmodified FIRST_SEED COUNT

All programs share one engine, so a plan that is taken for another graph's shows too.
"""

import collections
import dataclasses
import random
import sys
import types
import warnings

import torch
from torch.nn import functional

import smallops
from tests.fuzz.gradients import VALUES, Formula
from tests.patching.support import impatient

PROGRAM = """
class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, u, w, *numbers):
        ctx.numbers = numbers
        ctx.save_for_backward(x, u, w)
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        (x, u, w), (c, d, n), index = ctx.saved_tensors, ctx.numbers, torch.tensor([[0, 0, 2]] * 3)
        return gradient * {k}.tanh(), gradient, None, None, None, None

class Net(torch.nn.Module):
    def forward(self, given, d, n):
        x, c, u, w = given.x, given.c, self.u, self.w
        given.y = {inner} * u
        return Fields(x={g} + w, c=c * d)

def step(net, x, c, d, n):
    u, w, total = net.u, net.w, 0
    for turn in range(n + 1):
        made = net(given := Fields(x=x, c=c), d, n)
        y, other = given.y, {outer} * made.c
        total = total + (y * c).sum() + ({h} * other).mean()
        x = y.tanh() if turn % 2 else x
    if n % 2:
        net.zero_grad()
    slopes = torch.autograd.grad(total, [u, w][n % 2 :], retain_graph=True) if c < d else ()
    if c > 0:
        total.backward(inputs=[w], retain_graph=True)
    total.backward(retain_graph=n == 2)
    if n == 2:
        other.sum().backward()
    return total.detach(), slopes, u.grad.clone(), w.grad.clone(), torch.rand(())
"""


FIELDS = [
    types.SimpleNamespace,
    *(dataclasses.make_dataclass("Fields", ["x", "c", ("y", object, None)], slots=each) for each in (False, True)),
]


def run(seed):
    choose = random.Random(seed).choice
    depths = {"f": [1, 2, 3, 4], "g": [1, 2], "h": [1, 2, 3], "k": [1, 2, 3]}
    parts = {name: Formula(choose, choose(each))["x"] for name, each in depths.items()}
    parts["inner"] = choose(["{}", "{}", "Custom.apply({}, u, w, 0.5, 2.0, 1)"]).format(parts["f"])
    parts["outer"] = choose(["made.x", "made.x", "Custom.apply(made.x, u, w, c, d, n)"])
    text = PROGRAM.format(**parts)
    if any(kink in text for kink in ("clamp", "abs", "relu", "min", "max", "where", "masked", "hardtanh")):
        text = text.replace("y.tanh() if", "y.detach().clamp(-2, 2).mul(0) + x if")  # rounding could decide a kink

    def matrix():
        return torch.tensor([[choose(VALUES) for _ in range(3)] for _ in range(3)], dtype=torch.float64)

    exec(text, scope := {"torch": torch, "F": functional, "smallops": smallops, "index": torch.tensor([[0, 0, 2]] * 3)})
    scope["Fields"] = choose(FIELDS)
    net = scope["Net"]()
    net.u, net.w = torch.nn.Parameter(matrix()), torch.nn.Parameter(matrix())
    torch.default_generator.manual_seed(seed)
    calls = ((matrix(), choose(VALUES), choose(VALUES), choose([0, 1, 2, 3])) for _ in range(12))
    return text, [scope["step"](net, *args) for args in calls]


def fuzz(seeds):
    """Return how many calls of `forward` and how many backward passes took each route."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = {seed: run(seed)[1] for seed in seeds}
        with impatient(), smallops.profile() as profile:
            for seed in seeds:
                text, outcomes = run(seed)
                try:
                    torch.testing.assert_close(outcomes, expected[seed], rtol=1e-7, atol=1e-9)
                except AssertionError as error:
                    error.add_note(f"# seed {seed}\n{text}")
                    raise
    counts = collections.Counter()
    for (name, _, reason), calls in profile.calls.items():
        if name in ("backward", "Net.forward"):
            counts[name, "plan" in reason] += calls
    return counts


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:])
    print(dict(fuzz(range(first, first + count))))
