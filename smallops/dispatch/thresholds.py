"""The amounts of work at which ops change route. A user's file or program overrides the shipped defaults."""

import functools
import os
import platform
import shutil
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from smallops.dispatch import machine, threshold_file
from smallops.dispatch.op import OPS, Crossovers, Op
from smallops.dispatch.threshold_file import Key
from smallops.native.abi import openmp
from smallops.native.abi.probe import DTYPES

DEFAULTS_FILE = Path(__file__).with_name("default_thresholds.toml")
_UNMEASURED = 256  # for an op or a dtype that the defaults lack
_MEASURED_THREADS = 2
MANY_THREADS = 1024  # the thread count under which the defaults' file lists the floors
# In multiply-adds, where torch's BLAS may be quicker than the one that was measured.
MOST_FOR_BLAS = 1 << 18  # beside a matrix unit
_MOST_ON_X86 = 1 << 25  # the two are about level there, so only overhead is saved
_MOST_FOR_THREADED_BLAS = 1 << 21  # halving its time saves no more than a native step does beside it
_SERIAL_WORK = 2048  # torch does this much work on one thread, however many it has

listeners: list[Callable[[], None]] = []  # called after every change
_chosen: dict[Key, int] | None = None
_looked_up: dict[tuple[str, torch.dtype, int], list[int | None]] = {}  # replaced, not cleared: threads may be adding


@dataclass(frozen=True)
class UserFile:
    """The user's threshold file, as it was found."""

    path: Path
    contents: threshold_file.Contents | None  # None if it is absent or not used
    problem: str = ""


def user_path() -> Path:
    if named := os.environ.get("SMALLOPS_THRESHOLDS"):
        return Path(named).expanduser()
    import platformdirs

    return platformdirs.user_config_path("smallops", appauthor=False) / "thresholds.toml"


def read_user_file() -> UserFile:
    path = user_path()
    named = bool(os.environ.get("SMALLOPS_THRESHOLDS"))
    if not named and not os.path.lexists(path):
        return UserFile(path, None)
    try:
        contents = threshold_file.read(path, OPS)
    except ValueError as error:
        return UserFile(path, None, str(error))
    if not named and (other := other_hardware(contents)):
        advice = "run `smallops tune`, or name the file in SMALLOPS_THRESHOLDS to use it anyway"
        return UserFile(path, None, f"it was measured on another machine ({other}); {advice}")
    return UserFile(path, contents)


def to_build_on(path: Path) -> tuple[threshold_file.Contents, str]:
    """Return the contents of a file that is to be replaced. If they are unusable, return empty ones and the reason."""
    try:
        contents = threshold_file.read(path, OPS) if path.is_file() else threshold_file.Contents()
    except ValueError as error:
        return threshold_file.Contents(), str(error)
    other = other_hardware(contents)
    return (threshold_file.Contents(), f"it was measured on another machine ({other})") if other else (contents, "")


def back_up(path: Path) -> str:
    return str(shutil.copy(path, f"{path}.bak"))


def other_hardware(contents: threshold_file.Contents) -> str:
    """Say how the machine that a file records differs from this one, if it does."""
    recorded = contents.machine
    differing = {
        name: ours for name, ours in machine.hardware().items() if recorded.get(name, ours).lower() != ours.lower()
    }
    return ", ".join(f"{recorded[name]}, not {ours}" for name, ours in differing.items())


def chosen() -> dict[Key, int]:
    """Return the entries that replace defaults. The user's file is read the first time."""
    global _chosen
    if _chosen is None:
        found = read_user_file()
        _chosen = found.contents.entries if found.contents else {}
        if found.problem:
            warnings.warn(
                f"smallops ignores {found.path} and runs on its default thresholds: {found.problem}", RuntimeWarning, 2
            )
    return _chosen


def choose(entries: dict[Key, int]) -> None:
    """Replace the chosen entries. Every later call follows them."""
    global _chosen, _looked_up
    _chosen = entries
    _looked_up = {}
    _extreme_thread_counts.cache_clear()
    for listener in listeners:
        listener()


def crossovers(op: Op, dtype: torch.dtype, threads: int) -> Crossovers:
    if op.pinned:
        return op.pinned
    known = _looked_up
    case = (op.name, dtype, threads)
    if case not in known:
        known[case] = [_work(op, Key(threads, dtype, route, op.name)) for route in threshold_file.THRESHOLDS]
    numba, numpy, cuda, serial = known[case]
    numba = min(op.threshold_factor * (_UNMEASURED if numba is None else numba), threshold_file.MAX_KERNEL_WORK)
    return Crossovers(numba, max(numpy or 0, numba) if op.numpy else numba, cuda if op.offloads else None, serial)


def serial_share(op: Op, dtype: torch.dtype, work: int) -> float | None:
    """Return the op's `serial` threshold over a call's work, if it has one. That share holds for each step."""
    serial = crossovers(op, dtype, max(torch.get_num_threads(), 2)).serial  # the plan may serve more threads later
    return None if serial is None else serial / max(work, 1)


def floor(op: Op, dtype: torch.dtype) -> int:
    """Return the work up to which the op runs in its kernels, whatever the thread count."""
    return min(crossovers(op, dtype, threads).numba for threads in _extreme_thread_counts())


def ceiling(op: Op) -> int | None:
    """Return the work beyond which the op goes to torch, whatever the dtype and the thread count."""
    found = [crossovers(op, dtype, threads) for dtype in DTYPES for threads in _extreme_thread_counts()]
    return None if any(each.cuda is not None for each in found) else max(each.numpy for each in found)


@functools.cache
def _extreme_thread_counts() -> set[int]:
    """Return thread counts among which every threshold has its extremes."""
    named = {1, _MEASURED_THREADS, *(key.threads for key in chosen() if key.threads)}
    return {*named, *(count + 1 for count in named), sys.maxsize}


def _work(op: Op, key: Key) -> int | None:
    entries = chosen()
    work = entries.get(key, entries.get(key._replace(threads=None)))
    if work is not None:
        return work
    if key.route == "numba" and op.uses_threads and openmp.is_usable():
        key = key._replace(threads=1)  # both sides then have the same threads
    work = _default(key)
    return min(work, _most_beside_blas(op, key)) if work else work


def _default(key: Key) -> int | None:
    """Return a default threshold, extrapolated if there are more threads than were measured.

    torch's time is taken to be a fixed cost plus a part that its threads share perfectly. Then 1 / crossover is linear
    in 1 / threads, and the crossover falls to a floor: the work that a kernel does within the fixed cost.
    """
    assert key.threads
    work = _defaults().get(key._replace(threads=min(key.threads, _MEASURED_THREADS)))
    if not work or key.threads <= _MEASURED_THREADS:
        return work
    least = max(_defaults().get(key._replace(threads=MANY_THREADS), work), min(work, _SERIAL_WORK))
    return round(1 / (1 / least - (1 / least - 1 / work) * _MEASURED_THREADS / key.threads))


def _most_beside_blas(op: Op, key: Key) -> int:
    """Return a cap on a product's default threshold, for CPUs on which torch's BLAS is quicker than was measured.

    The defaults are from an AMD CPU with AVX-512, which torch's BLAS leaves unused there.
    """
    if not ((op.functional or op).offloads and key.dtype.is_floating_point):
        return sys.maxsize
    if platform.machine().lower() not in ("x86_64", "amd64"):  # Apple's cores have a matrix unit
        return MOST_FOR_BLAS
    if _is_like_the_measured():
        return sys.maxsize
    return _MOST_ON_X86 if key.threads == 1 else _MOST_FOR_THREADED_BLAS


@functools.cache
def _is_like_the_measured() -> bool:
    hardware = machine.hardware()
    return "AMD" in hardware["cpu"] and hardware["instructions"] == "AVX512"


@functools.cache
def _defaults() -> dict[Key, int]:
    return threshold_file.read(DEFAULTS_FILE, None).entries
