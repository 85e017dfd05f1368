"""Numba's side of a kernel. Only a kernel's first call imports this."""

import collections
import contextlib
import functools
import pickle
import sys
import types
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import compiler, config, ir, serialize
from numba.core.caching import NullCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.typing.templates import Signature, builtin_registry
from numba.np.numpy_support import as_dtype

from smallops.compiler import code_cache
from smallops.dispatch.trees import mapped
from smallops.jit import bounds, boxing, read_only
from smallops.jit.arrays import Returns
from smallops.jit.frozen import Frozen, Jitted, as_jitted, global_names, is_own_module
from smallops.jit.traits import RECURSION, Traits, traits_of
from smallops.native.abi.libtorch import MAX_RANK
from smallops.native.abi.probe import DTYPES
from smallops.observer.objects import stored_attribute
from smallops.system.interruptions import raise_if_from_a_signal
from smallops.system.notices import say_once

_SETTINGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "USING_SVML", "DEBUGINFO_DEFAULT", "ENABLE_AVX")
_PLAIN_TYPES = tuple(getattr(numba.types, name) for name in ("Array", "Number", "Boolean", "NoneType", "UnicodeType"))
_SCALARS = numba.types.Number, numba.types.Boolean, numba.types.NoneType, numba.types.UnicodeType
_ELEMENTS = set(map(numba.from_dtype, DTYPES.values()))
_WORDS = _ELEMENTS | {numba.int8, numba.int16, numba.uint16, numba.uint32}  # numbers that fit a word of a plan

_libraries = weakref.WeakValueDictionary[str, Any]()  # the code of each overload, by the name of its function


def dispatcher_for(jitted: Jitted, frozen: Frozen) -> Any:
    """Return a function that compiles itself for the arguments that it gets. `compile_first` sees to signatures."""
    if config.DISABLE_JIT:
        return jitted.function
    dispatcher = _Copies().function(jitted._replace(signatures=()), bool(jitted.options["boundscheck"]))
    dispatcher._cache = _DiskCache(frozen, jitted.options["boundscheck"])
    return dispatcher


@contextlib.contextmanager
def _locked() -> Iterator[None]:
    is_nested = global_compiler_lock.is_locked()  # then two threads could take the locks in both orders
    with contextlib.nullcontext() if is_nested else code_cache.LOCK, global_compiler_lock:
        yield


class _Dispatcher(CPUDispatcher):
    def add_overload(self, result: Any) -> None:
        _libraries[result.fndesc.llvm_func_name] = result.library
        super().add_overload(result)

    def compile(self, signature: object) -> object:
        with _locked(), boxing.linking_the_array_class(), contextlib.ExitStack() as held:
            if self.targetoptions.get("boundscheck"):
                held.enter_context(bounds.checked_everywhere())
            held.enter_context(read_only.enforced_for_flat())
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
        pipeline = read_only.enforcing(options.pop("pipeline_class", compiler.Compiler))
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
        self.traits: dict[object, Traits] = {}  # by the types of the arguments

    def has(self, signature: Any, context: Any) -> bool:
        return bool((key := self._key(signature, context)) and code_cache.read(key))

    def load_overload(self, signature: Any, context: Any) -> object:
        if (key := self._key(signature, context)) and (code := code_cache.read(key)):
            traits, parts = pickle.loads(code)
            result = compiler.CompileResult._rebuild(context, *parts)
            self.traits[result.signature.args] = Traits(*traits)
            return result
        say_once("compiling a kernel with Numba, which takes about a second")
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        traits = self.traits[result.signature.args] = traits_of(result, _libraries)
        key = self._key(signature, result.target_context)
        has_addresses = result.lifted or result.library.has_dynamic_globals  # valid only in this process
        if key and not has_addresses and RECURSION not in result.library.get_llvm_str():  # which would not link
            code_cache.write(key, serialize.dumps((tuple(traits), result._reduce())))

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
    if isinstance(kind, Signature):
        return _is_plain((kind.return_type, *kind.args))
    return isinstance(kind, (*_PLAIN_TYPES, numba.types.CPointer))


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


@_locked()
def compile_first(
    dispatcher: Any, choices: list[list[object]], declared: tuple[Any, ...]
) -> tuple[int, compiler.CompileResult, Traits]:
    """Compile for the first of some lists of arguments that will do. Return its index, its code and its traits.

    The last list has no read-only array. If signatures were `declared`, one of them must fit that.
    """
    signatures: list[Any] = [tuple(map(numba.typeof, each)) for each in choices]
    if declared:
        signatures = _as_declared(dispatcher, signatures, declared)
    is_cached = [dispatcher._cache.has(each, dispatcher.targetctx) for each in signatures]
    first = is_cached.index(True) if any(is_cached) else 0  # those before it failed in an earlier process
    for index in range(first, len(signatures) - 1):
        try:
            return index, *compile_for(dispatcher, signatures[index])
        except Exception as error:  # Numba refuses some writes to a read-only array by accident
            raise_if_from_a_signal(error)
    return len(signatures) - 1, *compile_for(dispatcher, signatures[-1])


def compile_for(dispatcher: Any, signature: Any) -> tuple[compiler.CompileResult, Traits]:
    dispatcher.compile(signature)
    result = dispatcher.overloads[getattr(signature, "args", signature)]
    traits = dispatcher._cache.traits[result.signature.args]
    return result, traits._replace(is_closed=traits.is_closed and not dispatcher.targetoptions.get("nogil"))


@_locked()
def scalar_result(dispatcher: Any, dtype: np.dtype[Any], count: int, declared: tuple[Any, ...]) -> object:
    given = (numba.from_dtype(dtype),) * count
    signature = _as_declared(dispatcher, [given], declared)[0] if declared else given
    kind = numba.types.unliteral(compile_for(dispatcher, signature)[0].signature.return_type)
    return as_dtype(kind) if isinstance(kind, numba.types.Number | numba.types.Boolean) else kind


def loop_on_pointers(dispatcher: Any, dtypes: list[np.dtype[Any]]) -> tuple[int, Traits]:
    """Compile a function of a count and some pointers. Return the address of its code, in Numba's own convention."""
    pointers = (numba.types.CPointer(numba.from_dtype(each)) for each in dtypes)
    code, traits = compile_for(dispatcher, (numba.int64, *pointers))
    with _locked():
        return code.library.get_pointer_to_function(code.fndesc.llvm_func_name), traits


def _as_declared(dispatcher: Any, choices: list[tuple[Any, ...]], declared: tuple[Any, ...]) -> list[Signature]:
    """Return for each list of types the declared signature that fits, with the same arrays read-only."""
    dispatcher.typingctx.refresh()
    chosen = dispatcher.typingctx.resolve_overload(dispatcher.py_func, declared, choices[-1], {}, allow_ambiguous=False)
    if chosen is None:
        raise TypeError(f"{dispatcher.py_func.__name__}() has no signature for {', '.join(map(str, choices[-1]))}")

    def like(wanted: Any, given: Any) -> Any:
        return wanted.copy(readonly=True) if isinstance(wanted, numba.types.Array) and not given.mutable else wanted

    return [chosen.return_type(*map(like, chosen.args, each)) for each in choices]


def returns_of(code: compiler.CompileResult) -> Returns:
    kind = code.signature.return_type
    is_tuple = isinstance(kind, numba.types.BaseTuple)
    parts = [numba.types.unliteral(each) for each in (kind if is_tuple else [kind])]
    leaves = [each.type if isinstance(each, numba.types.Optional) else each for each in parts]
    arrays = [each for each in leaves if isinstance(each, numba.types.Array)]
    are_scalars = (isinstance(each, _SCALARS) for each in leaves if each not in arrays)
    is_flat = all(are_scalars) and all(each.ndim <= MAX_RANK and each.dtype in _ELEMENTS for each in arrays)
    is_fixed = kind == numba.types.none or all(each in arrays or each in _WORDS for each in parts)
    return Returns(is_flat, isinstance(kind, numba.types.BaseNamedTuple), is_flat and is_fixed, bool(arrays))
