"""Read, set, override, save and load the crossovers between routes.

>>> with smallops.thresholds.override("mul", numba=0):
...     smallops.explain(smallops.mul, torch.ones(5), 2).route
'torch'

Work is counted in elements, or in multiply-adds for products. A change holds for every thread,
from the next call on.
"""

import contextlib
import dataclasses
import functools
import numbers
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from smallops.dispatch import machine as _machine
from smallops.dispatch import threshold_file as _file
from smallops.dispatch import thresholds as _store
from smallops.dispatch.function import op_of
from smallops.dispatch.op import Crossovers, Op
from smallops.ops import OPS as _OPS
from smallops.system import interruptions as _interruptions

__all__ = ["Crossovers", "get", "load", "override", "reset", "save", "set"]

_OpName = str | Callable[..., object]
_Entries = dict[_file.Key, int]
_Edit = Callable[[_Entries], _Entries]

_lock = _interruptions.fork_safe_lock()
_overrides: dict[object, list[_Edit]] = {}  # the changes made in each open block, oldest first
_before_overrides: _Entries = {}  # the entries from before the oldest open block


def get(op: _OpName, dtype: torch.dtype = torch.float32, threads: int | None = None) -> Crossovers:
    """Return an op's crossovers, by default for torch's current number of threads."""
    record = _find(op)
    found = _store.crossovers(record, _checked_dtype(dtype), _checked_threads(threads) or torch.get_num_threads())
    return found if record.numpy else dataclasses.replace(found, numpy=0)


def set(
    op: _OpName | None = None,
    *,
    numba: int | None = None,
    numpy: int | None = None,
    cuda: int | None = None,
    serial: int | None = None,
    dtype: torch.dtype | None = None,
    threads: int | None = None,
) -> None:
    """Change the crossovers that are given. Leaving out `op`, `dtype` or `threads` means all of them."""
    _edit(functools.partial(_changed, _changes(op, dtype, threads, numba=numba, numpy=numpy, cuda=cuda, serial=serial)))


@contextlib.contextmanager
def override(
    op: _OpName | None = None,
    *,
    numba: int | None = None,
    numpy: int | None = None,
    cuda: int | None = None,
    serial: int | None = None,
    dtype: torch.dtype | None = None,
    threads: int | None = None,
) -> Iterator[None]:
    """Like `set`, until the end of the block. Any other change that is made within it ends there too."""
    global _before_overrides
    changes = _changes(op, dtype, threads, numba=numba, numpy=numpy, cuda=cuda, serial=serial)
    with _lock:
        _before_overrides = _before_overrides if _overrides else _store.chosen()
        _overrides[block := object()] = []
        _edit(functools.partial(_changed, changes))
    try:
        yield
    finally:
        with _lock:  # the blocks of several threads can end in any order
            del _overrides[block]
            edits = (edit for made in _overrides.values() for edit in made)
            _store.choose(functools.reduce(lambda entries, edit: edit(entries), edits, _before_overrides))


def reset() -> None:
    """Go back to the shipped defaults. No file is changed."""
    _edit(lambda _: {})


def save(path: str | os.PathLike[str] | None = None) -> Path:
    """Write all that differs from the defaults, by default to the file that is read at start-up.

    An old file that is damaged or from another machine is first copied to `<name>.bak`.
    """
    target = _store.user_path() if path is None else Path(path)
    if _store.to_build_on(target)[1]:
        _store.back_up(target)
    _file.write(target, _file.Contents(_store.chosen(), _machine.hardware() | _machine.versions()))
    return target


def load(path: str | os.PathLike[str]) -> None:
    """Use a file's thresholds in place of the current ones. A bad file raises `ValueError` and changes nothing."""
    try:
        contents = _file.read(Path(path), _OPS)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    _edit(lambda _: contents.entries)


def _edit(edit: _Edit) -> None:
    """Change the entries, until the end of the latest block if one is open."""
    with _lock:
        if _overrides:
            _overrides[next(reversed(_overrides))].append(edit)
        _store.choose(edit(_store.chosen()))


def _changes(op: _OpName | None, dtype: torch.dtype | None, threads: int | None, **given: int | None) -> _Entries:
    works = {route: _file.check_work(work, route) for route, work in given.items() if work is not None}
    if not works:
        raise TypeError("give at least one of numba, numpy, cuda and serial")
    ops = list(_OPS.values()) if op is None else [_find(op)]
    for route, work in works.items():
        if op is not None and work and route not in (*ops[0].routes, "serial"):
            raise ValueError(f"{ops[0].name} has no {route} route")
    dtypes = list(_file.DTYPES_BY_NAME.values()) if dtype is None else [_checked_dtype(dtype)]
    return {
        _file.Key(_checked_threads(threads), each_dtype, route, each.name): work
        for each in ops
        for each_dtype in dtypes
        for route, work in works.items()
        if route in (*each.routes, "serial")
    }


def _changed(changes: _Entries, entries: _Entries) -> _Entries:
    """Apply changes to entries. A change for any thread count also replaces the entries for particular counts."""
    return {key: work for key, work in entries.items() if key._replace(threads=None) not in changes} | changes


def _find(op: _OpName) -> Op:
    record = _OPS[_file.check_name("op", op, _OPS)] if isinstance(op, str) else op_of(op)
    if not isinstance(record, Op):
        raise TypeError(f"op must be a smallops function or its name, not {op!r}")
    return record


def _checked_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in _file.DTYPES_BY_NAME.values():
        raise ValueError(f"dtype must be one of torch.{', torch.'.join(_file.DTYPES_BY_NAME)}, not {dtype!r}")
    return dtype


def _checked_threads(threads: int | None) -> int | None:
    if threads is None:
        return None
    if isinstance(threads, bool) or not isinstance(threads, numbers.Integral) or threads < 1:
        raise ValueError(f"threads must be a positive integer, not {threads!r}")
    return int(threads)
