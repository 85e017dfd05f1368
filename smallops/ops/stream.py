"""Steps that draw from torch's random stream: natively where that gives the same bits, and else by torch."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from smallops.compiler.structs import native_type
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.checking import state_of
from smallops.dispatch.packing import PackedOperands
from smallops.dispatch.program import Held, Made, Objects, RunTime, Step
from smallops.dispatch.values import Buffer, GeneratorArgument, UnsupportedError
from smallops.native.abi import generators, raw
from smallops.native.abi.plan import ZERO_SLOT, Slot
from smallops.native.abi.search import ProbeError
from smallops.native.runtime import draws

_TRIAL_BOUND = 1_000_003
_TRIALS: dict[int, Callable[[torch.Generator], torch.Tensor]] = {
    draws.SINGLES: lambda source: torch.rand(700, dtype=torch.float32, generator=source, device="cpu"),
    draws.DOUBLES: lambda source: torch.rand(700, dtype=torch.float64, generator=source, device="cpu"),
    draws.NORMALS: lambda source: torch.randn(draws.MAX_NORMALS, dtype=torch.float64, generator=source, device="cpu"),
    draws.INTEGERS: lambda source: torch.randint(_TRIAL_BOUND, (700,), generator=source, device="cpu"),
    draws.PERMUTATION: lambda source: torch.randperm(700, generator=source, device="cpu"),
}


def draw(
    plan: PlanBuilder, fill: Callable[..., object], noise: Buffer, generator: GeneratorArgument | None, *bounds: Made
) -> None:
    """Add a step that fills a new tensor by one of torch's random methods, such as `Tensor.normal_`."""
    plan.begin_effects()
    if generator:
        plan.call_python(lambda source, *arguments: fill(*arguments, generator=source), generator, noise, *bounds)
    else:
        plan.call_python(fill, noise, *bounds)


def drawn_natively(
    plan: PlanBuilder, kind: int, shape: tuple[int, ...], generator: GeneratorArgument | None, bound: int = 0
) -> Buffer:
    """Return draws of one of the kinds in `draws`, as float64. They must be the plan's first effect."""
    if not is_native(kind):
        raise UnsupportedError("this torch draws such values in another way, or its generator was not found")
    source: Held | RunTime = Held(torch.default_generator)
    if generator:
        source = RunTime(plan.make(draws.point_at, Objects((generator,))).slot, native_type(int))
    values = plan.scratch(torch.float64, shape)
    plan.may_decline = True
    plan.begin_effects()
    plan.run(draws.draw, source, _methods(), kind, values, values.numel, bound)
    return values


def can_rewind(generator: torch.Generator) -> bool:
    """Return whether native code knows where a generator keeps its state."""
    return is_native(draws.SINGLES) and generators.PyGenerator(id(generator)).impl.methods == _methods()


@functools.cache
def _methods() -> int:
    try:
        return generators.probe()
    except ProbeError:
        return 0


@functools.cache
def is_native(kind: int) -> bool:
    """Return whether native draws of a kind give the installed torch's values, and leave the same generator state."""
    if not _methods():
        return False
    ours, theirs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    for _ in range(4):
        expected = _TRIALS[kind](theirs).numpy()
        actual = np.empty(len(expected))
        out = Buffer(torch.float64, (), (), ZERO_SLOT, actual.ctypes.data)
        step = Step.of(draws.draw, (id(ours), _methods(), kind, out, len(actual), _TRIAL_BOUND))
        arguments = np.array(PackedOperands([step], b"").arguments)
        slots = np.zeros(Slot.nbytes, np.uint8)
        raw.routine_at(step.load(), 2)(arguments.ctypes.data, slots.ctypes.data)
        if not (np.array_equal(actual, expected) and np.array_equal(state_of(ours).numpy(), state_of(theirs).numpy())):
            return False
    return True
