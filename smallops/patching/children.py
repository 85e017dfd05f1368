"""Has the processes that `multiprocessing` spawns turn `accelerate` on, once they have imported torch.

A child runs this file by its path, so that one which never uses torch imports neither that nor smallops.
"""

import builtins
import functools
import runpy
import sys
import threading
from collections.abc import Callable
from multiprocessing import spawn
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from smallops.patching.patches import Patches


class _Instruction:
    def __init__(self, record: bool) -> None:
        self._record = record

    def __reduce__(self) -> tuple[object, ...]:
        return runpy.run_path, (__file__, {"RECORD": self._record}, "smallops child")


def install(patches: "Patches", records: Callable[[], bool]) -> None:
    original = spawn.get_preparation_data

    @functools.wraps(original)
    def get_preparation_data(name: str) -> dict[str, Any]:
        return original(name) | {"smallops": _Instruction(records())}  # the child ignores a key that it does not know

    patches.set(spawn, "get_preparation_data", get_preparation_data)


def _await_torch(record: bool, builtins: Any = builtins, modules: dict[str, Any] = sys.modules) -> None:
    """Act between imports, when no module is half made. It uses no globals, since `run_path` may clear them."""
    original, importing, get_ident = builtins.__import__, set[int](), threading.get_ident
    waiting = [True]

    def watched_import(*args: Any, **kwargs: Any) -> Any:
        if not waiting or (thread := get_ident()) in importing:
            return original(*args, **kwargs)
        importing.add(thread)
        try:
            result = original(*args, **kwargs)
        finally:
            importing.discard(thread)
        specs = (getattr(modules.get(name), "__spec__", None) for name in ("torch", "smallops"))
        if "torch" in modules and not any(getattr(each, "_initializing", False) for each in specs) and waiting:
            waiting.clear()
            if builtins.__import__ is watched_import:
                builtins.__import__ = original
            original("smallops").accelerate(record=record)
        return result

    builtins.__import__ = watched_import


if __name__ == "smallops child":
    _await_torch(globals()["RECORD"])
