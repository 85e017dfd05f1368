"""Tells the program's code from a library's by its file, and lists the library code that is not observed."""

import builtins
import functools
import importlib.util
import inspect
import itertools
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from smallops.dispatch.obstacles import SourceLine
from smallops.dispatch.trees import Args, Kwargs
from smallops.dispatch.warned import PACKAGE_FOLDER
from smallops.system.trust import Trust, declared_for, trusted

_STANDARD, _TORCH, _NUMPY = (os.path.dirname(module.__file__ or "") for module in (os, torch, np))
_NUMBA = os.path.dirname(getattr(importlib.util.find_spec("numba"), "origin", None) or "numba/")  # without importing it
_ROOTS = {"smallops": PACKAGE_FOLDER, "torch": _TORCH, "numpy": _NUMPY, "numba": _NUMBA, "python": _STANDARD}
_INSTALLED = ("python/site-packages/", "python/dist-packages/")

# Other libraries' code whose effect is accounted for in another way. The rest is observed like the program's.
_SKIPPED = (
    # This leads to the capture's modes, which see the op.
    *("torch/overrides.py", "torch/_ops.py", "torch/autograd/__init__.py"),
    *("torch/autograd/graph.py:_engine_run_backward", "torch/autograd/graph.py:saved_tensors_hooks."),
    "torch/utils/_python_dispatch.py:is_in_",
    # This sets one of torch's switches for a block, and `switches` checks that it is put back.
    *("torch/autograd/grad_mode.py", "torch/amp/autocast_mode.py:autocast.__", "numpy/_core/_ufunc_config.py"),
    *("numpy/core/_ufunc_config.py", "torch/nn/attention/__init__.py:sdpa_kernel"),
    *("torch/backends/cudnn/__init__.py:flags", "torch/backends/mkldnn/__init__.py:flags"),
    # This talks to a compiler or a profiler, under which no recording is made or replayed.
    *("torch/_compile.py", "torch/compiler/", "torch/autograd/profiler.py:record_function."),
    *("torch/_dynamo/eval_frame.py:DisableContext.", "torch/_dynamo/compiled_autograd.py:_disable"),
    "torch/_dynamo/mutation_guard.py:GenerationTracker.tag",
    # This makes a class of its arguments.
    *("python/collections/__init__.py:namedtuple", "torch/autograd/function.py:FunctionMeta.__init__"),
)
_NOT_SKIPPED = (  # these pass on the program's own calls and lookups
    "python/collections/__init__.py:namedtuple.<locals>._",
    "torch/overrides.py:_get_current_function_mode",
)
_OF_WARNINGS = ("_showwarnmsg", "catch_warnings.", "simplefilter", "filterwarnings", "WarningMessage.")
_OPAQUE = (
    "python/importlib._bootstrap:_find_and_load",  # the import's entry in `sys.modules` is guarded
    "python/importlib._bootstrap:_get_module_lock.",
    "python/abc:ABCMeta.__instancecheck__",  # the count of registrations is guarded
    "python/abc:ABCMeta.__subclasscheck__",
    # `switches` guards the filters.
    *(f"python/{file}.py:{name}" for file in ("warnings", "_py_warnings") for name in _OF_WARNINGS),
    "python/dataclasses.py:_process_class",  # it adds methods to a class that has just been made
    "torch/_library/simple_registry.py",  # it only sets up dispatch
    "numba/core/dispatcher.py",  # it compiles, once
    "torch/_dynamo/utils.py:ExactWeakKeyDictionary.",  # once anything has been compiled, it lists every live module
    "python/typing.py:_tp_cache.",  # it gives an equal type, whether cached or not
)
_SKIPPED_FOR_LIBRARIES = ("python/uuid.py:uuid4",)  # `checkpoint` takes one as a key


@functools.lru_cache(maxsize=4096)
def library_path(file: str) -> str | None:
    """Return a path such as `torch/nn/functional.py` for a file of torch, NumPy, Numba, smallops or Python itself."""
    if file.startswith("<frozen "):
        return "python/" + file.removeprefix("<frozen ").removesuffix(">")
    for name, root in _ROOTS.items():
        if file.startswith(root + os.sep):
            path = name + file.removeprefix(root).replace(os.sep, "/")
            return None if path.startswith(_INSTALLED) else path
    return None


def is_library(code: CodeType) -> bool:
    return library_path(code.co_filename) is not None


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(PACKAGE_FOLDER + os.sep)


def is_library_namespace(namespace: dict[Any, object]) -> bool:
    file = dict.get(namespace, "__file__")
    return namespace is vars(builtins) or (type(file) is str and library_path(file) is not None)


def trust_in(code: CodeType) -> Trust:
    if (path := library_path(code.co_filename)) is None:
        return Trust.OBSERVED
    if is_ours(code):
        return declared_for(code) or Trust.OBSERVED
    name = f"{path}:{code.co_qualname}"
    if name.startswith(_OPAQUE):
        return Trust.OPAQUE
    if name.startswith(_SKIPPED_FOR_LIBRARIES):
        return Trust.SKIPPED_FOR_LIBRARIES
    return Trust.SKIPPED if name.startswith(_SKIPPED) and not name.startswith(_NOT_SKIPPED) else Trust.OBSERVED


@trusted(Trust.OBSERVED)
def as_written(function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """Call the function that is being recorded. This frame marks where that function's frames begin."""
    return function(*args, **kwargs)


def recorded_frames() -> list[FrameType]:
    """Return the frames of the function that is being recorded and of what it has called, the innermost first."""
    frames = []
    frame = sys._getframe(1).f_back  # the caller's own frame would make a cycle, which would keep every tensor alive
    while frame and frame.f_code is not as_written.__code__:
        frames.append(frame)
        frame = frame.f_back
    return frames if frame else []


def first_line(function: Callable[..., object]) -> SourceLine:
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)


def user_line() -> SourceLine | None:
    """Return the innermost line of the recorded function that is not library code."""
    lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in recorded_frames() if not is_library(frame.f_code)]
    return next((line for line in lines if line[0] != "<string>"), lines[0] if lines else None)


def library_entered() -> str:
    """Return the name of the library function through which the program entered the running code, if any."""
    frames = itertools.takewhile(lambda frame: is_library(frame.f_code), recorded_frames())
    codes = [frame.f_code for frame in frames if not is_ours(frame.f_code)]
    return next((code.co_qualname for code in reversed(codes) if "<" not in code.co_qualname), "")
