"""Moving a target network towards the one that learns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, nn

from smallops.ops.routine import calls, routine
from smallops.rl import checks
from smallops.rl.rules import polyak as rules
from smallops.torch_internals import buffers_of, foreach_lerp_, parameters_of, submodules_of


@routine(rules.blend_, rules.samples, ignores_grad=True, uses_threads=True, overwrites=True, portable=False)
def blend_(target: Sequence[Tensor], source: Sequence[Tensor], tau: float) -> None:
    """The routine behind `polyak_update_`, which takes lists."""
    tau = checks.fraction(tau=tau)
    if len(target) != len(source):
        raise ValueError(f"target has {len(target)} tensors, but source has {len(source)}")
    pairs = list(zip(target, source, strict=True))
    for index, (old, new) in enumerate(pairs):
        if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
            raise TypeError(f"target and source must hold tensors, not {type(old).__name__} and {type(new).__name__}")
        if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            forms = " and ".join(f"{tuple(each.shape)} {each.dtype} on {each.device}" for each in (old, new))
            raise ValueError(f"tensor {index} differs between target and source: {forms}")
    learned = [(old, new) for old, new in pairs if new.requires_grad and tau != 1]
    if learned:
        foreach_lerp_([old for old, _ in learned], [new for _, new in learned], tau)
    for old, new in pairs:
        if tau == 1 or not (old.is_floating_point() or old.is_complex()):
            old.copy_(new)
        elif not new.requires_grad:  # it may be a mask, whose infinities would cancel to NaN
            old.copy_(new.where(old == new, old.lerp(new, tau)))


def _tensors(holder: nn.Module | Iterable[Tensor], names: list[str] | None = None) -> list[Tensor]:
    if isinstance(holder, nn.Module):
        return list(_gather(holder, {}, [] if names is None else names).values())
    return [holder] if isinstance(holder, Tensor) else list(holder)


def _gather(module: nn.Module, found: dict[int, Tensor], names: list[str]) -> dict[int, Tensor]:
    """Find each parameter and buffer once, several times sooner than `parameters()` and `buffers()` do."""
    for tensors in (parameters_of(module), buffers_of(module)):
        names += tensors
        for tensor in tensors.values():
            if tensor is not None:
                found[id(tensor)] = tensor
    for name, child in submodules_of(module).items():
        count = len(found)
        if child is not None and len(_gather(child, found, names)) > count:
            names.append(name)
    return found


@calls(blend_, _tensors, lists=2)
def polyak_update_(target: nn.Module | Iterable[Tensor], source: nn.Module | Iterable[Tensor], tau: float) -> None:
    """Do `target += tau * (source - target)` in place, without grad. With `tau=1` it is an exact copy.

    Tensors are paired in order, and of modules it takes the parameters and the buffers. Integer tensors, such as
    batch norm's count, are copied. An infinity that both have stays, unless the source's requires grad.
    """
    if type(target) is list and type(source) is list:
        blend_(target, source, tau)
        return
    names: tuple[list[str], list[str]] = [], []
    olds, news = _tensors(target, names[0]), _tensors(source, names[1])
    if names[0] != names[1] and sorted(names[0]) == sorted(names[1]):
        raise ValueError("target and source have the same parts in different orders")
    if not (olds or news) and isinstance(target, Iterator):
        raise ValueError("target is an iterator that is empty, perhaps from earlier use")
    blend_(olds, news, tau)
