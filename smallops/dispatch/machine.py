"""What a measurement depends on: the CPU, and the versions of the libraries."""

import contextlib
import importlib.metadata
import platform
from pathlib import Path

import torch

from smallops.compiler.target import CompilerUnavailableError, llvm


def hardware() -> dict[str, str]:
    """Return what must be the same for thresholds to carry over."""
    found = {"cpu": _cpu_name(), "instructions": torch.backends.cpu.get_cpu_capability()}
    with contextlib.suppress(CompilerUnavailableError):
        found["core"] = llvm().get_host_cpu_name()  # Linux has no name for an Arm CPU
    return found


def gpu() -> dict[str, str]:
    """Return the GPU's name. It is never compared, since asking starts CUDA, after which a process cannot fork."""
    return {"gpu": torch.cuda.get_device_name()}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("numpy", "numba", "llvmlite", "smallops"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _cpu_name() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
