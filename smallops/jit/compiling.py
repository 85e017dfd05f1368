"""Numba's side of a kernel. Only a kernel's first call imports this."""

import collections
import contextlib
import functools
import pickle
import sys
import types
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import compiler, config, ir, serialize
from numba.core.caching import NullCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.typing.templates import builtin_registry

from smallops.compiler import code_cache
from smallops.dispatch.trees import mapped
from smallops.jit import bounds
from smallops.jit.frozen import Frozen, Jitted, as_jitted, global_names, is_own_module
from smallops.observer.objects import stored_attribute
from smallops.system.interruptions import raise_if_from_a_signal
from smallops.system.notices import say_once

_SETTINGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "USING_SVML", "DEBUGINFO_DEFAULT", "ENABLE_AVX")
_RECURSION = ".numba.unresolved$"  # marks a call that Numba links late, and fails to link in cached code
_PLAIN_TYPES = tuple(getattr(numba.types, name) for name in ("Array", "Number", "Boolean", "NoneType", "UnicodeType"))


def dispatcher_for(jitted: Jitted, frozen: Frozen) -> Any:
    """Return a function that compiles itself for the arguments that it gets."""
    if config.DISABLE_JIT:
        return jitted.function
    dispatcher = _Copies().function(jitted, bool(jitted.options["boundscheck"]))
    dispatcher._cache = _DiskCache(frozen, jitted.options["boundscheck"])
    return dispatcher


class _Dispatcher(CPUDispatcher):
    def compile(self, signature: object) -> object:
        with contextlib.ExitStack() as held:
            if not global_compiler_lock.is_locked():  # or two threads could take the locks in both orders
                held.enter_context(code_cache.LOCK)
            held.enter_context(global_compiler_lock)
            if self.targetoptions.get("boundscheck"):
                held.enter_context(bounds.checked_everywhere())
            return super().compile(signature)


class _Copies:
    """Copies of a kernel and of its helpers, since the program's own may have been compiled without bounds checks."""

    def __init__(self) -> None:
        self._made: dict[object, Any] = {}

    def function(self, jitted: Jitted, checks: bool) -> Any:
        original, options, signatures = jitted
        if (key := (original, checks, repr((options, signatures)))) in self._made:
            return self._made[key]
        variables: dict[str, object] = {"__name__": original.__globals__.get("__name__")}
        cells = tuple(types.CellType() for _ in original.__closure__ or ())
        function = types.FunctionType(original.__code__, variables, original.__name__, original.__defaults__, cells)
        # Numba names machine code after its function, and would confuse cached code with other code of that name.
        function.__qualname__ = f"{Frozen(jitted).digest[:20]}_{checks:d}.{original.__name__}"
        options = {**options, "boundscheck": checks or options.get("boundscheck"), "nopython": True}
        if checks:
            options.pop("parallel", None)  # an error in another thread would be lost
        pipeline = options.pop("pipeline_class", compiler.Compiler)
        dispatcher = self._made[key] = _Dispatcher(function, options.pop("locals", {}), options, pipeline)
        for name in original.__globals__.keys() & global_names(original.__code__):
            variables[name] = self._value(original.__globals__[name], checks)
        for cell, its_own in zip(cells, original.__closure__ or (), strict=True):
            cell.cell_contents = self._value(stored_attribute(its_own, "cell_contents"), checks)
        for signature in signatures:
            dispatcher.compile(signature)
        if signatures:
            dispatcher.disable_compile()
        return dispatcher

    def _value(self, value: Any, checks: bool) -> object:
        if isinstance(value, tuple):
            return mapped(lambda each: self._value(each, checks), value)
        if jitted := as_jitted(value):
            return self.function(jitted, checks)
        if not is_own_module(value):
            return value
        if (key := (value, checks)) not in self._made:
            self._made[key] = _Module(value, functools.partial(self._value, checks=checks))
        return self._made[key]


class _Module(types.ModuleType):
    """Stands for one of the program's modules, and gives copies of the helpers in it."""

    def __init__(self, module: types.ModuleType, copied: Any) -> None:
        super().__init__(module.__name__)
        vars(self)["__getattr__"] = lambda name: copied(getattr(module, name))


class _DiskCache(NullCache):
    """A cache of compiled kernels. Numba's own would miss a change to a global, a closure or another file."""

    def __init__(self, frozen: Frozen, checks_bounds: bool) -> None:
        self._frozen = frozen
        self._checks_bounds = checks_bounds

    def has(self, signature: Any, context: Any) -> bool:
        return bool((key := self._key(signature, context)) and code_cache.read(key))

    def load_overload(self, signature: Any, context: Any) -> object:
        if (key := self._key(signature, context)) and (code := code_cache.read(key)):
            return compiler.CompileResult._rebuild(context, *pickle.loads(code))
        say_once("compiling a kernel with Numba, which takes about a second")
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        key = self._key(signature, result.target_context)
        has_addresses = result.lifted or result.library.has_dynamic_globals  # valid only in this process
        if key and not has_addresses and _RECURSION not in result.library.get_llvm_str():
            code_cache.write(key, serialize.dumps(result._reduce()))

    def _key(self, signature: Any, context: Any) -> str | None:
        context.refresh()
        if self._frozen.has_unknown_value or not _is_plain(signature) or _has_extensions():
            return None
        versions = sys.implementation.cache_tag, numba.__version__, np.__version__, context.codegen().magic_tuple()
        settings = [self._checks_bounds or config.BOUNDSCHECK, *(getattr(config, name, None) for name in _SETTINGS)]
        return code_cache.key_for([self._frozen.digest, repr((signature, versions, settings)), *_own_sources()])


@functools.cache
def _own_sources() -> list[str]:
    return [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]


def _is_plain(kind: Any) -> bool:
    """Return whether a type's name says all about it."""
    if type(kind) in (tuple, numba.types.Tuple, numba.types.UniTuple):
        return all(map(_is_plain, kind))
    return isinstance(kind, _PLAIN_TYPES)


def _has_extensions() -> bool:
    """Return whether the program has taught Numba a function or a method, whose code the key would not cover."""
    templates = (*builtin_registry.functions, *builtin_registry.attributes)
    modules = {each._overload_func.__module__ for each in templates if hasattr(each, "_overload_func")}
    return not all(each.startswith("numba.") for each in modules - {None})  # None is for some that Numba generates


def assigned(function: object) -> set[str]:
    """Return the parameters whose elements a function assigns to, directly or through a view."""
    code = compiler.run_frontend(function)
    statements = [each for block in code.blocks.values() for each in block.body]
    sources = collections.defaultdict[str, list[str]](list)
    for each in statements:
        if isinstance(each, ir.Assign):
            is_part = isinstance(each.value, ir.Expr) and each.value.op in ("getitem", "static_getitem")
            source = each.value.value if is_part else each.value
            sources[each.target.name] += [source.name] if isinstance(source, ir.Var) else []
    pending = [each.target.name for each in statements if isinstance(each, ir.SetItem | ir.StaticSetItem)]
    for name in pending:  # it grows meanwhile
        pending += [source for source in sources[name] if source not in pending]
    return set(pending) & set(code.arg_names)


def compile_first(dispatcher: Any, choices: list[list[object]]) -> int:
    """Compile for the first of some lists of arguments that will do, and return its index."""
    signatures = [tuple(map(numba.typeof, each)) for each in choices]
    is_cached = [dispatcher._cache.has(each, dispatcher.targetctx) for each in signatures]
    first = is_cached.index(True) if any(is_cached) else 0  # those before it failed in an earlier process
    for index in range(first, len(signatures) - 1):
        try:
            dispatcher.compile(signatures[index])
            return index
        except Exception as error:  # Numba refuses some writes to a read-only array by accident
            raise_if_from_a_signal(error)
    dispatcher.compile(signatures[-1])
    return len(signatures) - 1
