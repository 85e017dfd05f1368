"""Checks a shortcut against the installed torch's method, whose work it restates. One that differs is not installed.

Trials show a change in what the method does. A new option would not show in them, so its code must also mention no
state that the shortcut's author did not know of.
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

from smallops.dispatch import active_recording
from smallops.dispatch.stock import is_stock
from smallops.dispatch.trees import Args, Kwargs, leaves
from smallops.native.startup import in_new_thread
from smallops.system.interruptions import raise_if_from_a_signal


@dataclass(frozen=True, eq=False)
class Shortcut:
    """A quicker way to do the usual calls of a method.

    Attributes:
        quick: Takes the method's arguments, and returns `NotImplemented` to leave a call to it.
        trials: Makes lists of such arguments, with an object of the class first.
        state: The attributes and the globals that the method is known to use, other than functions.
    """

    kind: type
    name: str
    quick: Callable[..., object]
    trials: Callable[[], Iterable[Args]]
    state: tuple[str, ...] = ()

    @property
    def original(self) -> Any:
        return getattr(self.kind, self.name)


_verdicts: dict[tuple[Shortcut, object], bool] = {}  # with the code of the method


def verified(shortcuts: Iterable[Shortcut]) -> list[Shortcut]:
    """Return those whose method is torch's own, and does what they do."""
    in_python = (each for each in shortcuts if inspect.isfunction(each.original))
    stock = {(each, each.original.__code__): each for each in in_python if is_stock(each.original)}
    if new := [key for key in stock if key not in _verdicts]:
        _verdicts.update(in_new_thread(lambda: {key: _agrees(stock[key]) for key in new}))  # which is in no mode
    return [each for key, each in stock.items() if _verdicts[key]]


def _agrees(shortcut: Shortcut) -> bool:
    active_recording.THREAD.is_counted = False
    try:
        quick, original = _outcomes(shortcut, shortcut.quick), _outcomes(shortcut, shortcut.original)
        with _InTorch():
            owner = next((args[0] for args in shortcut.trials()), shortcut.kind)
        return (
            _defaults(shortcut.quick) == _defaults(shortcut.original)
            and set(_state_in(shortcut.original, owner)) <= set(shortcut.state)
            and all(ours in (theirs, NotImplemented) for ours, theirs in zip(quick, original, strict=True))
        )
    except Exception as error:  # a new torch may fail in any way, and its own method still works
        raise_if_from_a_signal(error)
        return False


def _outcomes(shortcut: Shortcut, method: Callable[..., object]) -> list[object]:
    """Return for each trial its result or its kind of error, and the arguments as it left them."""
    outcomes: list[object] = []
    with _InTorch():
        for args in list(shortcut.trials()):
            try:
                result = method(*args)
            except (ValueError, RuntimeError, IndexError) as error:
                result = type(error)
            outcomes.append(result if result is NotImplemented else _described([result, *args]))
    return outcomes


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
    codes = [function.__code__]
    attributes = set(dir(owner))
    for load, use in itertools.pairwise(dis.get_instructions(function)):
        if use.opname == "LOAD_ATTR" and leaves(load.argval)[-1:] == ["self"]:  # the owner may lack it
            attributes.add(use.argval)
    for code in codes:  # it grows meanwhile
        codes += (each for each in code.co_consts if isinstance(each, types.CodeType))
        for name in code.co_names:
            values = [inspect.getattr_static(owner, name, None)] if name in attributes else []
            values += [function.__globals__[name]] if name in function.__globals__ else []
            if not name.startswith("__") and not all(map(_is_code, values)):
                yield name


def _is_code(value: object) -> bool:
    is_union = type(value) is tuple and bool(value) and all(map(inspect.isclass, value))
    return callable(value) or inspect.ismodule(value) or is_union


class _InTorch(TorchFunctionMode):
    """Being a mode, it has smallops' ops go to torch uncompiled."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return func(*args, **kwargs or {})
