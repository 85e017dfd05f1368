"""Compares single ops, `accelerate` and `fuse` with torch on random programs.

    python -m tests.fuzz.fuzzer FIRST_SEED COUNT [FUSE_ONE_IN]

Every input lies between canary elements, and so does every piece of a single op's scratch memory.
"""

import collections
import contextlib
import ctypes
import gc
import random
import sys
import textwrap
import warnings

import numpy as np
import pytest
import torch

import smallops
from smallops.dispatch import cache, function
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.values import Buffer
from smallops.native.abi.plan import ZERO_SLOT
from tests.fuzz.programs import TORCH, Program, Run, look

BATCH = 250  # programs for each time that `accelerate` is turned on
# Lines that take an input's values through Python or NumPy. What they find decides a draw, which is compared.
DETOURS = [
    "torch.rand(2) if {x}.flatten()[0] > 0 else None",
    "torch.rand(2) if {x}.flatten()[-1].item() > 0 else None",
    "torch.rand(2) if {x}.flatten().tolist()[0] > 0 else None",
    "torch.rand(2) if {x}.clone().numpy().max() > 0 else None",
    "torch.rand(2) if torch.from_numpy({x}.flatten().double().numpy() * 2)[0] > 0 else None",
    "torch.rand(2) if {x}.flatten()[{x}.flatten().double().argmax().item()] > 1 else None",
]
_CANARY, _CANARY_BYTES = 0xA5, 32
_damage = ctypes.c_int64()


def _lay_canary(memory):
    for at in range(_CANARY_BYTES):
        memory[at] = _CANARY


def _check_canary(memory, damage):
    for at in range(_CANARY_BYTES):
        damage[0] += memory[at] != _CANARY


@contextlib.contextmanager
def scratch_between_canaries():
    scratch, build = PlanBuilder.scratch, PlanBuilder.build
    damage = Buffer(torch.int64, (), (), ZERO_SLOT, ctypes.addressof(_damage))

    def guarded_scratch(plan, dtype, shape):
        if plan.call.op.inlined or plan.polymorphic:
            return scratch(plan, dtype, shape)
        before, buffer, _ = (
            scratch(plan, torch.uint8, (2, _CANARY_BYTES)),
            scratch(plan, dtype, shape),
            scratch(plan, torch.uint8, (_CANARY_BYTES,)),
        )
        for start in (_CANARY_BYTES, 2 * _CANARY_BYTES + buffer.numel * dtype.itemsize):
            plan.run(_lay_canary, canary := before.view((), (), start))
            vars(plan).setdefault("canaries", []).append(canary)
        return buffer

    def checking_build(plan, *args):
        for canary in vars(plan).get("canaries", ()):
            plan.run(_check_canary, canary, damage)
        return build(plan, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PlanBuilder, "scratch", guarded_scratch)
        patch.setattr(PlanBuilder, "build", checking_build)
        patch.setattr(function, "_PLANS_IN_BUDGET", 1 << 40)  # or ops would soon leave new signatures to torch
        patch.setattr(cache, "MAX_BYTES", 1 << 30)
        try:
            with smallops.thresholds.override(numba=1 << 15):  # which also discards the plans, before and after
                yield
        finally:
            torch.set_default_dtype(torch.float32)


def compare(seen, expected, where):
    assert not _damage.value, f"{where} wrote outside its scratch memory"
    for place, (((form, values), slack), ((expected_form, expected_values), _)) in enumerate(
        zip(seen, expected, strict=True)
    ):
        assert form == expected_form, f"{where}, at {place}: {form}, not {expected_form}"
        if values != expected_values:
            close = np.allclose(values, expected_values, 1e-5 * bool(slack), slack or 0, equal_nan=True)
            exact = form[1].is_floating_point or slack
            assert close and exact, f"{where}, at {place}: {values}, not {expected_values}"  # noqa: PT018


def run_lines(program, functions, form):
    program.begin()
    run = Run(functions)
    for source in program.inputs:
        run.add(source)
    for line in program.lines:
        run.step(getattr(line, form), line)
    return run.finish(program.slacks)


def as_function(program):
    """Return the lines that torch accepted, as a function of the inputs that returns some variables.

    Those that it does not return are open to the passes.
    """
    lines = [line for place, line in enumerate(program.lines) if place not in program.failed]
    inputs = [f"a{place}" for place in range(len(program.inputs))]
    names = [line.target for line in lines if line.target and "setitem" not in line.function]
    names = [name for name in names if all(line.function != f"del {name}" for line in lines)]
    names = random.Random(program.seed).choice([names, names[-1:], names[::-2]])
    body, choose = [line.method for line in lines], random.Random(program.seed + 1).choice
    for _ in range(choose([0, 0, 1, 2])):
        body.insert(choose(range(len(body) + 1)), choose(DETOURS).format(x=choose(["b0", "b1"])))
    body = ["b0, b1 = a0.detach(), a1.detach()", *body, f"return [{', '.join(f'{name}.detach()' for name in names)}]"]
    exec(
        f"def program({', '.join(inputs)}):\n" + textwrap.indent("\n".join(body), " "),
        scope := {"torch": torch, "f": TORCH},
    )
    return scope["program"], names


def call(program, function, names, shift):
    program.begin()
    memories, inputs = zip(*(source.make(shift) for source in program.inputs), strict=True)
    try:
        results = function(*inputs)
    except Exception as error:
        return [(look(type(error)), None)]
    slacks = [program.slacks.get(name) for name in (*names, *(f"a{place}" for place in range(len(inputs))))]
    looks = [(form[:-1], values) for form, values in map(look, results)]  # a new tensor's version may be lower
    seen = [(each, slack and 100 * slack) for each, slack in zip((*looks, *map(look, memories)), slacks, strict=True)]
    storages = [each.untyped_storage()._cdata for each in (*results, *memories)]
    return [*seen, (look([storages.index(each) for each in storages]), None), (look(torch.rand(())), None)]


def check_fused(program, counts):
    """The first call records, and the others replay on other values."""
    written, names = as_function(program)
    fused = smallops.fuse(written)
    for shift in (0, 0, 7, 20):
        compare(call(program, fused, names, shift), call(program, written, names, shift), f"fuse, shifted by {shift}")
    counts["fused", fused.__smallops__.store.plans[0].route if fused.__smallops__.store.plans else "torch"] += 1


def fuzz(seeds, fuse_one_in=1):
    """Yield what was run after each batch. A mismatch raises `AssertionError`, with the program."""
    counts = collections.Counter()
    with warnings.catch_warnings(), scratch_between_canaries():
        warnings.simplefilter("ignore")
        for start in range(0, len(seeds), BATCH):
            programs = [Program(seed) for seed in seeds[start : start + BATCH]]
            counting = smallops.profile() if start % (20 * BATCH) == 0 else contextlib.nullcontext()
            try:
                with counting as profile:
                    for program in programs:
                        compare(run_lines(program, smallops, "function"), program.expected, "single ops")
                    with smallops.accelerate():
                        for program in programs:
                            compare(run_lines(program, TORCH, "method"), program.expected, "accelerate")
                for program in programs:
                    if program.seed % fuse_one_in == 0:
                        check_fused(program, counts)
            except Exception as error:
                error.add_note(str(program))
                raise
            counts["programs"] += len(programs)
            counts.update(
                {("sampled calls", route): calls for route, calls in profile.routes.items()} if profile else {}
            )
            yield counts


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.set_threshold(100_000)  # or collections would keep walking the plans
    first, count, *fuse_one_in = map(int, sys.argv[1:])
    for counts in fuzz(range(first, first + count), *fuse_one_in):
        if counts["programs"] % (40 * BATCH) == 0 or counts["programs"] == count:
            print(dict(counts), flush=True)
