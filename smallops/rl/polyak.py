"""Moving a target network towards the one that learns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from smallops.ops.routine import calls, routine
from smallops.rl import checks
from smallops.rl.plans import polyak as plans


@routine(plans.blend_, plans.samples, ignores_grad=True, portable=False)
def blend_(target: Sequence[Tensor], source: Sequence[Tensor], tau: float) -> None:
    """`polyak_update_`, for lists."""
    tau = checks.fraction(tau=tau)
    if len(target) != len(source):
        raise ValueError(f"target has {len(target)} tensors, but source has {len(source)}")
    pairs = list(zip(target, source, strict=True))
    for place, (old, new) in enumerate(pairs):
        if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            forms = " and ".join(f"{tuple(each.shape)} {each.dtype} on {each.device}" for each in (old, new))
            raise ValueError(f"tensor {place} differs between target and source: {forms}")
    blended = [(old, new) for old, new in pairs if old.is_floating_point() or old.is_complex()] if tau != 1 else []
    if blended:
        torch._foreach_lerp_([old for old, _ in blended], [new for _, new in blended], tau)
    for old, new in pairs:
        if tau == 1 or not (old.is_floating_point() or old.is_complex()):
            old.copy_(new)


def _tensors(holder: nn.Module | Iterable[Tensor]) -> list[Tensor]:
    if isinstance(holder, nn.Module):
        return list(_gather(holder, {}).values())
    return [holder] if isinstance(holder, Tensor) else list(holder)


def _gather(module: nn.Module, found: dict[int, Tensor]) -> dict[int, Tensor]:
    """Find each parameter and buffer once, several times sooner than `parameters()` and `buffers()` do."""
    for tensors in (module._parameters, module._buffers):
        for tensor in tensors.values():
            if tensor is not None:
                found[id(tensor)] = tensor
    for child in module._modules.values():
        if child is not None:
            _gather(child, found)
    return found


@calls(blend_, _tensors, lists=2)
def polyak_update_(target: nn.Module | Iterable[Tensor], source: nn.Module | Iterable[Tensor], tau: float) -> None:
    """Do `target += tau * (source - target)` in place, without grad. With `tau=1` it is an exact copy.

    Of modules it takes the parameters and the buffers. Integer tensors, such as batch norm's count, are copied.
    """
    if type(target) is list and type(source) is list:
        blend_(target, source, tau)
    else:
        blend_(_tensors(target), _tensors(source), tau)
