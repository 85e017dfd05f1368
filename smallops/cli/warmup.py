"""`smallops warmup`: compile the kernels ahead of time, for an image or a cluster."""

import argparse
import itertools
import warnings
from collections.abc import Iterator

import torch

from smallops.cli import common
from smallops.cli.errors import CommandError
from smallops.compiler import code_cache
from smallops.dispatch.op import Op, Sample, sample
from smallops.ops import OPS
from smallops.patching.switch import accelerate
from smallops.tuning.crossover import pinned
from smallops.tuning.inputs import Maker, strided

_STEPS = 300  # enough for `accelerate` to record and plan


def add_parser(commands: common.Commands) -> None:
    parser = commands.add_parser("warmup", help="fill the cache of compiled kernels")
    common.add_selection(parser, "all")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    warnings.filterwarnings("ignore", "torch.searchsorted")  # about the strided calls
    console = common.new_console()
    folder = code_cache.cache_directory()
    cases = [(op, dtype) for op in common.selected_ops(options) for dtype in common.selected_dtypes(options, op)]
    if not cases:
        raise CommandError(common.NO_KERNELS)
    if not code_cache.is_writable():
        raise CommandError(f"cannot write to {folder}: set SMALLOPS_CACHE_DIR to a folder that can be")
    before = len(code_cache.cached_files())
    common.start(console, must_be_native=True)
    for op, dtype in common.with_progress(console, "Compiling", cases):
        for route in set(op.routes) - {"cuda"}:
            function = pinned(op, route)
            for call in _calls(op, dtype, size=1024 if route == "numpy" else 16):
                function.__smallops__.explain(*call)  # planning is what compiles
    if not options.ops:
        copy = pinned(OPS["copy_"], "numba")
        for pair in itertools.product(common.selected_dtypes(options, OPS["copy_"]), repeat=2):
            copy.__smallops__.explain(tuple(torch.ones(2, dtype=dtype) for dtype in pair), {})
        _train_a_little()
    total = len(code_cache.cached_files())
    console.print(f"Added {total - before} files to {folder}, which now has {total}.", markup=False)
    return 0


def _train_a_little() -> None:
    """Compile the native code of recordings and backward passes, which no single op uses."""
    network = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))
    with accelerate():
        for _ in range(_STEPS):
            torch.distributions.Categorical(logits=network(torch.ones(64, 4))).entropy().mean().backward()


def _calls(op: Op, dtype: torch.dtype, size: int) -> Iterator[Sample]:
    """Yield the op's samples, and the variations on them that need kernels of their own."""
    for args, kwargs in op.samples(Maker(size, dtype)):
        yield Sample(args, kwargs)
        yield strided(Sample(args, kwargs))
        if op.polymorphic:
            yield sample(*(arg[:1] if isinstance(arg, torch.Tensor) and arg.dim() else arg for arg in args), **kwargs)
            yield sample(*reversed(args), **kwargs)
