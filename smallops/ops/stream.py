"""Steps that draw from torch's random stream: natively where that gives the same bits, and else by torch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from smallops.compiler.structs import native_type
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.checking import state_of
from smallops.dispatch.packing import PackedOperands
from smallops.dispatch.program import Held, Made, Objects, RunTime, Step
from smallops.dispatch.values import Buffer, GeneratorArgument, UnsupportedError
from smallops.native import startup
from smallops.native.abi import generators, raw
from smallops.native.abi.plan import ZERO_SLOT, Slot
from smallops.native.abi.probe import DTYPES, TORCH_DTYPES
from smallops.native.abi.search import ProbeError
from smallops.native.runtime import draws

MAX_BOUND = 1 << 24  # of native integers, in either direction. For a far greater range, torch takes two words.


class Kind(NamedTuple):
    """A kind of draw.

    Attributes:
        natively, by_torch: A filler from `draws`, and the function of torch's that fills a tensor likewise.
        trial_count: How many values each of the trials compares.
        trial_parameter: The number that both are given in the trials, if they take one.
    """

    natively: draws.Filler
    by_torch: Callable[..., object]
    trial_count: int = 700
    trial_parameter: float | None = None


def _permute(out: torch.Tensor, generator: torch.Generator) -> object:
    return torch.randperm(len(out), generator=generator, out=out)


SINGLES = Kind(draws.singles, torch.Tensor.uniform_)
DOUBLES = Kind(draws.doubles, torch.Tensor.uniform_)
FEW_NORMALS = Kind(draws.normals_in_pairs, torch.Tensor.normal_, draws.BLOCK - 1)
SINGLE_NORMALS = Kind(draws.single_normals, torch.Tensor.normal_, 30_001)  # another rounding may change only a few
DOUBLE_NORMALS = Kind(draws.double_normals, torch.Tensor.normal_)
EXPONENTIALS = Kind(draws.exponentials, torch.Tensor.exponential_, trial_parameter=0.3)
COINS = Kind(draws.coins, torch.Tensor.bernoulli_, trial_parameter=0.3)
INTEGERS = Kind(draws.integers, torch.Tensor.random_, trial_parameter=MAX_BOUND - 3)
PERMUTATION = Kind(draws.permutation, _permute)


def uniforms_for(like: Buffer) -> Kind:
    return SINGLES if like.dtype == torch.float32 else DOUBLES


def normals_for(like: Buffer) -> Kind:
    if like.numel < draws.BLOCK:
        return FEW_NORMALS
    return SINGLE_NORMALS if like.dtype == torch.float32 else DOUBLE_NORMALS


class Draws(NamedTuple):
    """Values to be drawn. Each method adds the steps, which must be the plan's first effect, and returns the values."""

    kind: Kind
    dtype: torch.dtype
    shape: tuple[int, ...]
    generator: GeneratorArgument | None
    parameter: Buffer | None = None

    def either_way(self, plan: PlanBuilder) -> Buffer:
        return self.natively(plan) if is_native(self.kind, self.dtype) else self.by_torch(plan)

    def by_torch(self, plan: PlanBuilder) -> Buffer:
        fill = self.kind.by_torch
        values = plan.new(self.dtype, self.shape)
        given: list[Buffer | Made] = [values, *([plan.boxed(self.parameter)] if self.parameter else [])]
        plan.begin_effects()
        if self.generator:
            plan.call_python(lambda source, *arguments: fill(*arguments, generator=source), self.generator, *given)
        else:
            plan.call_python(fill, *given)
        return values

    def natively(self, plan: PlanBuilder) -> Buffer:
        """Draw in native code, or else leave the whole call to torch."""
        if not is_native(self.kind, self.dtype):
            raise UnsupportedError("this torch draws such values in another way, or its generator was not found")
        source: Held | RunTime = Held(torch.default_generator)
        methods = _methods_of(torch.default_generator)
        if self.generator:
            methods = _methods()
            source = RunTime(plan.make(draws.point_at, Objects((self.generator,))).slot, native_type(int))
        values = plan.scratch(self.dtype, self.shape)
        plan.may_decline = True
        plan.begin_effects()
        kernel = draws.draw_kernel(self.kind.natively)
        plan.run(kernel, source, methods, values, values.numel, self.parameter or values)
        return values


def can_rewind(generator: torch.Generator) -> bool:
    """Return whether native code knows where a generator keeps its state."""
    is_found = is_native(SINGLES, torch.float32)
    return is_found and _methods_of(generator) in (_methods(), _methods_of(torch.default_generator))


def _methods_of(generator: torch.Generator) -> int:
    """Return a generator's virtual table. On Windows the default one has a copy of its own."""
    return generators.PyGenerator(id(generator)).impl.methods


@functools.cache
def _methods() -> int:
    try:
        return generators.probe()
    except ProbeError:
        return 0


def is_native(kind: Kind, dtype: torch.dtype) -> bool:
    """Return whether native draws give the installed torch's values, and leave the same generator state."""
    return startup.mode().name == "native" and bool(_methods()) and _passes_trials(kind, dtype)


@functools.cache
def _passes_trials(kind: Kind, dtype: torch.dtype) -> bool:
    def buffer(array: np.ndarray) -> Buffer:
        return Buffer(TORCH_DTYPES[array.dtype], (), (), ZERO_SLOT, array.ctypes.data)

    ours, theirs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    given = [] if kind.trial_parameter is None else [kind.trial_parameter]
    actual = np.empty(kind.trial_count, DTYPES[dtype])
    parameter = np.array(given) if given else actual
    step = Step.of(
        draws.draw_kernel(kind.natively), (id(ours), _methods(), buffer(actual), len(actual), buffer(parameter))
    )
    arguments = np.array(PackedOperands([step], constants=()).arguments)
    slots = np.zeros(Slot.nbytes, np.uint8)
    expected = torch.empty(kind.trial_count, dtype=dtype, device="cpu")
    for _ in range(4):
        kind.by_torch(expected, *given, generator=theirs)
        raw.routine_at(step.load(), 2)(arguments.ctypes.data, slots.ctypes.data)
        if actual.tobytes() != expected.numpy().tobytes():
            return False
    return np.array_equal(state_of(ours).numpy(), state_of(theirs).numpy())
