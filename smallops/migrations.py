"""The versions of all that users store, and how data from older releases is brought up to date.

To change a format, raise its version here and add a step to its function. `tests/released` has each release's files.
Pickles name `smallops.migrations.load_decorated`, so that path must never change.
"""

import importlib
import sys
import types
from collections.abc import Mapping
from typing import Any

THRESHOLD_FILE_VERSION = 1
STATE_DICT_VERSION = 1
PICKLE_VERSION = 2

_VERSION_KEY = "_pickle_version"  # in an object's pickled state. Version 1 has none.

# Pickles from 457af29 and 2bc8224 name the modules in which things were defined. This says where each has moved.
_MOVED_MODULES = {"smallops.fusion.kernel": "smallops.jit.decorator"}


def check_threshold_file(version: object) -> None:
    """Raise `ValueError` unless a threshold file of this version can be read."""
    if version is None:
        raise ValueError(f"it needs the line `version = {THRESHOLD_FILE_VERSION}` at the top")
    if type(version) is not int or version < 1:
        raise ValueError(f"its version must be a whole number without quotes, as in `version = 1`, not {version!r}")
    _refuse_newer("it", version, THRESHOLD_FILE_VERSION)


def upgrade_state_dict(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of an `rl` object's state dict in the current format, without the version."""
    version = state.get("version")
    if type(version) is int:
        _refuse_newer("state", version, STATE_DICT_VERSION)
    if version != STATE_DICT_VERSION:
        raise ValueError(f"state has the format version {version!r}, not {STATE_DICT_VERSION}")
    return {name: value for name, value in state.items() if name != "version"}


def versioned(state: dict[str, Any]) -> dict[str, Any]:
    """Return an object's state for pickling, with the version added."""
    return state | {_VERSION_KEY: PICKLE_VERSION}


def upgrade_pickled_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the pickled state of an `rl` object or an optimizer in the current format, without the version."""
    state = dict(state)
    version = state.pop(_VERSION_KEY, 1)
    _refuse_newer("the pickle", version, PICKLE_VERSION)
    if version == 1 and {"_tree", "_greatest"} <= state.keys():  # a prioritised buffer had its whole sum tree
        state["_tree"] = state["_tree"][len(state["_tree"]) // 2 :]
    return state


def load_decorated(version: int, decorator: str, function: object, options: dict[str, Any]) -> object:
    """Unpickle a fused function, a fused module, a kernel or the like, by applying `smallops.<decorator>` again."""
    _refuse_newer("the pickle", version, PICKLE_VERSION)
    return getattr(sys.modules["smallops"], decorator)(function, **options)


def _refuse_newer(subject: str, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(
            f"{subject} has format version {version}, from a newer smallops; this one reads up to {newest}"
        )


class _MovedModule(types.ModuleType):
    """Takes the old name of a module in `sys.modules`, and looks names up in the new one."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(_MOVED_MODULES[self.__name__]), name)


sys.modules.update({name: _MovedModule(name) for name in _MOVED_MODULES})
