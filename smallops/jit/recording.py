"""Makes a call of a kernel within a fused function that is being recorded."""

import functools
import weakref
from typing import Any

import numpy as np
import torch

from smallops.dispatch.active_recording import ActiveRecording
from smallops.dispatch.jit_calls import JitCall, is_number
from smallops.dispatch.trees import Args, leaves
from smallops.jit import seeding
from smallops.jit.overloads import Overload
from smallops.jit.versions import Version
from smallops.torch_internals import DispatchKey, is_dispatch_key_excluded

_CONSTANTS = (str, type(None), np.int64, np.float32, np.float64)  # besides Python's numbers
_UNCHANGING = (int, float, complex, str, type(None), np.number, np.bool_)


def record(recorder: ActiveRecording, name: str, version: Version, args: Args) -> object:
    overload = recorder.call_unwatched(version.overload_for, args)
    recorder.call_unwatched(version.learn, overload, args)
    traits = overload.traits
    if keyed := traits.generators:
        keyed &= recorder.rely_on(seeding.keyed_generators_for_guards(), "Numba's seed")
    savers = seeding.savers_of_numbas(traits.generators & ~(0 if traits.seeds else keyed))
    is_direct = overload.is_direct and overload.returns.has_one_structure and not savers
    others = [each for each in leaves(args) if not isinstance(each, torch.Tensor)]
    is_direct &= all(is_number(each) or type(each) in _CONSTANTS for each in others)
    call = JitCall(
        name,
        functools.partial(_step, *map(weakref.proxy, (version, overload))),  # a guard notices if they die
        overload.entry_point if is_direct else None,
        traits.generators,
        tuple(savers),
        is_reversible=traits.is_pure and all(isinstance(each, _UNCHANGING) for each in others),
        has_fixed_result=overload.returns.has_one_structure and not (overload.returns.has_arrays or traits.seeds),
        seeding=seeding.keyed_generators if traits.seeds else None,
    )
    key = seeding.draw_key() if traits.draws and keyed else 0.0
    return recorder.call_kernel(call, (*args, key), overload.written_tensors(args))


def _step(version: Version, overload: Overload, *given: Any) -> object:
    """Make a call for a graph's node. In a plan, as inside one of torch's ops, the caller counts the writes."""
    *args, key = given
    if not is_dispatch_key_excluded(DispatchKey.ADInplaceOrView):
        overload.count_writes(args)
    result = overload.call_natively(*args, key := float(key))
    return overload.call(args, key, version.with_checks) if result is NotImplemented else result
