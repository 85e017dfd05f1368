"""What a call reads and writes. Python code is observed as it runs; compiled code is pure, is modelled, or stops it."""

import abc
import collections
import contextvars
import functools
import gc
import logging
import operator
import random
import re
import string
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from smallops.dispatch.function import NativeFunction, OpFunction
from smallops.fusion.capture import allowed, attributes, objects, substitutes
from smallops.fusion.capture.guards import ABSENT
from smallops.fusion.capture.state import State
from smallops.fusion.capture.switches import Generators
from smallops.fusion.graph import UnrecordableError
from smallops.fusion.numbers import is_stand_in, pinned

Args, Kwargs = tuple[Any, ...], dict[str, Any]

_BOUND = (types.BuiltinFunctionType, types.MethodWrapperType)
_COMPILED = (*_BOUND, types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
_LOOKING_UP = {"__getitem__", "get", "__contains__"}
_STORING = {"append", "appendleft", "insert", "pop", "popleft", "popitem", "clear", "__setitem__", "__delitem__"}
_SHALLOW = {*_STORING, "__iter__", "__reversed__", "__len__", "__getitem__", "keys", "values", "items", "copy"}
# These only tell which line to blame. Whether anything has changed is judged by the guards.
_CHANGING = {*_STORING, "add", "discard", "extend", "move_to_end", "remove", "reverse", "rotate", "sort", "update"}
_COPYING = {"__reduce_ex__", "__reduce__", "__getstate__", "__dir__"}
_NUMPY_DISPATCHER, _LEGACY_TENSOR_TYPE = type(np.sum), type(torch.FloatTensor)
_STANDING_FOR_ANOTHER = (super, types.MethodType)
_COMPILED_RANDOM = random.Random.__base__


class Calls:
    """Each method looks at what is about to happen, and raises `UnrecordableError` if a replay could not stand for it."""

    def __init__(self, state: State, generators: Generators) -> None:
        self._state, self._generators = state, generators
        self._attributes_read: set[tuple[int, int, str]] = set()
        self._models: dict[Any, Callable[..., Any]] = {
            getattr: lambda holder, name, *_: self.get_attribute(holder, name),
            hasattr: self.get_attribute,
            setattr: lambda holder, *rest: self.special(holder, "__setattr__", *rest),
            delattr: lambda holder, name: self.special(holder, "__delattr__", name),
            vars: lambda holder: self.get_attribute(holder, "__dict__"),
            dir: lambda holder: self.special(holder, "__dir__"),
            len: self.measure,
            bool: self.measure,
            isinstance: self._is_instance,
            issubclass: self._is_instance,
            operator.getitem: lambda holder, key: self.special(holder, "__getitem__", key),
            operator.is_: self.compare_identities,
            operator.is_not: self.compare_identities,
            property.__get__: lambda member, *rest: self._accessor(member, "fget", *rest[:1]),
            property.__set__: lambda member, *rest: self._accessor(member, "fset", *rest),
            property.__delete__: lambda member, holder: self._accessor(member, "fdel", holder),
            types.MemberDescriptorType.__get__: self._stored_directly,
            types.GetSetDescriptorType.__get__: self._stored_directly,
            str.format: self._format,
            weakref.ref.__call__: self._dereference,
            contextvars.ContextVar.get: self._context_variable,
            objects.CACHED_FUNCTION.__call__: self._cached,
            torch.Generator.get_state: generators.get_state,
            torch.Generator.set_state: lambda which, to: generators.set_state(which, to, self._is_old(to)),
            warnings.warn: self._warn,
        }

    # What the interpreter asks of objects

    def special(self, holder: Any, name: str, *args: Any) -> None:
        """The interpreter calls a special method, or raises for want of one."""
        if type(holder) is dict and name in _LOOKING_UP and type(args[0]) is str:  # by far the commonest
            self._state.entry(holder, args[0])
            return
        method = self._state.special_method(holder, name)
        if type(method) is not types.FunctionType and method is not ABSENT and method is not None:
            binds = objects.class_attribute(type(method), "__get__") is not ABSENT
            is_wrapper = issubclass(type(method), staticmethod | classmethod)
            self.call(
                method.__func__ if is_wrapper else method, (holder, *args) if binds and not is_wrapper else args, {}
            )

    def get_attribute(self, holder: Any, name: str) -> None:
        kind = type(holder)
        # Of an object that the call has made, only its class is guarded.
        is_own = self._state.has(holder) or self._state.is_argument(holder)
        if type(name) is str and kind not in _STANDING_FOR_ANOTHER:
            if (read := (id(holder) if is_own else 0, id(kind), name)) in self._attributes_read:
                return
            self._attributes_read.add(read)
        getter = self._state.special_method(holder, "__getattribute__")
        if type(getter) is types.WrapperDescriptorType and getter.__name__ == "__getattribute__":
            self.follow(attributes.read(self._state, holder, name) if isinstance(name, str) else None)
        else:
            self._state.special_method(holder, "__getattr__")
            self.special(holder, "__getattribute__", name)

    def follow(self, call: attributes.Call | None) -> None:
        if call and call[0] is not ABSENT:
            self.call(*call, {})

    def measure(self, item: Any = None) -> None:
        """Its length or its truth is asked for."""
        if type(item) in (*_MAPPINGS, list):
            self._state.length(item)
        elif type(item) not in objects.PLAIN_ATOMS:
            self.special(item, "__bool__")
            self.special(item, "__len__")

    def iterate(self, item: Any) -> None:
        if type(item) not in objects.PLAIN_ATOMS:
            self._state.special_methods(item)
            self._state.contents(item)

    def compare_identities(self, first: Any, second: Any) -> None:
        for one, other in ((first, second), (second, first)):
            if self._state.is_argument(one):
                self._state.identity(other)

    def hand_over_operands(self, *operands: Any) -> None:
        """An operator calls none of them, but it may compare, print or join all that they hold."""
        for each in operands:
            if type(each) not in objects.PLAIN_ATOMS:
                self._state.contents(each)
                self.hand_over(each, may_be_used=False)
                if issubclass(type(each), types.SimpleNamespace):
                    self.hand_over(each)

    def hand_over(self, value: Any, may_be_used: bool = True, seen: set[int] | None = None) -> None:
        """Compiled code is given a value, and may look at all that it holds.

        If it `may_be_used`, it may also be called or have its hidden state read. Without that, only operators apply.
        """
        state, kind = self._state, type(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            state.special_methods(value)
            return
        if kind in (tuple, list, dict) and id(value) not in state.found and seen is None:  # most are arguments
            for each in value.values() if kind is dict else value:
                if type(each) not in objects.PLAIN_ATOMS:
                    self.hand_over(each, may_be_used, {id(value)})
            return
        if kind in objects.PLAIN_ATOMS or id(value) in (seen := set() if seen is None else seen):
            return
        seen.add(id(value))
        state.special_methods(value)
        if issubclass(kind, torch.Tensor) or substitutes.is_substitute(value):
            return
        is_hidden = objects.hides_state(kind)
        if may_be_used or not is_hidden or objects.has_content(kind):
            state.contents(value)
        held = objects.items_of(value) + objects.parts(value)
        if issubclass(kind, types.SimpleNamespace) and may_be_used:
            held += attributes.read_all(state, value) + list(vars(value).values())
        elif issubclass(kind, Iterator) and is_hidden and kind is not types.GeneratorType:
            held += gc.get_referents(value)
        elif may_be_used and callable(value) and not self.is_harmless(value):
            raise UnrecordableError(f"it has compiled code call `{self._name(value)}`, which it cannot watch")
        if may_be_used and id(value) in state.found and issubclass(kind, (dict, np.ndarray, *objects.SEQUENCES)):
            state.write(value, is_certain=False)
        for each in held:
            self.hand_over(each, may_be_used, seen)

    # Calls

    def call(self, function: Any, args: Args, kwargs: Kwargs) -> None:
        function, args, kwargs = self.resolve(function, args, kwargs)
        if type(function) is types.FunctionType or function is ABSENT:
            return
        if model := self._models.get(function):
            model(*args, **kwargs)
        elif function in allowed.NOT_LOOKING:
            pass
        elif function in allowed.ITERATING and (function is not iter or len(args) == 1):
            for each in (*args, *kwargs.values()):
                self.iterate(each)
        elif issubclass(type(function), type):
            self._construct(function, args, kwargs)
        elif allowed.is_torch_op(function):
            if allowed.gives_values(function):
                raise UnrecordableError(f"it uses `.{function.__name__}`, which a recording cannot follow")
            self.hand_over((*args, *kwargs.values()), may_be_used=False)
        elif allowed.is_covered(function):
            pass
        elif allowed.is_query(function):
            self._query(function, args, kwargs)
        elif not (args and self._method(allowed.owner_of(function), function.__name__, *args)):
            if not allowed.is_pure(function):
                raise UnrecordableError(f"it calls `{self._name(function, *args[:1])}`, which a replay would not")
            self.hand_over((args, kwargs))

    def resolve(self, function: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        """Return the function, class or unbound compiled method at which a call arrives, with its arguments there."""
        state, kind = self._state, type(function)
        if kind is types.FunctionType:
            return function, args, kwargs
        if kind is types.MethodType:
            return self.resolve(function.__func__, (function.__self__, *args), kwargs)
        if issubclass(kind, _COMPILED):
            return (*_unbound(function, args), kwargs)
        if kind is _NUMPY_DISPATCHER:
            self.hand_over((args, kwargs))
            return self.resolve(function._implementation, args, kwargs)
        if issubclass(kind, NativeFunction):
            if issubclass(kind, OpFunction):
                self.hand_over((args, kwargs), may_be_used=False)
            return self.resolve(state.find(function._twin, state.source(function), until_named=True), args, kwargs)
        if hasattr(kind, "_numba_type_"):
            self._compiled_by_numba(function, args, kwargs)
            return ABSENT, args, kwargs
        method = state.special_method(function, "__call__")
        if method is functools.partial.__call__:
            state.contents(function.keywords)
            return self.resolve(function.func, function.args + args, function.keywords | kwargs)
        if issubclass(kind, type) and type(method) is types.WrapperDescriptorType:
            return function, args, kwargs
        if issubclass(kind, staticmethod) or kind.__name__ == "instancemethod":
            return self.resolve(function.__func__, args, kwargs)
        if type(method) is staticmethod:
            return self.resolve(method, args, kwargs)
        return (ABSENT, args, kwargs) if method is ABSENT else self.resolve(method, (function, *args), kwargs)

    def is_harmless(self, function: Any) -> bool:
        """Return whether compiled code may call this with arguments that are never seen."""
        if hasattr(type(function), "_numba_type_"):
            return False
        function = self.resolve(function, (), {})[0]
        if type(function) is types.FunctionType or function in (len, bool, operator.getitem, *allowed.ITERATING):
            return True
        if function in self._models or function is type:
            return False
        if issubclass(type(function), type):
            return all(map(allowed.is_pure_class, self._compiled_constructors(function)))
        is_reflective = function.__name__ in ("__getattribute__", "__setattr__", "__delattr__", *_COPYING)
        return not is_reflective and (allowed.is_torch_op(function) or allowed.is_pure(function))

    def _construct(self, kind: type, args: Args, kwargs: Kwargs) -> None:
        if kind is type and len(args) == 1:
            self._state.type_of(args[0])
            return
        for owner in self._compiled_constructors(kind):
            is_tensor = issubclass(owner, torch._C.TensorBase) or type(owner) is _LEGACY_TENSOR_TYPE
            is_known = owner in (operator.attrgetter, operator.methodcaller, _COMPILED_RANDOM, torch.Generator)
            if not (is_tensor or is_known or allowed.is_pure_class(owner)):
                raise UnrecordableError(f"it makes a {self._name(kind)}, whose state it cannot watch")
            if issubclass(owner, Iterator | collections.defaultdict):
                self.hand_over((args, kwargs))
            elif owner is not object:
                self.hand_over_operands(*args, *kwargs.values())

    def _compiled_constructors(self, kind: type) -> list[type]:
        methods = [self._state.class_attribute(kind, name) for name in ("__new__", "__init__")]
        owners = [allowed.owner_of(each) for each in methods if issubclass(type(each), _COMPILED)]
        return [owner if isinstance(owner, type) else kind for owner in owners]

    def _method(self, owner: Any, name: str, receiver: Any, *args: Any) -> bool:
        """Return True if it is a method of which more is known than that it reads all it is given."""
        state = self._state
        if name == "__getattribute__" and len(args) == 1:
            self.follow(attributes.read(state, receiver, args[0]))
        elif name in ("__setattr__", "__delattr__") and args:
            self.follow(attributes.write(state, receiver, *args))
        elif name in _COPYING and owner in (object, type, types.ModuleType, types.SimpleNamespace, *_MAPPINGS):
            self.iterate(receiver)
            for each in (receiver, *(objects.bases(type(receiver)) if name == "__dir__" else ())):
                attributes.read_all(state, each)
        elif owner is types.MappingProxyType and name in _LOOKING_UP:
            self.special(*objects.parts(receiver), name, *args)
        elif owner in _MAPPINGS and issubclass(type(receiver), dict):
            self._dict_method(name, receiver, *args)
        elif owner in (*objects.SEQUENCES, tuple, frozenset) and issubclass(type(receiver), owner):
            self._sequence_method(name, receiver, *args)
        elif type(receiver) is torch._C.ScriptFunction and name == "__call__":
            self._scripted(receiver, *args)
        elif receiver is vars(logging)["_lock"]:  # it protects only what is guarded anyway
            pass
        elif owner is _COMPILED_RANDOM:
            return not state.has(receiver) and (name != "seed" or (bool(args) and args[0] is not None))
        elif owner is types.GeneratorType:
            state.contents(receiver)
        else:
            return False
        return True

    def _dict_method(self, name: str, mapping: dict[Any, Any], *args: Any) -> None:
        state = self._state
        if args and (name in _LOOKING_UP or name in ("__setitem__", "setdefault")):
            self.hand_over(key := _as_key(args[0]), may_be_used=False)
            if state.is_argument(key) and state.has(mapping):
                state.contents(mapping)
            is_new = state.entry(mapping, key) is ABSENT
            has_default = (
                name == "__getitem__" and is_new and state.special_method(mapping, "__missing__") is not ABSENT
            )
            if has_default or name == "__setitem__" or (name == "setdefault" and is_new):
                state.write(mapping, key if objects.is_plain_key(key) else ABSENT)
        elif name == "__len__":
            state.length(mapping)
        else:
            self._container_method(name, mapping, *args)

    def _sequence_method(self, name: str, items: Any, *args: Any) -> None:
        state, is_list = self._state, issubclass(type(items), list)
        if is_list and name == "__len__":
            state.length(items)
        elif is_list and name == "__getitem__" and args and type(index := _as_key(args[0])) is int:
            state.list_item(items, index)
        else:
            self._container_method(name, items, *args)

    def _container_method(self, name: str, container: Any, *args: Any) -> None:
        self._state.contents(container)
        if name not in _SHALLOW or (name == "__setitem__" and type(args[0]) is slice):
            self.hand_over_operands(container, *args)
        if name in _CHANGING:
            self._state.write(container)

    # Models

    def _accessor(self, member: property, name: str, *args: Any) -> None:
        accessor = objects.stored_attribute(member, name)
        if accessor is not None and args[0] is not None:
            self.call(self._state.find(accessor, name) if self._state.has(member) else accessor, args, {})

    def _stored_directly(self, member: Any, holder: Any, *_: Any) -> None:
        self.follow(attributes.read(self._state, holder, member.__name__))

    def _is_instance(self, item: Any, kinds: Any) -> None:
        kind = item if issubclass(type(item), type) else self._state.type_of(item)
        if objects.can_change(kind) and not issubclass(kind, torch.Tensor) and not is_stand_in(item):
            self._state.stored_attribute(kind, "__mro__")
            options = kinds if type(kinds) is tuple else getattr(kinds, "__args__", [kinds])
            if any(issubclass(type(each), abc.ABCMeta) for each in options):
                self._state.result_outside(abc.get_cache_token, (), "the registrations with abstract classes")

    def _format(self, template: str, /, *args: Any, **kwargs: Any) -> None:
        self.hand_over((args, kwargs), may_be_used=False)
        for _, field, _, _ in string.Formatter().parse(template):
            first, *names = (field or "").split(".")
            holder = kwargs.get(first, args[int(first or 0)] if first.isdigit() or (args and not first) else None)
            if len(names) > 1 or (names and ("[" in (field or "") or not (first or len(args) == 1))):
                raise UnrecordableError(f"it has `str.format` look up `{field}`")
            for name in names:
                self.get_attribute(holder, name)

    def _dereference(self, reference: Any) -> None:
        if self._state.has(reference):
            source = f"{self._state.source(reference)}()"
            self._state.result(reference, weakref.ref.__call__, (reference,), source)

    def _context_variable(self, variable: Any, *_: Any) -> None:
        self._state.result(variable, variable.get, (ABSENT,), f"{self._state.source(variable)}.get()")

    def _cached(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        """A hit depends on the cache alone. The guard makes the hit again, which keeps the entry as fresh as ever."""
        if not self._state.has(function):
            return
        args, kwargs, held = _as_key(args), pinned(kwargs), gc.get_referents(function)
        cache = next(each for each in reversed(held) if type(each) is dict and each is not vars(function))
        mark = next(each for each in reversed(held) if type(each) is object)
        key: Any = (*args, *([mark] if kwargs else []), *(each for pair in kwargs.items() for each in pair))
        if function.cache_parameters()["typed"]:
            key += tuple(map(type, (*args, *kwargs.values())))
        elif len(key) == 1 and type(key[0]) in (int, str):
            [key] = key
        for each in (*args, *kwargs.values()):
            if self._state.is_argument(each):
                self._state.find(each, "an argument")
        shown = [repr(each) if type(each) in objects.PLAIN_ATOMS else self._state.source(each) for each in args]
        source = f"{self._state.source(function)}({', '.join(shown + [f'{name}=...' for name in kwargs])})"
        if (
            self._state.result(function, lambda: function(*args, **kwargs) if key in cache else ABSENT, (), source, key)
            is ABSENT
        ):
            self._state.in_library = True
            self._state.write(function, key)
            self.call(self._state.find(function.__wrapped__, source), args, kwargs)

    def _scripted(self, function: Any, *args: Any) -> None:
        self.hand_over(args, may_be_used=False)
        if re.search(r"prim::Print|aten::(manual_seed|save)", str(function.inlined_graph)):
            raise UnrecordableError(f"the scripted function `{function.name}` prints, saves or seeds")

    def _compiled_by_numba(self, function: Any, args: Args, kwargs: Kwargs) -> None:
        """A kernel is a step of the plan. Numba freezes the variables of any other function, so its names tell all."""
        self.hand_over((args, kwargs))
        if hasattr(function, "py_func") and not allowed.is_arithmetic(function.py_func):
            raise UnrecordableError(
                f"it calls `{function.__name__}`, which Numba compiled: make it a `smallops.kernel`"
            )

    def _query(self, function: Any, args: Args, kwargs: Kwargs) -> None:
        if any(issubclass(type(each), torch.Tensor) for each in args):
            return  # every tensor of a recording is a plain one
        query = functools.partial(function, **kwargs) if kwargs else function
        if not objects.is_plain_key(args) or type(query(*args)) not in objects.PLAIN_ATOMS:
            raise UnrecordableError(f"it calls `{self._name(function)}`, whose answer it cannot watch")
        self._state.result_outside(query, args, f"{self._name(function)}()")

    def _warn(self, message: Any, category: Any = None, *_: Any, **__: Any) -> None:
        """Under most filters, only the first call would show it."""
        category = type(message) if isinstance(message, Warning) else category or UserWarning
        self._state.result_outside(_warning_filters, (), "warnings.filters")
        for action, text, kind, module, line in _warning_filters():
            if issubclass(category, kind) and (text is None or re.match(text, str(message))):
                if action in ("always", "all"):
                    raise UnrecordableError("it gives a warning, which the filters show at each call")
                if module is None and not line:
                    break

    def _is_old(self, item: object) -> bool:
        return self._state.has(item) or self._state.is_argument(item)

    def _name(self, function: Any, receiver: Any = None) -> str:
        name = getattr(function, "__name__", type(function).__name__)
        if hasattr(function, "__objclass__") and name == "__call__":
            return getattr(receiver, "__name__", None) or self._state.source(receiver)
        if hasattr(function, "__objclass__"):
            is_found = id(receiver) in self._state.found
            return f"{self._state.source(receiver) if is_found else function.__objclass__.__name__}.{name}"
        module = {"posix": "os", "nt": "os"}.get(module := str(getattr(function, "__module__", "")), module)
        return name if module in ("builtins", "None", "io", "_io") else f"{module}.{name}"


def _unbound(function: Any, args: Args) -> tuple[Any, Args]:
    receiver = function.__self__ if issubclass(type(function), _BOUND) else None
    if type(function) is types.MethodWrapperType:
        return objects.class_dict(function.__objclass__)[function.__name__], (receiver, *args)
    for base in objects.bases(type(receiver)) if receiver is not None else ():
        method = objects.class_dict(base).get(function.__name__)
        if type(method) is types.MethodDescriptorType and method.__get__(receiver, type(receiver)) == function:
            return method, (receiver, *args)
    if issubclass(type(receiver), type):  # a class method, which is bound to the subclass
        for base in objects.bases(receiver):
            if type(method := objects.class_dict(base).get(function.__name__)) is types.ClassMethodDescriptorType:
                return method, args
    return function, args


def _as_key(value: Any) -> Any:
    return pinned(value) if is_stand_in(value) or type(value) is tuple else value


def _warning_filters() -> tuple[Any, ...]:
    return tuple(warnings.filters)
