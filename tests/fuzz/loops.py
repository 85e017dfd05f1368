"""Compares a fused loop over a fused function with torch, where that function is a random program.

python -m tests.fuzz.loops FIRST_SEED COUNT
"""

import collections
import random
import sys
import warnings

import pytest
import torch

import smallops
from smallops.graph import subgraphs
from tests.fuzz.fuzzer import as_function, call, compare
from tests.fuzz.programs import Program

TURNS = 6
# Each gives the arguments for all the turns, from one of the loop's own.
SOURCES = [
    lambda x: [x] * TURNS,
    lambda x: [x.clone()] * TURNS,
    lambda x: [torch.ones_like(x)] * TURNS,
    lambda x: [x.clone() for _ in range(TURNS)],
    lambda x: torch.stack([x] * TURNS).unbind(),
    lambda x: torch.stack([x] * TURNS, -1).unbind(-1),
]


def loop_over(inner, sources):
    def loop(*inputs):
        columns = [source(each) for source, each in zip(sources, inputs, strict=True)]
        return [result for turn in zip(*columns, strict=True) for result in inner(*turn)]

    return loop


def check(seed):
    """Return whether the loop's plan has a subroutine."""
    program = Program(seed)
    program.inputs = [each._replace(requires_grad=False) for each in program.inputs]
    inner, names = as_function(program)
    sources = random.Random(seed).choices(SOURCES, k=len(program.inputs))
    fused, plain = smallops.fuse(loop_over(smallops.fuse(inner), sources)), loop_over(inner, sources)
    for shift in (0, 0, 7, 20):
        seen, expected = (call(program, each, names * TURNS, shift) for each in (fused, plain))
        compare(seen, expected, f"{program}\nshifted by {shift}")
    return any(plan.recording and "\nskip(" in plan.recording.listing() for plan in fused.__smallops__.store.plans)


def fuzz(seeds):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        patch.setattr(subgraphs, "MAX_SHORT_LOOP", 0)
        try:
            return collections.Counter(map(check, seeds))
        finally:
            torch.set_default_dtype(torch.float32)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(fuzz(range(first, first + count)))
