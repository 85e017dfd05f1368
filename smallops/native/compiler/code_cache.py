"""Loads native functions into the process: from the disk cache, or else by compiling them."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from smallops.native.compiler import target
from smallops.native.compiler.dependencies import Dependencies
from smallops.native.compiler.primitives import link_name
from smallops.native.compiler.structs import Struct, keep_forever
from smallops.native.compiler.target import CompilerUnavailableError, llvm
from smallops.native.files import replace_file
from smallops.native.interruptions import fork_safe_lock, raise_if_from_a_signal

if TYPE_CHECKING:
    from llvmlite.binding import ExecutionEngine

_CHECKSUM_SIZE = hashlib.sha256().digest_size

LOCK = fork_safe_lock()  # a child could never take the locks that Numba and LLVM hold meanwhile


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
        return _load(function, parameters)


def _load(function: Callable[..., int], parameters: tuple[object, ...]) -> int:
    dependencies = Dependencies(function, parameters)
    key = hashlib.sha256("\n".join([_toolchain(), *dependencies.description]).encode()).hexdigest()[:40]
    symbol = link_name(key)
    for item in dependencies.items:
        if isinstance(item, Struct):
            provide(type(item).__name__, item.address)

    engine = _engine()
    if address := engine.get_function_address(symbol):
        return address
    path = cache_directory() / f"{key}.bin"
    code = _read(path)
    if code is None:
        try:
            from smallops.native.compiler.backend import compile_object

            code = compile_object(function, parameters, dependencies.items, symbol, target.machine())
        except Exception as error:  # a new Numba may fail in any way, and torch still works
            raise_if_from_a_signal(error)
            raise CompilerUnavailableError(f"Numba cannot be used ({error})") from error
        _write(path, code)
    engine.add_object_file(llvm().ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(symbol)


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    """Return the cached code, unless it is missing, damaged or another function's."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
    return code if checksum == _checksum(path, code) else None


def _write(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError):  # where the cache cannot be written, smallops works without it
        replace_file(path, _checksum(path, code) + code)


@functools.cache
def _toolchain() -> str:
    """Describe all that shapes object code besides its source, without importing Numba."""
    if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
        raise CompilerUnavailableError("NUMBA_DISABLE_JIT is set")
    try:
        numba = importlib.util.find_spec("numba")
        if numba is None or numba.origin is None:
            raise ImportError("it is not installed")
        numba_version = Path(numba.origin).with_name("_version.py").read_text()
    except (ImportError, OSError, ValueError) as error:
        raise CompilerUnavailableError(f"Numba cannot be used ({error})") from error
    here = Path(__file__)
    sources = [
        here.with_name(name).read_text()
        for name in (here.name, "backend.py", "intrinsics.py", "lanes.py", "tiles.py", "target.py", "structs.py")
    ]
    settings = sorted(
        item
        for item in os.environ.items()
        if item[0].startswith("NUMBA_") and not item[0].endswith(("_CACHE_DIR", "_THREADS"))
    )
    versions = [sys.implementation.cache_tag, numba_version, llvm().llvm_version_info]
    return repr([*versions, target.cpu(), settings, sources])


@functools.cache
def _engine() -> "ExecutionEngine":
    engine = llvm().create_mcjit_compiler(llvm().parse_assembly(""), target.machine())
    keep_forever(engine)
    return engine
