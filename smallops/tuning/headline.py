"""The headline benchmarks of `smallops bench`, each written for torch, NumPy and smallops."""

import random
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from smallops.native.runtime import pool
from smallops.ops.functions import FUNCTIONS
from smallops.tuning import bookkeeping
from smallops.tuning.timing import Runner, statement

Rivals = dict[str, Runner]  # by library


def _rivals(code: str, inputs: dict[str, object], **own_code: str) -> Rivals:
    """Return runners of a statement that uses `mul`. `own_code` gives a library other code, or "" to leave it out."""
    functions = {"torch": torch.mul, "numpy": np.multiply, "smallops": FUNCTIONS["mul"]}
    return {
        library: statement(
            own_code.get(library, code), mul=function, **{name: _copy(value, library) for name, value in inputs.items()}
        )
        for library, function in functions.items()
        if own_code.get(library, code)
    }


def _copy(value: Any, library: str) -> object:
    if isinstance(value, list):
        return [_copy(item, library) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    return value.clone().numpy() if library == "numpy" else value.clone()


def _five(names: str) -> dict[str, Any]:
    """Return a tensor of five elements for each letter."""
    return {name: torch.linspace(1, 2, 5) for name in names}


def kept_for_good() -> Rivals:
    """Return runners whose results never die, so that the time includes the page faults of ever new memory."""
    operands = _five("ab").values()
    kept = [FUNCTIONS["mul"](*operands) for _ in range(2 * pool.CAPACITY)]  # or a short run would reuse memory
    return _rivals("keep(mul(a, b))", {**_five("ab"), "keep": kept.append}, numpy="keep(a * b)")


def kept_then_dropped(count: int) -> Rivals:
    loops = _rivals(
        "[mul(a, b) for _ in items]", {**_five("ab"), "items": range(count)}, numpy="[a * b for _ in items]"
    )
    return {library: _per_item(runner, count) for library, runner in loops.items()}


def changing_length() -> Rivals:
    lengths = random.Random(0).sample(range(1, 2001), 2000)
    tensors = [torch.ones(length) for length in lengths]
    loops = _rivals("for a in tensors: mul(a, a)", {"tensors": tensors}, numpy="for a in tensors: a * a")
    return {library: _per_item(runner, len(lengths)) for library, runner in loops.items()}


def _per_item(runner: Runner, items: int) -> Runner:
    """Turn a runner of a whole loop into one whose repetition is a single item. It still runs whole loops."""

    def run(count: int) -> float:
        loops = -(-count // items)
        return runner(loops) * count / (loops * items)

    return run


def rl_bookkeeping() -> Rivals:
    """Return runners of one rollout's bookkeeping, having checked their results against torch's."""
    setups = {
        "torch": (torch, bookkeeping.rollout()),
        "numpy": (bookkeeping.NUMPY, bookkeeping.rollout(torch.Tensor.numpy)),
        "smallops": (SimpleNamespace(**FUNCTIONS), bookkeeping.rollout()),
    }
    expected = bookkeeping.keep_books(*setups["torch"])
    for setup in setups.values():
        for _ in range(2):  # the second time, plans are cached and results are reused
            results = [torch.as_tensor(result) for result in bookkeeping.keep_books(*setup)]
            torch.testing.assert_close(results, expected, check_dtype=False)
    return {
        library: statement("keep_books(xp, steps)", keep_books=bookkeeping.keep_books, xp=xp, steps=steps)
        for library, (xp, steps) in setups.items()
    }


CASES: dict[str, Callable[[], Rivals]] = {
    "mul(a, b)": lambda: _rivals("mul(a, b)", _five("ab"), numpy="a * b"),
    "mul(a, 2), against 2 * a": lambda: _rivals("2 * a", _five("a"), smallops="mul(a, 2)"),
    "mul(a, b, out=c)": lambda: _rivals("mul(a, b, out=c)", _five("abc")),
    "20,000 kept, then dropped": lambda: kept_then_dropped(20_000),
    "a new length, 1 to 2,000": changing_length,
    "handed to torch (grad)": lambda: _rivals(
        "mul(a, b)", {**_five("a"), "b": torch.ones(5, requires_grad=True)}, numpy=""
    ),
    "RL loop, 128 steps x 8": rl_bookkeeping,
    "every result kept for good": kept_for_good,
}
