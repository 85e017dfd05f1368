"""Native functions that make views, for `accelerate` and for the results of replays."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from smallops.compiler import code_cache
from smallops.compiler.target import CompilerUnavailableError
from smallops.dispatch.function import Dispatcher, Handle, NativeFunction, connect_early, uncounted
from smallops.dispatch.values import counter_of
from smallops.native import startup
from smallops.native.abi import views as abi
from smallops.native.abi.function import enable
from smallops.native.abi.search import ProbeError, expect, zeros
from smallops.native.runtime import view_layouts as rules
from smallops.native.runtime import views as native
from smallops.native.runtime.pool import POOL
from smallops.torch_internals import CreationMeta, TensorBase, base_of, get_creation_meta, is_view, set_creation_meta


class ViewMaker(NamedTuple):
    """One method that makes views: its native rule, its parameters' names after the tensor, and a trial's arguments."""

    rule: int
    keywords: tuple[str, ...] = ()
    sample: tuple[object, ...] = ()
    is_a_function: bool = True  # whether torch's function of its name has the same parameters


VIEWS = {
    "detach": ViewMaker(rules.DETACH),
    "view": ViewMaker(rules.VIEW, (), (3, -1), is_a_function=False),
    "reshape": ViewMaker(rules.VIEW, (), ((-1,),), is_a_function=False),
    "flatten": ViewMaker(rules.FLATTEN, ("start_dim", "end_dim"), (1,)),
    "unsqueeze": ViewMaker(rules.UNSQUEEZE, ("dim",), (1,)),
    "squeeze": ViewMaker(rules.SQUEEZE, ("dim",)),
    "transpose": ViewMaker(rules.TRANSPOSE, ("dim0", "dim1"), (0, -1)),
    "t": ViewMaker(rules.T),
    "permute": ViewMaker(rules.PERMUTE, (), (2, 0, 1), is_a_function=False),
    "expand": ViewMaker(rules.EXPAND, (), (2, 2, 4, 3), is_a_function=False),
}
_MAKERS = VIEWS | {"view_of_base": ViewMaker(rules.STRIDED)}


class _ViewDispatcher(Dispatcher):
    def __init__(self, function: NativeFunction, name: str, reference: Callable[..., object]) -> None:
        super().__init__(function, name, reference)
        self._rule = _MAKERS[name].rule
        self._names = (None, *map(sys.intern, _MAKERS[name].keywords))

    def connect(self, handle: Handle, settings: dict[str, int]) -> None:
        fields = {"identity": self._rule, "reference": id(self.reference), "vocabulary": id(self._names)}
        enable(handle, startup.load(native.call_view), **fields)


class ViewFunction(NativeFunction):
    """The native stand-in for one of `VIEWS`, or for `view_of_base`. It needs no plans."""

    def __init__(self, name: str, reference: Callable[..., object]) -> None:
        super().__init__(_ViewDispatcher(self, name, reference))
        self.__name__ = name
        connect_early(self)


def view_of_base(
    base: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], start: int, creation: int
) -> torch.Tensor:
    """Return a view without grad that begins `start` elements after its base, as if made in a `CreationMeta`'s mode."""
    view = base.as_strided(shape, strides, base.storage_offset() + start)
    if is_view(view):  # torch does not track the views of an inference tensor
        inherited = get_creation_meta(base) if is_view(base) else CreationMeta.DEFAULT
        inherits = creation == CreationMeta.DEFAULT.value or inherited == CreationMeta.INFERENCE_MODE
        set_creation_meta(view, inherited if inherits else CreationMeta(creation))
    return view


@functools.cache
def quick_view_of_base() -> Callable[..., torch.Tensor]:
    """Return `view_of_base`, in native code if that can be had."""
    return ViewFunction("view_of_base", view_of_base) if are_native() else view_of_base


def are_native() -> bool:
    """Return whether views can be made natively, having compared some with torch's."""
    return bool(POOL.enabled) and not startup.mode().checks and uncounted(_pass_a_trial)


@functools.cache
def _pass_a_trial() -> bool:
    try:
        for function, address in startup.in_new_thread(abi.probe).items():
            code_cache.provide(function.name, address)
        POOL.strip_view = startup.load(native.strip)
        startup.in_new_thread(_compare_with_torch)
    except (ProbeError, CompilerUnavailableError, AttributeError, RuntimeError):
        return False
    return True


def _compare_with_torch() -> None:
    for name, view in VIEWS.items():
        torchs = getattr(TensorBase, name)
        ours = ViewFunction(name, torchs)
        for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            with mode():
                source = zeros(2, 3) if name == "t" else zeros(2, 2, 1, 3)[1]
                expected = _described(torchs(source, *view.sample), source)
                made = native.VIEWS.made
                found = [_described(ours(source, *view.sample), source) for _ in range(2)]
                expect(found == [expected] * 2 and native.VIEWS.made > made, f"the result of `{name}`")


def _described(view: Any, source: torch.Tensor) -> object:
    creation = is_view(view) and get_creation_meta(view)
    history = id(base_of(view)), creation, counter_of(view) == counter_of(source), view.is_inference()
    return view.shape, view.stride(), view.data_ptr(), view.is_contiguous(), history
