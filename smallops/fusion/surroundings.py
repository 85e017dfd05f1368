"""Finds all that a function could read besides its arguments' values, and guards it.

From the function it follows variables and, of each object, the attributes that any code found so far
names. Library code is trusted to depend only on what it is given. An object of a kind that is not known
to show all its state is an obstacle.
"""

import collections
import logging
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributions, nn
from torch.utils._contextlib import _DecoratorContextManager

from smallops.dispatch.function import NativeFunction
from smallops.fusion.guards import ABSENT, Guard, attribute, entries, same
from smallops.fusion.mentions import Place, mentioned_by_methods, mentions, modules_named
from smallops.fusion.objects import ATOMS, class_dict, hides_state, is_installed, is_library, memory_of, parts
from smallops.native import replay

MAX_GUARDS = 20_000
_MAX_ARRAY_BYTES = 1 << 16
_READ_WHOLE = (nn.Module, distributions.Distribution, distributions.Transform, distributions.constraints.Constraint)
# Their own state bears on no result, or else the recording follows it.
_LEFT_ALONE = (torch.Generator, torch._ops.OpOverload, torch._ops.OpOverloadPacket, logging.Logger)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MODULE_PARTS = {"training", "_parameters", "_buffers", "_modules", *_HOOKS}
_BOOKKEEPING = vars(nn.Module()).keys() - _MODULE_PARTS
_SEEDING = {"manual_seed", "set_rng_state", "set_state", "fork_rng", "default_rng", "RandomState", "SystemRandom"}
_SERIALISING = {"dump", "dumps"}
_BY_TEXT = {"eval", "exec", "globals", "__import__"}
_CONSTRUCTION = {"__init__", "__new__", "__post_init__", "__setstate__", "__init_subclass__"}


class _Unnamed(NamedTuple):
    """The entries of a dict that no code has named so far."""

    mapping: dict[Any, Any]
    entries: list[tuple[int, Any, Any]]
    only_by_name: bool  # a package's modules and classes, through which introspection would lead to everything


class Surroundings:
    """The state that some objects lead to, as it is now.

    Attributes:
        guards: What native code can check.
        conditions: What only Python can, with the name of each.
        obstacle: Why the function cannot be recorded in this state, if that is already plain.
        needs_real_numbers: Where, if anywhere, the code could tell a stand-in from a number.
        places: The file and line at which the code stores each name, or else first mentions it.
    """

    def __init__(self, *roots: object) -> None:
        self.guards: list[Guard] = []
        self.conditions: list[tuple[str, Callable[[], bool]]] = []
        self.obstacle = self._obstacle_name = ""
        self.places: dict[str, Place] = {}
        self.needs_real_numbers: Place | None = None
        self.found: dict[int, Any] = {}
        self._queue: list[tuple[Any, str]] = [(root, "") for root in roots]
        self._unnamed: list[_Unnamed] = []
        self._introspects = False
        self._random: list[tuple[Any, object]] = [(each, _random_state(each)) for each in (random, np.random)]
        self._lookup(class_dict(distributions.Distribution), "_validate_args")
        while self._queue and len(self.guards) <= MAX_GUARDS:
            item, name = self._queue.pop()
            if not isinstance(item, ATOMS) and id(item) not in self.found:
                self.found[id(item)] = item
                self._visit(item, name)
            if not self._queue:
                self._follow_names()
        if len(self.guards) > MAX_GUARDS:
            self.guards, self.obstacle = [], f"it can reach more than {MAX_GUARDS:,} Python values"
            self._obstacle_name = ""
        if seeding := _SEEDING & self.places.keys():
            self._obstruct(f"it calls `{min(seeding)}`", min(seeding))

    @property
    def obstacle_place(self) -> Place | None:
        return self.places.get(self._obstacle_name) if self._obstacle_name else None

    def instances(self, kind: type) -> list[Any]:
        return [each for each in self.found.values() if isinstance(each, kind)]

    def change(self) -> str | None:
        """Return the name of something that has changed since, if anything has."""
        changed = [guard.name for guard in self.guards if not guard.holds()]
        changed += [name for name, holds in self.conditions if not holds()]
        changed += ["random" for source, state in self._random if _random_state(source) != state]
        return changed[0] if changed else None

    def _obstruct(self, reason: str, name: str) -> None:
        if not self.obstacle:
            self.obstacle, self._obstacle_name = reason, name

    def _visit(self, item: Any, name: str) -> None:
        if isinstance(item, _LEFT_ALONE):
            return
        if isinstance(item, torch._C.ScriptFunction) or hasattr(type(item), "nopython_signatures"):
            self.needs_real_numbers = self.places.get(name, ("<unknown>", 0))
        if isinstance(item, torch.Tensor):
            self._attributes(item, name)
        elif isinstance(item, types.FunctionType):
            self._function(item)
        elif isinstance(item, NativeFunction) or hasattr(type(item), "_numba_type_"):
            self._queue.append((vars(item).get("__wrapped__"), name))
        elif isinstance(item, types.ModuleType):
            if not is_library(item):
                self._by_name(vars(item), only_by_name=is_installed(item.__name__))
        elif isinstance(item, type):
            self._class(item, constructed=True)
        elif held := parts(item):
            self._queue += [(part, name) for part in held]
        elif isinstance(item, Iterator):
            self._obstruct(f"it uses the iterator `{name}`", name)
        elif isinstance(item, random.Random | np.random.Generator | np.random.RandomState):
            self._random.append((item, _random_state(item)))
        elif memory_of(item) is not None:
            self._memory(item, name)
        elif hides_state(type(item)):
            self._obstruct(f"it uses `{name}`, a {type(item).__name__} whose state it cannot watch", name)
        else:
            self._contents(item, name)
            self._instance(item, name)

    def _contents(self, item: Any, name: str) -> None:
        if isinstance(item, dict):
            self._whole(item, name)
        elif isinstance(item, list):
            self.guards.append(Guard(replay.LIST_LENGTH, item, position=len(item), name=name))
            self.guards += [Guard(replay.ITEM, item, None, at, each, name) for at, each in enumerate(item)]
        if isinstance(item, set | collections.deque) or (isinstance(item, collections.OrderedDict) and len(item) > 1):
            items = list(item)
            self.conditions.append((name, lambda: len(item) == len(items) and all(map(same, item, items))))
        if isinstance(item, list | tuple | set | frozenset | collections.deque):
            self._queue += [(each, name) for each in item]

    def _memory(self, item: Any, name: str) -> None:
        if memory_of(item).nbytes > _MAX_ARRAY_BYTES:
            self._obstruct(f"it uses the array `{name}`, which is too large to watch", name)
            return
        content, shape = memory_of(item).tobytes(), memory_of(item).shape
        self.conditions.append((name, lambda: (now := memory_of(item)).tobytes() == content and now.shape == shape))
        if isinstance(item, np.ndarray) and item.dtype.hasobject:
            self._queue += [(each, name) for each in item.flat]

    def _instance(self, item: Any, name: str) -> None:
        kind, state = type(item), attribute(item, "__dict__")
        self._class(kind, constructed=False)
        for base in kind.__mro__ if not is_library(kind) else ():
            for slot in (key for key, value in vars(base).items() if isinstance(value, types.MemberDescriptorType)):
                self._attribute(item, slot, slot)
        if not isinstance(state, dict) or kind is collections.OrderedDict:
            return
        self.guards.append(Guard(replay.TYPE, item, expected=kind, name=name))
        if not is_library(kind) or kind is types.SimpleNamespace:
            self.guards.append(Guard(replay.ATTRIBUTE, item, "__dict__", expected=state, name=name))
        self._attributes(item, name, _read_by_libraries(kind, state))
        if isinstance(item, torch.optim.Optimizer):
            self._optimizer(item, state)
        elif isinstance(item, nn.Module):
            shared = [vars(nn.modules.module)[f"_global{hooks}"] for hooks in _HOOKS]
            self._queue += [(hooks, "hooks") for hooks in shared]
            if any(state.get(hooks) for hooks in _HOOKS) or any(shared):
                self._obstruct(f"the module {kind.__name__} has a hook", name)

    def _attributes(self, item: Any, name: str, always: Any = ()) -> None:
        state = attribute(item, "__dict__")
        self.guards.append(Guard(replay.DICT_LENGTH, state, position=len(state), name=name))
        self._by_name(state, always)

    def _optimizer(self, optimizer: Any, state: dict[str, Any]) -> None:
        """Its steps read the groups' numbers live, so those are guarded only if the code looks at the groups."""
        groups, module = optimizer.param_groups, sys.modules[torch.optim.Optimizer.__module__]
        self._queue += [(vars(module)[f"_global_optimizer_{when}_hooks"], "hooks") for when in ("pre", "post")]
        self._lookup(state, "param_groups", follow=False)
        self.guards.append(Guard(replay.LIST_LENGTH, groups, position=len(groups), name="param_groups"))
        for at, group in enumerate(groups):
            self.guards.append(Guard(replay.ITEM, groups, None, at, group, "param_groups"))
            for entry in entries(group):
                if not is_setting(entry[2]):
                    self._entry(group, *entry)

    def _class(self, kind: type, constructed: bool) -> None:
        for base in kind.__mro__:
            if not is_library(base) and (constructed or id(class_dict(base)) not in self.found):
                members = self.found[id(class_dict(base))] = class_dict(base)
                self.guards.append(Guard(replay.DICT_LENGTH, members, position=len(members), name=base.__name__))
                functions = {key for key, value in members.items() if isinstance(value, types.FunctionType)}
                implicit = {key for key in functions if key.startswith("__") or key in ("forward", "step")}
                self._by_name(
                    members, implicit - (set() if constructed else _CONSTRUCTION), is_installed(base.__module__)
                )

    def _function(self, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._attribute(cell, "cell_contents", name)
        if is_library(function):
            return
        name = function.__name__
        self.guards.append(Guard(replay.ATTRIBUTE, function, "__code__", expected=function.__code__, name=name))
        for defaults in ("__defaults__", "__kwdefaults__"):
            if attribute(function, defaults):
                self._attribute(function, defaults, name)
        self._by_name(vars(function))
        variables, imports, places, stores, introspects = mentions(function.__code__)
        self._introspects |= introspects
        self.places = places | self.places | stores
        for name in (variables & _BY_TEXT) - function.__globals__.keys():
            self._obstruct(f"it calls `{name}`", name)
        if "type" in variables and variables & {"int", "float"}:
            self.needs_real_numbers = places["type"]
        for name in _SERIALISING & places.keys():
            self.needs_real_numbers = places[name]
        for name in imports:
            for module in modules_named(name, function.__globals__.get("__package__") or ""):
                self._lookup(sys.modules, module)
        for entry in entries(function.__globals__):
            if entry[1] in variables:
                self._entry(function.__globals__, *entry)
        for name in (variables & stores.keys()) - function.__globals__.keys():
            self._lookup(function.__globals__, name)

    def _by_name(self, mapping: dict[Any, Any], always: Any = (), only_by_name: bool = False) -> None:
        pending = []
        for entry in entries(mapping):
            if entry[1] in always:
                self._entry(mapping, *entry)
            else:
                pending.append(entry)
        self._unnamed.append(_Unnamed(mapping, pending, only_by_name))

    def _follow_names(self) -> None:
        for mapping, pending, only_by_name in self._unnamed:
            anything = self._introspects and not only_by_name
            for place, entry in reversed(list(enumerate(pending))):
                if entry[1] in self.places or (anything and not str(entry[1]).startswith("__")):
                    self._entry(mapping, *pending.pop(place))

    def _whole(self, mapping: dict[Any, Any], name: str) -> None:
        self.guards.append(Guard(replay.DICT_LENGTH, mapping, position=len(mapping), name=name))
        for entry in entries(mapping):
            self._entry(mapping, *entry, name="" if name.startswith("_") else name)
            self._queue.append((entry[1], name))

    def _entry(self, mapping: dict[Any, Any], position: int, key: Any, value: Any, name: str = "") -> None:
        name = name or (key if isinstance(key, str) else "")
        self.guards.append(Guard(replay.ENTRY, mapping, key, position, value, name))
        self._queue.append((value, name))

    def _lookup(self, mapping: dict[str, Any], key: str, follow: bool = True) -> None:
        self.guards.append(Guard(replay.LOOKUP, mapping, key, expected=mapping.get(key, ABSENT), name=key))
        self._queue += [(mapping.get(key), key)] * follow

    def _attribute(self, holder: object, key: str, name: str) -> None:
        self.guards.append(Guard(replay.ATTRIBUTE, holder, key, expected=attribute(holder, key), name=name))
        self._queue.append((attribute(holder, key), name))


def _read_by_libraries(kind: type, state: dict[str, Any]) -> set[str]:
    """Return the attributes on which the methods that an object inherits from a library may depend."""
    if issubclass(kind, torch.optim.Optimizer):
        return {"state", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"}
    bases = [base for base in kind.__mro__ if is_library(base) and base is not nn.Module]
    if is_library(kind) and issubclass(kind, _READ_WHOLE):
        return state.keys() - _BOOKKEEPING
    if issubclass(kind, _DecoratorContextManager):  # such as `no_grad()`, which notes in itself the mode to go back to
        return set()
    return _MODULE_PARTS.union({"forward"}, *map(mentioned_by_methods, bases))


def is_setting(value: Any) -> bool:
    """Return whether an optimizer reads this entry of a group live."""
    numbers = value if type(value) in (tuple, list) and value else [value]
    return all(isinstance(each, int | float | np.floating) and not isinstance(each, bool) for each in numbers)


def _random_state(source: Any) -> object:
    if isinstance(source, np.random.Generator):
        return repr(source.bit_generator.state)
    if hasattr(source, "get_state"):
        _, keys, *rest = source.get_state()
        return keys.tobytes(), rest
    return None if isinstance(source, random.SystemRandom) else source.getstate()
