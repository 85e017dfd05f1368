"""`SMALLOPS_CHECK=1`: makes each fast call in torch first, takes that back, and compares."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

import numpy as np
import torch

from smallops.dispatch.packing import Plan
from smallops.dispatch.signature import by_slot
from smallops.dispatch.trees import Args, Kwargs
from smallops.native.abi.libtorch import TensorImpl
from smallops.system.interruptions import collector_paused, fork_safe_lock
from smallops.torch_internals import cpp_address_of, tree_leaves, version_of

NOT_RUN = object()  # returned in place of a result, to say that the caller must make the call

_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-9}  # relative to the greatest element, as terms may cancel
_reading_a_generator = fork_safe_lock()


class _Thread(threading.local):
    is_checking = False  # while this is set, the calls that the check and the reference make go to torch


THREAD = _Thread()


class Snapshot:
    """Saved values of tensors, gradients and generators, with which to undo a call."""

    def __init__(self, generators: Iterable[torch.Generator] = ()) -> None:
        self.values: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        self.grads: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self.generators = [(each, state_of(each)) for each in (torch.default_generator, *generators)]
        self._undos: list[Callable[[], object]] = []

    def add_saved(self, savers: Iterable[Callable[[], Callable[[], object]]]) -> None:
        """Save some other state, by functions that each return how to put theirs back."""
        self._undos += (save() for save in savers)

    def add_values(self, tensor: torch.Tensor) -> None:
        self.values.append((tensor, tensor.detach().clone(), version_of(tensor)))

    def restore(self) -> None:
        for tensor, values, version in reversed(self.values):
            with torch.inference_mode(tensor.is_inference()):
                spread = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
                tensor.detach()[spread].copy_(values[spread])
            set_version(tensor, version)
        for holder, grad in self.grads:
            holder.grad = grad
        for generator, state in self.generators:
            generator.set_state(state)
        for undo in reversed(self._undos):
            undo()

    def outcome(self, result: object) -> dict[str, list[object]]:
        """Return a copy of a call's result, and of the present state of all that the snapshot covers."""
        return {part: list(map(_copy, values)) for part, values in self.parts(result).items()}

    def parts(self, result: object) -> dict[str, list[object]]:
        return {
            "result": tree_leaves(result),
            "tensor that it writes": [tensor for tensor, _, _ in self.values],
            "gradient": [holder.grad for holder, _ in self.grads],
            "random state": [state_of(generator) for generator, _ in self.generators],
        }


def state_of(generator: torch.Generator) -> torch.Tensor:
    """Return a generator's state."""
    # torch holds both the GIL and a mutex here. A garbage collection could switch threads, and so deadlock.
    with _reading_a_generator, collector_paused():
        return generator.get_state()


def set_version(tensor: torch.Tensor, version: int) -> None:
    if counter := TensorImpl(cpp_address_of(tensor)).counter:
        counter.version = version


@contextlib.contextmanager
def in_progress() -> Iterator[None]:
    THREAD.is_checking = True
    try:
        yield
    finally:
        THREAD.is_checking = False


def before_op(plan: Plan, args: Args, kwargs: Kwargs) -> Snapshot:
    """Return a snapshot of what a call of an op will change."""
    given = by_slot(args, kwargs)
    snapshot = Snapshot(each for each in given.values() if isinstance(each, torch.Generator))
    for index in range(plan.layout.write_count):
        snapshot.add_values(cast(torch.Tensor, given[plan.layout.writes[index].slot]))
    return snapshot


def beside_torch(
    name: str, fast: Callable[[], object], reference: Callable[[], object], snapshot: Snapshot, exact: bool
) -> object:
    """Make a call both ways. Return the fast result, or raise `AssertionError` if the two disagree."""
    expected = snapshot.outcome(reference())
    snapshot.restore()
    result = fast()
    for part, values in snapshot.outcome(result).items():
        try:
            if len(values) != len(expected[part]):
                raise AssertionError(f"It has {len(values)} items, not {len(expected[part])}.")
            for ours, theirs in zip(values, expected[part], strict=True):
                _compare(ours, theirs, exact)
        except AssertionError as difference:
            raise AssertionError(f"smallops' {name} disagrees with torch about a {part}. {difference}") from None
    return result


def compare_gradients(name: str, found: Sequence[object], in_torch: Callable[[], Sequence[object]]) -> None:
    """Raise `AssertionError` unless torch's nodes give the gradients that a plan has given."""
    with in_progress():
        beside_torch(name, lambda: list(found), lambda: list(in_torch()), Snapshot(), False)


def _copy(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return torch.tensor(value, device="cpu") if isinstance(value, float | np.floating | np.ndarray) else value


def _compare(ours: object, theirs: object, exact: bool) -> None:
    if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
        if type(ours) is not type(theirs) or ours != theirs:
            raise AssertionError(f"It is {ours!r}, not {theirs!r}.")
        return
    tolerance = 0 if exact else _TOLERANCE.get(theirs.dtype, 0)
    scale = max(float(theirs.nan_to_num(0, 0, 0).abs().max()), 1e-2) if tolerance and theirs.numel() else 0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True)


def not_run(*_: object, **__: object) -> object:
    """Return `NOT_RUN`, as the reference of a function whose caller will make the call itself."""
    return NOT_RUN
