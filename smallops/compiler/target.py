"""The CPU that native code is compiled for: this one, unless Numba's variables name a lesser one."""

import functools
import os
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from llvmlite.binding import TargetMachine


class CompilerUnavailableError(Exception):
    """llvmlite is missing, broken or disabled, or a function cannot be compiled."""


class Vectors(NamedTuple):
    size: int  # in bytes
    registers: int


@functools.cache
def llvm() -> ModuleType:
    if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
        raise CompilerUnavailableError("NUMBA_DISABLE_JIT is set")
    try:
        import llvmlite.binding as binding
    except (ImportError, OSError) as error:
        raise CompilerUnavailableError(f"llvmlite cannot be used ({error})") from error
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.cache
def cpu() -> tuple[str, str, str]:
    """Return the target CPU's triple, name and features."""
    name = os.environ.get("NUMBA_CPU_NAME", llvm().get_host_cpu_name())
    features = "" if name == "generic" else llvm().get_host_cpu_features().flatten()
    return llvm().get_process_triple(), name, os.environ.get("NUMBA_CPU_FEATURES", features)


@functools.cache
def vectors() -> Vectors:
    triple, _, features = cpu()
    if not triple.startswith("x86"):
        return Vectors(16, 32)
    has = features.split(",").__contains__
    return Vectors(64, 32) if has("+avx512f") else Vectors(32 if has("+avx") or has("+avx2") else 16, 16)


def machine() -> "TargetMachine":
    triple, name, features = cpu()
    target = llvm().Target.from_triple(triple)
    return target.create_target_machine(name, features, opt=3, codemodel="jitdefault", jit=True)
