"""The model of a call to a function under `functools.lru_cache`, whose dict is guarded like any other."""

import functools
import gc
import itertools
from collections.abc import Callable
from typing import Any

from smallops.dispatch.trees import Args, Kwargs, leaves
from smallops.native.abi.cpython import object_at
from smallops.native.abi.search import word_at
from smallops.observer import objects
from smallops.observer.base_calls import BaseCalls
from smallops.observer.guards import ABSENT, offsets_of


def call(calls: BaseCalls, function: Any, /, *args: object, **kwargs: object) -> None:
    """Guard a call of a cached function. A replay repeats a hit on a bounded cache, since that decides evictions."""
    state = calls.state
    args, kwargs = calls.tape.pinned((args, kwargs))
    if not state.has(function):
        return
    for each in filter(state.is_argument, (*args, *kwargs.values())):
        state.find(each, "an argument")
    cache, mark = _cache_of(function)
    key_of = functools.partial(_key, mark, function.cache_parameters()["typed"])
    key = key_of(args, kwargs)
    source = f"{state.source(function)}({'...' if args or kwargs else ''})"
    state.without_variables.add(id(state.find(cache, source, owner=function)))
    if any(map(state.has, leaves(key))):  # a guard of that one entry would keep the key's objects alive
        state.contents(cache)
    else:
        state.entry(cache, key, source)
    entry = cache.get(key, ABSENT)
    if entry is ABSENT:
        state.write(cache, key, by_library=True)
        calls.caches_results = True
        calls.call(state.find(function.__wrapped__, source, owner=function), args, kwargs)
    elif type(entry) is objects.CACHE_ENTRY:
        state.guard_part(entry, object_at(word_at(id(entry) + _result_offset())), source)
        state.repeat((id(function), key), functools.partial(_use_again, key_of), function, cache, args, kwargs)


def _use_again(key_of: Callable[..., object], function: Any, cache: Any, args: Args, kwargs: Kwargs) -> None:
    if key_of(args, kwargs) in cache:
        function(*args, **kwargs)


def _cache_of(function: object) -> tuple[dict[object, object], object]:
    """Return a cached function's dict, and the marker that separates positional from keyword arguments in a key."""
    held = gc.get_referents(function)[::-1]
    cache = next(each for each in held if type(each) is dict and each is not vars(function))
    return cache, next(each for each in held if type(each) is object)


@functools.cache
def _result_offset() -> int:
    """Return where an entry of a bounded cache keeps its result. Calling the function would count as a use."""
    function = functools.lru_cache(1)(bytearray)
    result = function()
    [entry] = _cache_of(function)[0].values()
    [offset] = offsets_of(result, entry)
    return offset


def _key(mark: object, is_typed: bool, args: Args, kwargs: Kwargs) -> object:
    """Return the key that `lru_cache` makes of a call's arguments."""
    key = (*args, mark, *itertools.chain(*kwargs.items())) if kwargs else tuple(args)
    if is_typed:
        return (*key, *map(type, (*args, *kwargs.values())))
    return key[0] if len(key) == 1 and type(key[0]) in (int, str) else key
