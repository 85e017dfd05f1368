"""Makes the plan for a signature that the entry has not met."""

import functools
import warnings

from smallops.dispatch import cache
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Op
from smallops.dispatch.signature import decode
from smallops.dispatch.values import OffloadedError, UnsupportedError
from smallops.native.code_cache import CompilerUnavailableError
from smallops.native.plan import Frame


def plan_call(op: Op, frame: Frame) -> None:
    """Plan the call that the entry has read into `frame`, and add the plan to the cache."""
    signature = frame.signature.read(frame.signature_length)
    call = decode(op, signature, frame.length)
    builder = PlanBuilder(call)
    try:
        try:
            plan = builder.finish(signature, op.lower(builder, call))
        except OffloadedError as reason:
            plan = builder.offload(signature, str(reason))
    except UnsupportedError as error:
        plan = builder.give_up(signature, str(error))
    except CompilerUnavailableError as error:
        _warn_once(f"smallops leaves to torch the calls for which it cannot get a kernel: {error}")
        plan = builder.give_up(signature, str(error))
    cache.add(frame.bucket, plan)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
