"""Makes the plan for a signature that the entry has not met."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import TypeVar, cast

import torch

from smallops.compiler.target import CompilerUnavailableError
from smallops.dispatch import abstract, allowance, cache, many_sizes, offload
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Op
from smallops.dispatch.packing import Plan, pack
from smallops.dispatch.program import FRAME, Made, Program, Returned, why_not_inlinable
from smallops.dispatch.signature import decode
from smallops.dispatch.sizes import Domain
from smallops.dispatch.values import OffloadedError, UnsupportedError
from smallops.native.abi.plan import FIRST_ARGUMENT, Frame
from smallops.native.abi.probe import DTYPE_CODES
from smallops.native.abi.tags import HEADER_LENGTH, Tag
from smallops.native.runtime.replay import decline_if_none

T = TypeVar("T")


def plan_call(op: Op, frame: Frame) -> None:
    """Plan the call that the entry has read into `frame`, and add the plan to the cache."""
    signature = frame.signature.read(frame.signature_length)
    may_share = op.stands_in and op.name in many_sizes.NAMES and not frame.length
    if may_share and (shared := cache.patterns[signature[0]].plan_for(signature)):
        allowance.spend(allowance.PRICE_OF_A_LOOK)
        cache.insert(frame.bucket, shared)
        return
    abstract.THREAD.default_dtypes.clear()
    plan = _for_many_sizes(op, signature) if may_share else None
    if op.stands_in:
        allowance.spend(allowance.PLAN_PRICE)
        if not plan and cache.wake(frame.bucket, signature, frame.length, torch.get_num_threads()):
            return
    plan = plan or make_plan(PlanBuilder(decode(op, signature, frame.length)), signature)
    if _had_one_default_dtype(signature):  # or else the entry reads the call again
        cache.add(frame.bucket, plan)


def _had_one_default_dtype(signature: list[int]) -> bool:
    """Return whether every abstract evaluation of this call ran under the signature's default dtype."""
    code = Tag.unpack(signature[HEADER_LENGTH - 1]).detail
    expected = code if code in DTYPE_CODES.values() else None
    return all(DTYPE_CODES.get(dtype) == expected for dtype in abstract.THREAD.default_dtypes)


def _for_many_sizes(op: Op, signature: list[int]) -> Plan | None:
    patterns = cache.patterns[signature[0]]
    if not (pattern := patterns.due(signature)):
        return None
    plan = None
    words, domain = pattern.with_sizes(signature)
    if builder := many_sizes.builder_for(op, pattern.pattern, domain):
        with contextlib.suppress(TypeError):  # its rule needs a plain integer
            plan = make_plan(builder, words, domain)
        domain.is_closed = True
    is_of_use = plan and plan.route == "numba" and _had_one_default_dtype(signature)
    patterns.add(pattern, plan := plan if is_of_use else None)
    return plan


def make_plan(builder: PlanBuilder, signature: list[int], domain: Domain | None = None) -> Plan:
    def packed(program: Program | None) -> Plan:
        scope = {
            "min_length": builder.min_length,
            "max_length": builder.max_length,
            "saving": allowance.SAVED_BY_A_CALL * builder.call.op.overhead,
        }
        threads = builder.threads * builder.depends_on_threads
        plan = pack(program, signature, builder.route, builder.reason, domain, threads=threads, **scope)
        plan.work = 0 if domain else builder.work
        plan.dtype = builder.dtype
        plan.stands_in = builder.call.op.stands_in
        plan.program = program if builder.call.op.inlined else None
        return plan

    return make_program(builder, packed) or packed(None)


def make_program(builder: PlanBuilder, load: Callable[[Program], T]) -> T | None:
    """Build a call's program and return `load(program)`, or None for torch. The builder gets the route and reason."""
    op = builder.call.op
    try:
        try:
            program = builder.build(cast(Returned, op.lower(builder)))
        except OffloadedError as error:
            program = builder.build(_offload(builder, str(error)))
        if op.inlined and builder.route in ("numpy", "cuda"):
            raise UnsupportedError(f"it is large enough for the {builder.route} route")
        if op.inlined and (reason := why_not_inlinable(program)):
            raise UnsupportedError(reason)
        return load(program)
    except (UnsupportedError, CompilerUnavailableError) as error:
        if isinstance(error, CompilerUnavailableError):
            _warn_once(f"smallops leaves to torch the calls for which it cannot get a kernel: {error}")
        builder.route = "torch"
        builder.reason = str(error)
        return None


def _offload(builder: PlanBuilder, reason: str) -> Made:
    """Add a step that makes the whole call on the GPU."""
    call = builder.call
    if not offload.available() or call.written is not None:
        raise UnsupportedError(f"{reason}, but there is no GPU or the call has `out=`")
    builder.route = "cuda"
    builder.reason = reason
    builder.begin_effects()  # so that explaining does not run it
    arguments = (Made(FIRST_ARGUMENT + index) for index in range(len(call.args) + len(call.kwargs)))
    result = builder.call_python(functools.partial(offload.on_gpu, call.op.reference, tuple(call.kwargs)), *arguments)
    builder.run(decline_if_none, FRAME, result)
    return result


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
