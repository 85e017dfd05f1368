"""Reads and writes threshold files. People edit them, so reading is lenient in form and strict in meaning."""

import codecs
import difflib
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from smallops import migrations
from smallops.dispatch.values import dtype_name
from smallops.native.abi.probe import DTYPES
from smallops.system.files import replace_file

MAX_BYTES = 1 << 20
THRESHOLDS = ("numba", "numpy", "cuda", "serial")  # three routes, and where the first begins to use threads
MAX_KERNEL_WORK = 1 << 30  # kernels count elements in 32 bits

DTYPES_BY_NAME = {dtype_name(dtype): dtype for dtype in DTYPES}

_HEADER = """\
# smallops thresholds. Under [threads.<count or any>.<dtype>.<route>], each line is: op = work.
# Work up to "numba" runs in native kernels, then up to "numpy" in NumPy, and the rest in torch;
# work above "cuda" goes to the GPU. The kernels use one thread for work up to "serial".
# Whatever is left out keeps its default.

"""


class Key(NamedTuple):
    threads: int | None  # None stands for every count
    dtype: torch.dtype
    route: str
    op: str


@dataclass
class Contents:
    entries: dict[Key, int] = field(default_factory=dict)
    machine: dict[str, str] = field(default_factory=dict)  # the hardware and versions that it is for, if given


def check_work(work: object, route: str) -> int:
    most = 1 << 62 if route == "cuda" else MAX_KERNEL_WORK
    if isinstance(work, np.integer) or (isinstance(work, float) and work.is_integer()):
        work = int(work)
    if type(work) is not int or not 0 <= work <= most:
        raise ValueError(f"{route} must be a whole number from 0 to {most}, not {work!r}")
    return work


def check_name(kind: str, name: str, known: Collection[str]) -> str:
    if name not in known:
        close = [each for each in known if each.endswith(f".{name}")] or difflib.get_close_matches(name, known, 1)
        raise ValueError(f"unknown {kind} {name!r}" + (f" (did you mean {close[0]!r}?)" if close else ""))
    return name


def read(path: Path, ops: Collection[str] | None) -> Contents:
    """Return a file's contents, or raise `ValueError` with the cause. `ops` are the names that may occur."""
    leaves = _parse(path)
    migrations.check_threshold_file(dict(leaves).get(("version",)))
    contents = Contents()
    for (section, *names), value in leaves:
        if check_name("section", section, ("version", "machine", "threads")) == "machine":
            contents.machine[".".join(names)] = str(value)
        elif section == "threads":
            try:
                key = _key(names, ops)
                if key in contents.entries:
                    raise ValueError("it is given twice")
                contents.entries[key] = check_work(value, key.route)
            except ValueError as error:
                raise ValueError(f"at {'.'.join([section, *names])}: {error}") from None
    return contents


def _parse(path: Path) -> list[tuple[tuple[str, ...], object]]:
    """Return each value in the file, with the names that lead to it in lower case."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES} bytes")
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if wide else "utf-8-sig", errors="replace")
        return list(_leaves(tomllib.loads("\n".join(text.splitlines()))))
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror})") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid TOML ({error})") from error


def _leaves(table: Mapping[str, object], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object]]:
    for name, value in table.items():
        path = (*above, name.strip().lower())
        if isinstance(value, dict):
            yield from _leaves(value, path)
        else:
            yield path, value


def _key(names: list[str], ops: Collection[str] | None) -> Key:
    if len(names) < 4:
        raise ValueError("expected [threads.<count>.<dtype>.<route>] and then op = work")
    threads, dtype, route, *parts = names  # an unquoted `functional.linear` comes in two parts
    if threads != "any" and not (threads.isdecimal() and int(threads) > 0):
        raise ValueError(f"the thread count must be a positive number or 'any', not {threads!r}")
    op = ".".join(parts)
    return Key(
        None if threads == "any" else int(threads),
        DTYPES_BY_NAME[check_name("dtype", dtype, DTYPES_BY_NAME)],
        check_name("route", route, THRESHOLDS),
        op if ops is None else check_name("op", op, ops),
    )


def write(path: Path, contents: Contents) -> None:
    """Replace the file in one step, so that an interrupted write leaves the old one whole."""
    import tomli_w

    tables: dict[str, Any] = {}
    for key in sorted(contents.entries, key=lambda key: (key.threads or 0, str(key.dtype), key.route, key.op)):
        by_route = tables.setdefault(str(key.threads or "any"), {}).setdefault(dtype_name(key.dtype), {})
        by_route.setdefault(key.route, {})[key.op] = contents.entries[key]
    document = {"version": migrations.THRESHOLD_FILE_VERSION, "machine": contents.machine, "threads": tables}
    replace_file(path.resolve(), (_HEADER + tomli_w.dumps(document)).encode())
