"""Finds the op that stands for an ATen overload, from what the records say."""

import functools

from smallops.dispatch.op import Adapter, Op, Sample, sample
from smallops.dispatch.trees import Kwargs
from smallops.ops import OPS
from smallops.torch_internals import OpOverload

# A key is `name.overload` for one overload, or `name` for all of them.
_BY_ATEN: dict[str, tuple[Op, Adapter | None]] = {
    **{name: (op, adapter) for op in reversed(OPS.values()) for name, adapter in op.aten.items()},
    **{name.removeprefix("aten."): (op, None) for name, op in OPS.items()},
}


@functools.cache
def _find(overload: OpOverload) -> tuple[Op, Adapter | None] | None:
    return _BY_ATEN.get(overload.__name__) or _BY_ATEN.get(overload.overloadpacket.__name__)


def op_for(overload: OpOverload) -> Op | None:
    return found[0] if (found := _find(overload)) else None


def call_for(overload: OpOverload, args: tuple[object, ...], kwargs: Kwargs) -> tuple[Op, Sample] | None:
    """Return the op that does what an ATen call would, and its arguments. Its planner may still refuse them."""
    if not (found := _find(overload)):
        return None
    op, adapter = found
    kwargs = {key: value for key, value in kwargs.items() if key != "pin_memory" or value}
    return (op, given) if (given := adapted(adapter, args, kwargs)) else None


def adapted(adapter: Adapter | None, args: tuple[object, ...], kwargs: Kwargs) -> Sample | None:
    try:
        given = adapter(sample, *args, **kwargs) if adapter else Sample(args, dict(kwargs))
    except (TypeError, IndexError):  # the call has options that the adapter does not know
        return None
    return given if isinstance(given, Sample) else None
