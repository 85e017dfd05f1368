"""Has a program, and the processes that `multiprocessing` spawns, turn `accelerate` on once they have imported torch.

A child runs this file by its path, so that one which never uses torch imports neither that nor smallops.
"""

import builtins
import functools
import runpy
import sys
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
    patches.set(spawn, "get_preparation_data", instructing(records))


def instructing(records: Callable[[], bool]) -> Callable[[str], dict[str, Any]]:
    """Return what is to take the place of `spawn.get_preparation_data`."""
    original = spawn.get_preparation_data

    @functools.wraps(original)
    def get_preparation_data(name: str) -> dict[str, Any]:
        return original(name) | {"smallops": _Instruction(records())}  # the child ignores a key that it does not know

    return get_preparation_data


def await_torch(
    record: bool, then: Callable[[], object] = object, builtins: Any = builtins, modules: dict[str, Any] = sys.modules
) -> None:
    """Turn `accelerate` on after the import that brings in torch. It uses no globals, which `run_path` may clear."""
    original, waiting = builtins.__import__, [True]

    def is_half_made(name: str) -> bool:
        is_needed = name.partition(".")[0] in ("torch", "smallops")
        return is_needed and getattr(getattr(modules.get(name), "__spec__", None), "_initializing", False)

    def watched_import(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if waiting and "torch" in modules and not (is_half_made("torch") or any(map(is_half_made, list(modules)))):
            waiting.clear()
            if builtins.__import__ is watched_import:
                builtins.__import__ = original
            original("smallops").accelerate(record=record)
            then()
        return result

    builtins.__import__ = watched_import


if __name__ == "smallops child":
    await_torch(globals()["RECORD"])
