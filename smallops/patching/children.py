"""Has a program, and the processes that `multiprocessing` spawns, turn `accelerate` on once they have imported torch.

A child runs this file by its path, so that one which never uses torch imports neither that nor smallops.
"""

import functools
import runpy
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


def await_torch(record: bool, then: Callable[[], object] = object) -> None:
    """Turn `accelerate` on after the import that brings in torch. It uses no globals, which `run_path` may clear."""
    import builtins
    import importlib
    import sys

    originals = {(builtins, "__import__"): builtins.__import__, (importlib, "import_module"): importlib.import_module}
    waiting = [True]

    def is_half_made() -> bool:
        frame: Any = sys._getframe()
        while frame:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if frame.f_code.co_name == "<module>" and package in ("torch", "smallops"):
                return True
            frame = frame.f_back
        return False

    def start() -> None:
        waiting.clear()
        for (module, name), original in originals.items():
            if getattr(getattr(module, name), "__wrapped__", None) is original:
                setattr(module, name, original)
        importlib.import_module("smallops").accelerate(record=record)
        then()

    def watched(original: Any) -> Any:
        def watched_import(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if waiting and "torch._C" in sys.modules and not is_half_made():
                start()
            return result

        vars(watched_import)["__wrapped__"] = original
        return watched_import

    for (module, name), original in originals.items():
        setattr(module, name, watched(original))


if __name__ == "smallops child":
    await_torch(globals()["RECORD"])
