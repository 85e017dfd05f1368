"""The words of memory that CPython changes whenever a class or a dict changes."""

import functools
import sys
from typing import Any

from smallops.compiler.structs import WORD
from smallops.native import startup
from smallops.native.abi import python_api
from smallops.native.abi.search import ProbeError, word_at
from smallops.native.runtime import guards as native
from smallops.observer.libraries import is_library_namespace

DICTS_HAVE_VERSIONS = sys.version_info < (3, 12)


def count_changes(mapping: dict[Any, object]) -> bool:
    """Try to have `native.CHANGES` count a dict's changes. Only a library's dict qualifies, as it seldom changes."""
    if not is_library_namespace(mapping) or (watcher := _watcher()) is None:
        return False
    python_api.watch_dict(watcher, mapping)
    return True


@functools.cache
def _watcher() -> int | None:
    native.CHANGES.count += 1
    try:
        return python_api.add_dict_watcher(startup.load(native.count_change))
    except RuntimeError:  # others have taken all of them
        return None


@functools.cache
def class_offset() -> int:
    """Return where a class keeps its version. A lookup gives it a new one, and a change to it or a base clears it."""
    kind: Any = type("Probed", (), {"attribute": 0})
    seen = []
    for _ in range(2):
        kind.attribute += 1
        seen.append(_words_of(kind, type.__basicsize__))
        _ = kind.attribute
        seen.append(_words_of(kind, type.__basicsize__))
    versions = zip(*seen, strict=True)
    return _only("a class's version", [not (lost or again) and 0 < old < new for lost, old, again, new in versions])


@functools.cache
def dict_offset() -> int:
    mapping: dict[str, object] = {"key": 0}
    before = _words_of(mapping, dict.__basicsize__)
    mapping["key"] = None
    after = _words_of(mapping, dict.__basicsize__)
    return _only("a dict's version", [new > old for old, new in zip(before, after, strict=True)])


def _words_of(item: object, size: int) -> list[int]:
    return [0, *(word_at(id(item) + offset) for offset in range(WORD, size, WORD))]  # less the reference count


def _only(subject: str, matches: list[bool]) -> int:
    if sum(matches) != 1:
        raise ProbeError(f"{subject} was not found")
    return matches.index(True) * WORD
