"""Makes the plan for a signature that the entry has not met."""

import functools
import warnings

from smallops.dispatch import abstract, cache
from smallops.dispatch.assembler import Plan
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Op
from smallops.dispatch.signature import decode
from smallops.dispatch.values import OffloadedError, UnsupportedError
from smallops.native.abi.plan import Frame
from smallops.native.abi.probe import DTYPE_CODES
from smallops.native.abi.tags import HEADER_LENGTH, Tag
from smallops.native.compiler.code_cache import CompilerUnavailableError


def plan_call(op: Op, frame: Frame) -> None:
    """Plan the call that the entry has read into `frame`, and add the plan to the cache."""
    signature = frame.signature.read(frame.signature_length)
    met = abstract.THREAD.default_dtypes
    met.clear()
    plan = make_plan(PlanBuilder(decode(op, signature, frame.length)), signature)
    code = Tag.unpack(signature[HEADER_LENGTH - 1]).detail
    if all(DTYPE_CODES.get(dtype) == (code if code in DTYPE_CODES.values() else None) for dtype in met):
        cache.add(frame.bucket, plan)  # or the default dtype changed meanwhile, and the entry reads the call again


def make_plan(builder: PlanBuilder, signature: list[int]) -> Plan:
    try:
        try:
            return builder.finish(signature, builder.call.op.lower(builder))
        except OffloadedError as reason:
            return builder.offload(signature, str(reason))
    except UnsupportedError as error:
        return builder.give_up(signature, str(error))
    except CompilerUnavailableError as error:
        _warn_once(f"smallops leaves to torch the calls for which it cannot get a kernel: {error}")
        return builder.give_up(signature, str(error))


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
