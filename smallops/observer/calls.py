"""Guards a call. Python code is observed as it runs; compiled code is pure, has a model or is an obstacle."""

import collections
import functools
import types
from collections.abc import Iterator
from typing import Any, cast

import torch

from smallops.dispatch.function import NativeFunction, OpFunction
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.observer import allowed, models, objects
from smallops.observer.base_calls import BaseCalls
from smallops.observer.guards import ABSENT
from smallops.torch_internals import is_function_mode_enabled

_BOUND = (types.BuiltinFunctionType, types.MethodWrapperType)
_COMPILED = (*_BOUND, types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_OF_KEYWORDS = (dict, collections.OrderedDict, types.SimpleNamespace)  # these only store their keyword arguments

Resolved = tuple[Any, tuple[object, ...], dict[str, object]]  # a function and its arguments


class Calls(BaseCalls):
    """Finds the function at which each call arrives, and guards what that reads and writes."""

    def call(self, callee: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        function, args, kwargs = self.resolve(callee, args, kwargs)
        if type(function) is types.FunctionType or function is ABSENT:
            return
        given = (*args, *kwargs.values())
        if model := models.MODELS.get(function):
            model(self, *args, **kwargs)
        elif function in allowed.NOT_LOOKING:
            pass
        elif allowed.is_covered(function):
            self.tape.pin(() if function.__name__.startswith("_has_torch_function") else given)
        elif function in allowed.ITERATING and (function is not iter or len(args) == 1):
            for each in given:
                self.iterate(each)
        elif issubclass(type(function), type):
            self._construct(function, args if function in _OF_KEYWORDS else given)
        elif allowed.gives_values(function) and not is_function_mode_enabled():
            raise UnrecordableError(Code.RAW_VALUES, f"it uses `.{function.__name__}`, which a recording cannot follow")
        elif allowed.is_torch_op(function) or allowed.gives_values(function):
            self.hand_to_torch(given)
        elif allowed.is_query(function):
            models.query(self, function, args, kwargs)
        elif not (args and models.method(self, allowed.owner_of(function), function.__name__, *args)):
            if not allowed.is_pure(function):
                raise UnrecordableError(
                    Code.COMPILED_CALL, f"it calls `{self.name(callee, *args[:1])}`, which a replay would not"
                )
            self.hand_over(given, freely=True)

    def resolve(self, function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> Resolved:
        """Return the function, class or unbound compiled method at which a call arrives, with its arguments there.

        The function is `ABSENT` if there is nothing more to look at.
        """
        state = self.state
        kind = type(function)
        if kind is types.FunctionType:
            return function, args, kwargs
        if kind is types.MethodType:
            return self.resolve(function.__func__, (function.__self__, *args), kwargs)
        if issubclass(kind, _COMPILED):
            return *_unbound(function, args), kwargs
        if issubclass(kind, staticmethod) or kind.__name__ == "instancemethod":
            return self.resolve(function.__func__, args, kwargs)
        if issubclass(kind, OpFunction):
            self.hand_to_torch((*args, *kwargs.values()))
        if kind is objects.NUMPY_DISPATCHER:
            self.hand_over((args, kwargs), freely=True)
            return self.resolve(function._implementation, args, kwargs)  # noqa: SLF001 - NumPy's
        if hasattr(kind, "_numba_type_"):
            models.compiled_by_numba(self, function, args, kwargs)
            return ABSENT, args, kwargs
        if issubclass(kind, NativeFunction):  # within a mode, the entry passes the call on
            reference = function.__smallops__.reference
            source = state.source(function)
            return self.resolve(state.find(reference, source, until_named=True, owner=function), args, kwargs)
        method = state.special_method(function, "__call__")
        if method is functools.partial.__call__:
            state.contents(function.keywords)
            return self.resolve(function.func, function.args + args, function.keywords | kwargs)
        if method is ABSENT or (issubclass(kind, type) and type(method) is types.WrapperDescriptorType):
            return ABSENT if method is ABSENT else function, args, kwargs
        return self.resolve(method, args if type(method) is staticmethod else (function, *args), kwargs)

    def is_harmless(self, callee: object) -> bool:
        """Return whether compiled code may safely call something, with arguments that the observer never sees."""
        function, _, _ = self.resolve(callee, (), {})
        if type(function) is types.FunctionType or function in (len, bool, callable, *allowed.ITERATING):
            return True
        if function is ABSENT or function is type or function in models.MODELS or function is torch.from_numpy:
            return False
        if issubclass(type(function), type):
            return all(map(allowed.is_pure_class, self._compiled_bases(function)))
        is_reflective = function.__name__ in models.REFLECTIVE
        return not is_reflective and (allowed.is_torch_op(function) or allowed.is_pure(function))

    def is_python_class(self, kind: object) -> bool:
        """Return whether something is a class whose objects are made by Python code alone."""
        return issubclass(type(kind), type) and set(self._compiled_bases(cast(type, kind))) <= {object}

    def _construct(self, kind: type, given: tuple[object, ...]) -> None:
        if kind is type and len(given) == 1:
            self.state.type_of(given[0])
            return
        if len(given) == 1 and _keeps_items_as_they_are(kind, given[0]):
            self.iterate(given[0])
            return
        for base in self._compiled_bases(kind):
            if not allowed.can_construct(base):
                raise UnrecordableError(
                    Code.HIDDEN_STATE, f"it makes a `{self.state.source(kind)}`, whose state it cannot watch"
                )
            if issubclass(base, Iterator | collections.defaultdict):
                self.hand_over(given, freely=True)
            elif base is not object:
                self.operate(*given)

    def _compiled_bases(self, kind: type) -> list[type]:
        """Return the classes whose compiled `__new__` or `__init__` takes part in making an object."""
        methods = [self.state.class_attribute(kind, name) for name in ("__new__", "__init__")]
        owners = [allowed.owner_of(each) for each in methods if issubclass(type(each), _COMPILED)]
        return [owner if isinstance(owner, type) else kind for owner in owners]


def _unbound(function: Any, args: tuple[object, ...]) -> tuple[object, tuple[object, ...]]:
    receiver: Any = function.__self__ if issubclass(type(function), _BOUND) else None
    if type(function) is types.MethodWrapperType:
        return objects.class_dict(function.__objclass__)[function.__name__], (receiver, *args)
    for base in objects.bases(type(receiver)) if receiver is not None else ():
        method = objects.class_dict(base).get(function.__name__)
        if type(method) is types.MethodDescriptorType and method.__get__(receiver, type(receiver)) == function:
            return method, (receiver, *args)
    for base in objects.bases(receiver) if issubclass(type(receiver), type) else ():
        if type(method := objects.class_dict(base).get(function.__name__)) is types.ClassMethodDescriptorType:
            return method, args
    return function, args


def _keeps_items_as_they_are(kind: type, items: Any) -> bool:
    if kind is torch.Size:
        return type(items) in (tuple, list, torch.Size) and all(type(each) is int for each in items)
    return kind is type(items) is dict
