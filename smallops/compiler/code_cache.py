"""Loads native functions into the process: from the disk cache, or else by compiling them."""

import contextlib
import functools
import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, cast

from smallops.compiler import target
from smallops.compiler.dependencies import Dependencies
from smallops.compiler.primitives import link_name
from smallops.compiler.structs import Struct, keep_forever
from smallops.compiler.target import CompilerUnavailableError, llvm
from smallops.system.files import replace_file
from smallops.system.interruptions import fork_safe_lock, raise_if_from_a_signal
from smallops.system.notices import say_once

if TYPE_CHECKING:
    from llvmlite.binding import ExecutionEngine

_CHECKSUM_SIZE = hashlib.sha256().digest_size
_PATIENCE = 1.0  # seconds of compiling, after which a terminal is told

LOCK = fork_safe_lock()  # a child forked during a compilation would find Numba's and LLVM's locks held forever
_seconds_compiling = 0.0


def cache_directory() -> Path:
    if directory := os.environ.get("SMALLOPS_CACHE_DIR"):
        return Path(directory).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("smallops", appauthor=False)


def cached_files() -> list[Path]:
    return list(cache_directory().glob("*.bin"))


def is_writable() -> bool:
    trial = cache_directory() / f"trial-{os.getpid()}"
    try:
        replace_file(trial, b"")
        trial.unlink()
    except OSError:
        return False
    return True


def provide(name: str, address: int) -> None:
    """Give the address of an `External` to the code that is loaded from now on."""
    llvm().add_symbol(link_name(name), address)


@functools.cache
def load(function: Callable[..., int], parameters: tuple[object, ...]) -> int:
    """Return the address of `function`, compiled for parameters of the given native types."""
    with LOCK:
        dependencies = Dependencies(function, parameters)
        key = key_for([_toolchain(), *dependencies.description])
        symbol = link_name(key)
        for item in dependencies.items:
            if isinstance(item, Struct):
                provide(type(item).__name__, item.address)

        engine = _engine()
        if address := engine.get_function_address(symbol):
            return address
        if (code := read(key)) is None:
            write(key, code := _compile(cast(FunctionType, function), parameters, symbol))
        engine.add_object_file(llvm().ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine.get_function_address(symbol)


def _compile(function: FunctionType, parameters: tuple[object, ...], symbol: str) -> bytes:
    global _seconds_compiling
    if _seconds_compiling > _PATIENCE:
        say_once(f"compiling kernels for this machine. Later runs will find them in {cache_directory()}")
    start = time.perf_counter()
    try:
        from smallops.compiler.backend import compile_object

        return compile_object(function, parameters, symbol, target.machine())
    except Exception as error:  # a new LLVM may fail in any way, and torch still works
        raise_if_from_a_signal(error)
        raise CompilerUnavailableError(f"a kernel cannot be compiled ({error})") from error
    finally:
        _seconds_compiling += time.perf_counter() - start


def key_for(description: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(description).encode()).hexdigest()[:40]


def read(key: str) -> bytes | None:
    """Return the cached code, unless it is missing, damaged or another function's."""
    try:
        content = (cache_directory() / f"{key}.bin").read_bytes()
    except OSError:
        return None
    checksum = content[:_CHECKSUM_SIZE]
    code = content[_CHECKSUM_SIZE:]
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):  # where the cache cannot be written, smallops works without it
        replace_file(cache_directory() / f"{key}.bin", _checksum(key, code) + code)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


@functools.cache
def _toolchain() -> str:
    """Describe all that shapes object code besides its source."""
    compiler = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    versions = [sys.implementation.cache_tag, llvm().llvm_version_info]
    return repr([*versions, target.cpu(), hashlib.sha256(b"".join(compiler)).hexdigest()])


@functools.cache
def _engine() -> "ExecutionEngine":
    engine = llvm().create_mcjit_compiler(llvm().parse_assembly(""), target.machine())
    keep_forever(engine)
    return engine
