"""Makes the processes that `multiprocessing` spawns turn `accelerate` on, once they have imported torch.

A child runs the import hook by its path, so that a child which never uses torch imports neither torch nor smallops.
"""

import functools
import runpy
from collections.abc import Callable
from multiprocessing import spawn
from pathlib import Path
from typing import Any

from smallops.patching.patches import Patches

_HOOK = Path(__file__).with_name("hook") / "smallops_hook.py"


class _HookRunner:
    """An object that runs the import hook when it is unpickled."""

    def __init__(self, record: bool) -> None:
        self._flags = () if record else ("--no-record",)

    def __reduce__(self) -> tuple[object, ...]:
        return runpy.run_path, (str(_HOOK), {"FLAGS": self._flags}, "smallops child")


def install(patches: Patches, records: Callable[[], bool]) -> None:
    original = spawn.get_preparation_data

    @functools.wraps(original)
    def get_preparation_data(name: str) -> dict[str, Any]:
        return original(name) | {"smallops": _HookRunner(records())}  # the child ignores a key that it does not know

    patches.set(spawn, "get_preparation_data", get_preparation_data)
