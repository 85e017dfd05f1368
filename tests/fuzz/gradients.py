"""Compares fused backward passes with eager ones, on random formulas whose numbers change from call to call.

    python -m tests.fuzz.gradients FIRST_SEED COUNT

Values come from a few round ones, so that ties, zeros and numbers that equal a constant all occur.
"""

import functools
import random
import sys
import textwrap

import torch
from torch.nn import functional

import smallops
from tests.fusion.support import recordings
from tests.fuzz.support import tally

VALUES = [-1.0, 0.0, 0.25, 0.5, 1.0, 2.0, 3.0]
NUMBERS = ["c", "c", "d", "n", "(1 - c)", "(c * d)", "max(c, d)", "(n + 1)", "0.5", "2"]
# {x} and {y} are matrices, and {n} is a number. These are exact, or nearly so, and have kinks.
KINKED = [
    *("({x} + {n})", "({n} - {x})", "({x} * {n})", "({n} * {x})", "({x} - {y})", "({x} * {y})", "(-{x})", "{x}.T"),
    *("{x}.clamp({n}, {n})", "{x}.clamp(min={n})", "{x}.clamp_max({n})", "{x}.abs()", "{x}.relu()"),
    *("torch.minimum({x}, {y})", "torch.where({x} > {n}, {y}, {n})", "{x}.masked_fill({y} <= {n}, {n})"),
    *("torch.add({x}, {y}, alpha={n})", "torch.addcmul({x}, {y}, {y}, value={n})", "torch.lerp({x}, {y}, {n})"),
    *("({x} + 0).mul_({n})", "({x} + 0).sub_({n})", "({x} + 0).clamp_(max={n})", "({x} * torch.tensor({n}))"),
    *("F.leaky_relu({x}, {n})", "F.hardtanh({x})", "({x} + {y}.amax(0))", "({x} @ {y})", "({x} + {y}[1])"),
    *("{x}.gather(1, index)", "torch.cat([{x}[1:], {y}[:1]])", "({x} * {y}.detach())", "smallops.mul({x}, {n})"),
    "({x} + torch.full_like({y}, {n}))",
]
# Only smooth ones come after these, since a last bit could otherwise decide the side of a kink.
SMOOTH = [
    *("{x}.tanh()", "{x}.sigmoid()", "{x}.softmax(1)", "{x}.log_softmax(0)", "({x} / (abs({n}) + 1))", "({x} * {n})"),
    *("({n} / ({x}.square() + 1))", "({x}.square() + 1).pow({n} / 4)", "F.silu({x})", "F.softplus({x})", "F.gelu({x})"),
    *("F.layer_norm({x}, (3,), eps=0.5)", "({x} + F.mse_loss({x}, {y}))", "({x} * {y}.mean())", "F.linear({x}, {y})"),
    *("({x} + F.smooth_l1_loss({x}, {y}))", "({x} + {y}.logsumexp(1))", "F.dropout({x}, 0.5)", "F.elu({x})"),
]


class Formula:
    def __init__(self, choose, depth):
        self._choose, self._depth = choose, depth

    def __getitem__(self, placeholder):
        if placeholder == "n":
            return self._choose(NUMBERS)
        depth = self._depth if placeholder == "x" else self._choose(range(self._depth + 1))
        if not depth:
            return self._choose(["u", "w", "w", "x"])
        return self._choose(SMOOTH if depth > 2 else KINKED).format_map(Formula(self._choose, depth - 1))


# Where the backward pass is, and what is around the formula {f}. Only `step` is fused, and `call` is what is compared.
FORMS = [
    """
    def step(x, c, d, n):
        u.grad = None
        loss = ({f} * x).sum() + (u * w).sum()
        loss.backward()
        return loss.detach()
    call = lambda step, *args: step(*args)
    """,
    """
    def step(x, c, d, n):
        return (y := {f} * u), (y * w).sum(0), {g} + w
    def call(step, x, *numbers):
        first, second, third = step(x, *numbers)
        (step(x.T.contiguous(), *numbers)[0].sum() + second.square().sum()).backward(retain_graph=True)
        (first * third).sum().backward()
        return first, second, third
    """,
    """
    def step(x, c, d, n):
        return {f} * u + w * x
    def call(step, x, *numbers):
        y = step(x.requires_grad_(), *numbers)
        [slope] = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), [u, w])
    """,
    """
    def step(array, c, d, n):
        x = torch.from_numpy(array)
        y = {f} * u * (x.max().item() + 1)
        log.append(y.sum() if x[0, 0] > 0.3 else (y * {g}).mean())
        return y.detach().numpy(), x[n % 3].tolist()
    def call(step, x, *numbers):
        result = step(x.numpy(), *numbers)
        log.pop().backward()
        return result
    """,
    """
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, c, d, n):
            ctx.numbers = c, d, n
            ctx.save_for_backward(x)
            return {g} + x
        @staticmethod
        def backward(ctx, gradient):
            (x,), (c, d, n) = ctx.saved_tensors, ctx.numbers
            return gradient * {f}, None, None, None
    def step(x, *numbers):
        (loss := (Custom.apply(x * u, *numbers) * w).sum()).backward()
        return loss.detach()
    call = lambda step, *args: step(*args)
    """,
    """
    def step(x, c, d, n):
        slopes = torch.func.grad(lambda u, x: ({f} * u + x).square().sum())
        return torch.vmap(slopes, (None, 0), randomness="same")(u, torch.stack([x, x.T])) * w
    call = lambda step, x, *_: step(x, 0.5, 2.0, 1).sum().backward()
    """,
    """
    def step(x, c, d, n):
        y = {f} * u
        y[x[0] > 0] = ({g} + w)[x[0] > 0] * c
        (loss := y[:, x[1] < 3].square().sum()).backward()
        return loss.detach(), (x[0] > 0).nonzero()
    call = lambda step, *args: step(*args)
    """,
]


def check(seed):
    """Return how many of a program's calls were replays."""
    choose = random.Random(seed).choice
    formulas = {name: Formula(choose, choose(depths))["x"] for name, depths in (("f", [1, 2, 3, 4]), ("g", [1, 2]))}
    text = textwrap.dedent(FORMS[seed % len(FORMS)]).format(**formulas)

    def matrix():
        return torch.tensor([[choose(VALUES) for _ in range(3)] for _ in range(3)], dtype=torch.float64)

    weights, scopes = (matrix(), matrix()), []
    for _ in range(2):
        u, w = (each.clone().requires_grad_() for each in weights)
        scopes.append({"torch": torch, "F": functional, "smallops": smallops, "u": u, "w": w, "log": []})
        scopes[-1]["index"] = torch.tensor([[0, 0, 2]] * 3)
        exec(text, scopes[-1])
    steps = smallops.fuse(scopes[0]["step"], strict=True), scopes[1]["step"]
    replays = 0
    for call in range(9):
        args, outcomes = (matrix(), choose(VALUES), choose(VALUES), choose([0, 1, 2, 3])), []
        for step, scope in zip(steps, scopes, strict=True):
            torch.default_generator.manual_seed(call)
            with recordings() as made:
                result = scope["call"](step, args[0].clone(), *args[1:])
            outcomes.append((result, scope["u"].grad, scope["w"].grad, torch.rand(())))
            replays += step is steps[0] and not made
        try:
            torch.testing.assert_close(*outcomes, rtol=1e-7, atol=1e-9)
        except AssertionError as error:
            error.add_note(f"# seed {seed}, call {call} with {args[1:]}\n{text}")
            raise
    return replays


fuzz = functools.partial(tally, check)


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:])
    print("Programs by their number of replays:", dict(sorted(fuzz(range(first, first + count)).items())))
