"""Python versions of compiled callables, which the observer substitutes where it could not see what those do."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.nn.utils import parametrize

from smallops.dispatch.trees import Args
from smallops.observer.libraries import library_path
from smallops.system.trust import Trust, trusted
from smallops.torch_internals import DYNAMO_ORIGINAL, PARAMETRIZATION_CACHE

_parametrization_cache = contextlib.contextmanager(vars(parametrize.cached)["__wrapped__"])


def in_python(function: Any) -> Callable[..., object] | None:
    """Return a substitute for an `attrgetter` or a `methodcaller`, or None for any other callable."""
    kind: object = type(function)
    if kind is operator.attrgetter:
        return functools.partial(_observed_attrgetter, function.__reduce__()[1])
    if kind is operator.methodcaller:
        make, args = function.__reduce__()
        args = (*getattr(make, "args", ()), *args)
        return functools.partial(_observed_methodcaller, args, getattr(make, "keywords", {}))
    return None


def for_consumer(function: object, args: Args, has_symbolic_numbers: bool) -> Callable[..., object] | None:
    """Return a substitute for `sum` or `dict` if that might pin symbolic numbers in its one argument, or None."""
    if len(args) != 1 or not (has_symbolic_numbers or type(args[0]) in (types.GeneratorType, zip, map)):
        return None
    if function is sum:
        return _observed_sum
    return _observed_dict if function is dict and type(args[0]) in (types.GeneratorType, zip, list) else None


def for_wrapper(function: types.FunctionType) -> object:
    """Return a substitute for one of torch's wrappers, or None. Within a mode, `torch.compile` compiles nothing."""
    if function is parametrize.cached:
        return _observed_parametrization_cache
    is_wrapper = library_path(function.__code__.co_filename) == "torch/_dynamo/eval_frame.py"
    return vars(function).get(DYNAMO_ORIGINAL) if is_wrapper else None


@contextlib.contextmanager
@trusted(Trust.OBSERVED)
def _observed_parametrization_cache() -> Iterator[None]:
    """Like `parametrize.cached`, but end with the same dict as the cache. A new one would count as a change."""
    cache = getattr(parametrize, PARAMETRIZATION_CACHE)
    with _parametrization_cache():
        yield
    if getattr(parametrize, PARAMETRIZATION_CACHE) is not cache:
        cache.clear()
        setattr(parametrize, PARAMETRIZATION_CACHE, cache)


def called_from_python(function: Any) -> Callable[..., object]:
    """Wrap a callable that `map` or the like is given, so that the observer sees each call of it."""
    return functools.partial(_observed_call, function)


def is_substitute(value: object) -> bool:
    return type(value) is functools.partial and value.func is _observed_call


@trusted(Trust.OBSERVED)
def _observed_call(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return function(*args, **kwargs)


@trusted(Trust.OBSERVED)
def _observed_sum(items: Iterable[Any], /) -> object:
    """Like `sum`. The leading numbers go to the builtin, whose way of adding them loses less to rounding."""
    numbers: list[float] = []
    rest = iter(items)
    for first in rest:
        if type(first) is not float and type(first) is not int:
            total = sum(numbers, 0) + first
            for item in rest:
                total = total + item
            return total
        numbers.append(first)
    return sum(numbers, 0)


@trusted(Trust.OBSERVED)
def _observed_dict(pairs: Iterable[Any], /) -> object:
    made = {}
    for pair in pairs:
        if type(pair) is tuple and len(pair) == 2:
            made[pair[0]] = pair[1]
        else:
            made.update([pair])
    return made


@trusted(Trust.OBSERVED)
def _observed_attrgetter(paths: tuple[str, ...], holder: object, /) -> object:
    values = []
    for path in paths:
        value = holder
        for name in path.split("."):
            value = getattr(value, name)
        values.append(value)
    return values[0] if len(values) == 1 else tuple(values)


@trusted(Trust.OBSERVED)
def _observed_methodcaller(args: tuple[Any, ...], kwargs: dict[str, object], holder: object, /) -> object:
    return getattr(holder, args[0])(*args[1:], **kwargs)
