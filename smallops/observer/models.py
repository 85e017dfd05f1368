"""Models of what impure compiled callables read and write. Each takes `calls`, then the arguments of the call."""

import abc
import collections
import contextvars
import functools
import itertools
import logging
import operator
import random
import string
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.native.runtime import guards as kinds
from smallops.observer import allowed, attributes, caches, objects
from smallops.observer.base_calls import LOOKING_UP, BaseCalls
from smallops.observer.guards import ABSENT
from smallops.observer.locations import Location
from smallops.observer.state import State
from smallops.torch_internals import ScriptFunction

_ASSIGNING = {"__setitem__", "__delitem__", "setdefault", "pop"}
_COPYING = {"__reduce_ex__", "__reduce__", "__getstate__", "__dir__"}
REFLECTIVE = {"__getattribute__", "__setattr__", "__delattr__", *_COPYING}
_STORING = {"append", "appendleft", "insert", "pop", "popleft", "popitem", "clear", "__setitem__", "__delitem__"}
# These store their last argument unread.
_STORING_THE_LAST = {"append", "appendleft", "extend", "insert", "__setitem__"}
_SHALLOW = {*_STORING, "__iter__", "__reversed__", "__len__", "__getitem__", "keys", "values", "items", "copy"}
_SHALLOW |= {"reverse", "rotate"}
# These only tell which line to blame. Whether anything has changed is judged by the guards.
_CHANGING = {*_STORING, "add", "discard", "extend", "move_to_end", "remove", "reverse", "rotate", "sort", "update"}
_UNSET = object()


# Methods


def method(calls: BaseCalls, owner: object, name: str, receiver: Any, *args: Any) -> bool:
    """Guard a call of a compiled method. Return False if it has no model, so that it must be pure."""
    state = calls.state
    kind = type(receiver)
    if name == "__getattribute__" and len(args) == 1:
        _read_attribute(calls, receiver, args[0])
    elif name in ("__setattr__", "__delattr__") and args:
        calls.go_on_to(attributes.write(state, receiver, *args))
    elif name in _COPYING and owner in (object, type, types.ModuleType, types.SimpleNamespace, *objects.MAPPINGS):
        calls.iterate(receiver)
        classes = objects.bases(receiver if issubclass(kind, type) else kind) if name == "__dir__" else ()
        for each in (receiver, *filter(objects.can_change, classes)):
            attributes.read_all(state, each)
    elif owner is types.MappingProxyType and name in LOOKING_UP:
        calls.special(objects.parts(receiver)[0], name, *args)
    elif owner in objects.MAPPINGS and issubclass(kind, dict):
        _of_a_dict(calls, name, receiver, *args)
    elif owner in (*objects.SEQUENCES, tuple, frozenset) and issubclass(kind, owner):
        _of_a_container(calls, name, receiver, *args)
    elif owner is np.ndarray and name in ("__setitem__", "fill", "sort"):
        calls.hand_over([receiver, *args], freely=True)
        state.write(receiver)
    elif owner is types.GeneratorType:
        state.contents(receiver)
    elif owner is random.Random.__base__:  # a generator that the call makes and seeds is as good as a constant
        calls.hand_over(args)
        return not state.has(receiver) and (name != "seed" or (bool(args) and args[0] is not None))
    elif kind is ScriptFunction and name == "__call__":
        calls.hand_over(args)
        if any(map(receiver.inlined_graph.findAllNodes, ("prim::Print", "aten::manual_seed", "aten::save"))):
            raise UnrecordableError(
                Code.COMPILED_CALL, f"the scripted function `{receiver.name}` prints, saves or seeds"
            )
    else:
        return receiver is vars(logging)["_lock"]  # it protects only what is guarded anyway
    return True


def _read_attribute(calls: BaseCalls, holder: object, name: str) -> None:
    if calls.tape.is_symbolic(holder):
        calls.tape.pin(holder)
    calls.go_on_to(attributes.read(calls.state, holder, name))


def _of_a_dict(calls: BaseCalls, name: str, mapping: dict[object, object], *args: object) -> None:
    state = calls.state
    if not args or name not in (*LOOKING_UP, *_ASSIGNING):
        _of_a_container(calls, name, mapping, *args)
        return
    is_plain = objects.is_plain_key(key := args[0])
    calls.hand_over([key], by_address=not is_plain)
    is_new = not (name == "__setitem__" and is_plain) and state.entry(mapping, key) is ABSENT
    is_new &= is_plain or id(key) not in map(id, dict.keys(mapping))
    may_add = name == "setdefault" or (name == "__getitem__" and issubclass(type(mapping), collections.defaultdict))
    if is_new and name == "__getitem__":
        state.special_method(mapping, "__missing__")
        if issubclass(type(mapping), collections.defaultdict) and state.has(mapping):
            state.stored_attribute(mapping, "default_factory")
    if (is_new and may_add) or (name in _ASSIGNING and name != "setdefault"):
        if is_plain and _can_be_kept(state, key):
            state.assign(Location(kinds.LOOKUP, mapping, key))
        else:
            state.contents(mapping)
            state.write(mapping)


def _update(calls: BaseCalls, mapping: dict[object, object], /, *args: Any, **kwargs: object) -> None:
    if not all(type(each) is dict for each in args):
        _of_a_container(calls, "update", mapping, *args)
        return
    for each in args:
        calls.iterate(each)
    for key in itertools.chain(*args, kwargs):
        _of_a_dict(calls, "__setitem__", mapping, key)


def _of_a_container(calls: BaseCalls, name: str, container: Any, *args: Any) -> None:
    state = calls.state
    kind = type(container)
    index = args[0] if name in ("__getitem__", "__setitem__") and issubclass(kind, list) else None
    calls.tape.pin(args[:-1] if name in _STORING_THE_LAST else args)
    if name == "__len__" and issubclass(kind, list | dict):
        state.length(container)
    elif name == "__getitem__" and type(index) is int:
        state.list_item(container, index)
    elif name == "append" or (name == "extend" and type(args[0]) in (list, tuple) and args[0] is not container):
        if name == "extend":
            calls.iterate(args[0])
        state.append(container, list(args if name == "append" else args[0]))
    elif type(index) is int and not state.changes.growth(container) and -len(container) <= index < len(container):
        state.length(container)
        state.assign(Location(kinds.ITEM, container, index % len(container)))
    else:
        if name in _SHALLOW and not (name == "__setitem__" and type(args[0]) is slice):
            state.contents(container)
        else:
            calls.operate(container, *args)
        if name in _CHANGING:
            state.write(container)


def _can_be_kept(state: State, key: Any) -> bool:
    """Return whether a recording may keep a key, because another call would have an equal one."""
    if type(key) is tuple:
        return all(_can_be_kept(state, each) for each in key)
    return type(key) in objects.PLAIN_ATOMS or state.has(key)


# Functions


def query(
    calls: BaseCalls, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> None:
    """Guard a function that reports a setting, by calling it again before each replay."""
    if any(issubclass(type(each), torch.Tensor) for each in args):
        return  # every tensor of a recording is a plain one
    calls.tape.pin((args, kwargs))
    ask = functools.partial(function, **kwargs) if kwargs else function
    if not objects.is_plain_key(args) or type(ask(*args)) not in objects.PLAIN_ATOMS:
        raise UnrecordableError(Code.COMPILED_CALL, f"it calls `{calls.name(function)}`, whose answer it cannot watch")
    calls.state.result_outside(ask, args, f"{calls.name(function)}()")


def compiled_by_numba(calls: BaseCalls, function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """Guard a kernel's call, or a Numba function's. Numba freezes globals, so a function's names tell what it does."""
    calls.lend((args, kwargs), freely=True)
    if hasattr(function, "py_func") and not allowed.is_arithmetic(function.py_func):
        raise UnrecordableError(
            Code.COMPILED_CALL, f"it calls `{calls.name(function)}`, which Numba compiled: make it a `smallops.kernel`"
        )
    if calls.state.has(function) and (guard := getattr(type(function), "version_guard", None)):
        ask, kernel = guard(function)  # the version decides the defaults and what is written
        calls.state.find(kernel, calls.name(function), owner=None if kernel is function else function)
        calls.state.result(function, ask, (kernel,), calls.name(function))


def _accessor(name: str, calls: BaseCalls, member: property, holder: object, *value: object) -> None:
    accessor = objects.stored_attribute(member, name)
    if accessor is not None and holder is not None:
        calls.call(accessor, (holder, *value) if name == "fset" else (holder,), {})


def _stored(calls: BaseCalls, member: Any, holder: object, *_: object) -> None:
    _read_attribute(calls, holder, member.__name__)


def _is_instance(calls: BaseCalls, item: Any, classes: object) -> None:
    kind = item if issubclass(type(item), type) else calls.state.type_of(item)
    if not calls.state.in_library or (objects.can_change(kind) and not issubclass(kind, torch.Tensor)):
        if objects.can_change(kind):
            calls.state.stored_attribute(kind, "__mro__")
        options = classes if type(classes) is tuple else getattr(classes, "__args__", [classes])
        if any(issubclass(type(each), abc.ABCMeta) for each in options):
            calls.state.result_outside(abc.get_cache_token, (), "the registrations with abstract classes")


def _identity(calls: BaseCalls, item: object) -> None:
    """Guard a call of `id`. A library calls it only to hash a tensor, which `Reads.guard_identity` covers."""
    state = calls.state
    state.rely_on_identity(item)
    state.note_exposed_address()
    if state.in_library:
        return
    if state.is_argument(item):
        state.find(item, "an argument")  # so the recording holds only for this tensor
    if not state.has(item):
        raise UnrecordableError(Code.HIDDEN_STATE, "it takes the `id` of an object that another call would not have")
    state.holdings.fixed[id(item)] = item


def _hash(calls: BaseCalls, item: object) -> None:
    calls.state.rely_on_address(item)
    calls.state.note_exposed_address()


def _current_exception(calls: BaseCalls) -> None:
    """Refuse `sys.exc_info`, which may tell of the caller's exception. A library only passes the answer on."""
    if not calls.state.in_library:
        raise UnrecordableError(Code.HIDDEN_STATE, "it asks which exception is being handled")


def _format(calls: BaseCalls, template: str, /, *args: object, **kwargs: object) -> None:
    calls.operate(*args, *kwargs.values())
    fields = [field for _, field, _, _ in string.Formatter().parse(template) if field is not None]
    for index, field in enumerate(fields):
        first, *names = field.split(".")
        if len(names) > 1 or (names and "[" in field):
            raise UnrecordableError(Code.HIDDEN_STATE, f"it has `str.format` look up `{field}`")
        for name in names:
            calls.get_attribute(holder := kwargs[first] if first.isidentifier() else args[int(first or index)], name)
            calls.operate(objects.attributes_of(holder).get(name))


def _dereference(calls: BaseCalls, reference: Any) -> None:
    if calls.state.has(reference):
        calls.state.referent(reference)


def _context_variable(calls: BaseCalls, variable: Any, *_: object) -> None:
    calls.state.ask(variable, operator.methodcaller("get", _UNSET), f"{calls.state.source(variable)}.get()")


def _set_context_variable(calls: BaseCalls, variable: object, _: object) -> None:
    _context_variable(calls, variable)
    calls.state.write(variable, None)


def _set_state(calls: BaseCalls, generator: torch.Generator, state: object) -> None:
    calls.generators.set_state(generator, state, is_old=calls.state.has(state) or calls.state.is_argument(state))


MODELS: dict[object, Callable[..., None]] = {
    getattr: lambda calls, holder, name, *_: calls.get_attribute(holder, name),
    hasattr: lambda calls, holder, name: calls.get_attribute(holder, name),
    setattr: lambda calls, holder, *rest: calls.special(holder, "__setattr__", *rest),
    delattr: lambda calls, holder, name: calls.special(holder, "__delattr__", name),
    vars: lambda calls, holder: calls.get_attribute(holder, "__dict__"),
    dir: lambda calls, holder: calls.special(holder, "__dir__"),
    operator.getitem: lambda calls, holder, key: calls.special(holder, "__getitem__", key),
    len: lambda calls, item: calls.measure(item, is_length=True),
    bool: lambda calls, *item: calls.measure(*item),
    **dict.fromkeys((isinstance, issubclass), _is_instance),
    type.__instancecheck__: lambda calls, kind, item: _is_instance(calls, item, kind),
    **dict.fromkeys((operator.is_, operator.is_not), lambda calls, *pair: calls.compare_identities(*pair)),
    **dict.fromkeys((types.MemberDescriptorType.__get__, types.GetSetDescriptorType.__get__), _stored),
    property.__get__: functools.partial(_accessor, "fget"),
    property.__set__: functools.partial(_accessor, "fset"),
    property.__delete__: functools.partial(_accessor, "fdel"),
    **dict.fromkeys((sys.exc_info, sys.exception), _current_exception),
    id: _identity,
    object.__hash__: _hash,
    callable: lambda calls, item: calls.state.special_method(item, "__call__"),
    str.format: _format,
    **dict.fromkeys((dict.update, collections.OrderedDict.update), _update),
    weakref.ref.__call__: _dereference,
    contextvars.ContextVar.get: _context_variable,
    **dict.fromkeys((contextvars.ContextVar.set, contextvars.ContextVar.reset), _set_context_variable),
    objects.CACHED_FUNCTION.__call__: caches.call,
    torch.Generator.get_state: lambda calls, generator: calls.generators.get_state(generator),
    torch.Generator.set_state: _set_state,
}
