"""Checks that a shortcut does what the installed torch's method does. One that differs is not installed.

Trials show a change in what the method does. A new option would not show in them, so the method's code must also
mention no state that the shortcut does not list.
"""

import dis
import inspect
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from smallops.compiler.dependencies import nested
from smallops.dispatch import active_recording
from smallops.dispatch.stock import is_stock
from smallops.dispatch.trees import Args, Kwargs, leaves
from smallops.native.startup import in_new_thread
from smallops.system.interruptions import raise_if_from_a_signal


@dataclass(frozen=True, eq=False)
class Shortcut:
    """A quicker way to do the usual calls of a method.

    Attributes:
        quick: Takes the method's arguments, and returns `NotImplemented` to leave a call to torch.
        trials: Makes the arguments of each trial call, with `self` first.
        state: The attributes and the globals that the method is known to use, other than functions.
    """

    kind: type
    name: str
    quick: Callable[..., object]
    trials: Callable[[], list[Args]]
    state: tuple[str, ...] = ()

    @property
    def original(self) -> Any:
        return getattr(self.kind, self.name)


class Verifier:
    """Checks each shortcut once for each version of its method's code."""

    def __init__(self) -> None:
        self._agreed: dict[tuple[Shortcut, types.CodeType], bool] = {}

    def verified(self, shortcuts: Iterable[Shortcut]) -> list[Shortcut]:
        """Return the shortcuts whose method is torch's own and agrees with them."""
        in_python = (each for each in shortcuts if inspect.isfunction(each.original))
        stock = [(each, each.original.__code__) for each in in_python if is_stock(each.original)]
        if new := [key for key in stock if key not in self._agreed]:
            # A new thread is in none of the program's modes.
            self._agreed.update(in_new_thread(lambda: {key: _agrees(key[0]) for key in new}))
        return [each for each, code in stock if self._agreed[each, code]]


def _agrees(shortcut: Shortcut) -> bool:
    active_recording.THREAD.is_counted = False
    try:
        with _InTorch():
            quick = _outcomes(shortcut, shortcut.quick)
            original = _outcomes(shortcut, shortcut.original)
            owner = shortcut.trials()[0][0]
        return (
            _defaults(shortcut.quick) == _defaults(shortcut.original)
            and set(_state_in(shortcut.original, owner)) <= set(shortcut.state)
            and all(ours in (theirs, NotImplemented) for ours, theirs in zip(quick, original, strict=True))
        )
    except Exception as error:  # a new torch may fail in any way, and its own method still works
        raise_if_from_a_signal(error)
        return False


def _outcomes(shortcut: Shortcut, method: Callable[..., object]) -> list[object]:
    """Return for each trial its result and the arguments as it left them, or else `NotImplemented`."""
    results = ((method(*args), *args) for args in shortcut.trials())
    return [NotImplemented if each[0] is NotImplemented else _described(each) for each in results]


def _described(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.requires_grad, repr(value.tolist())
    if isinstance(value, torch.nn.Module):
        return type(value), _described(vars(value))
    if isinstance(value, dict):
        return {key: _described(item) for key, item in value.items()}
    return list(map(_described, value)) if isinstance(value, list | tuple | Iterator) else value


def _defaults(function: Callable[..., object]) -> list[object]:
    return [each.default for each in inspect.signature(function).parameters.values()]


def _state_in(function: types.FunctionType, owner: object) -> Iterator[str]:
    """Yield the names in a function's code that are data of an object or of the function's module."""
    attributes = set(dir(owner))
    for load, use in itertools.pairwise(dis.get_instructions(function)):
        if use.opname == "LOAD_ATTR" and leaves(load.argval)[-1:] == ["self"]:  # the owner may lack it
            attributes.add(use.argval)
    for code in nested(function.__code__):
        for name in code.co_names:
            values = [inspect.getattr_static(owner, name, None)] if name in attributes else []
            values += [function.__globals__[name]] if name in function.__globals__ else []
            if not name.startswith("__") and not all(map(_is_code, values)):
                yield name


def _is_code(value: object) -> bool:
    is_union = type(value) is tuple and bool(value) and all(map(inspect.isclass, value))
    return callable(value) or inspect.ismodule(value) or is_union


class _InTorch(TorchFunctionMode):
    """A mode that changes nothing. Under any mode, smallops' ops go to torch, so a trial compiles no kernel."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return func(*args, **kwargs or {})
