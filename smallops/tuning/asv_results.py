"""How crossovers are recorded in asv, and how they are read back."""

import ast
import itertools
import json
import math
import platform
from pathlib import Path
from typing import Any

from smallops.dispatch.threshold_file import DTYPES_BY_NAME, Contents, Key, check_name, check_work
from smallops.ops import OPS

BENCHMARK = "bench_crossovers.Crossovers.track_inverse_crossover"
_SCALE = 1e6


def to_tracked(work: int) -> float:
    """Return the value that asv tracks for a crossover. It is the inverse, since asv takes a rise for a regression."""
    return _SCALE / (work + 1)


def from_tracked(value: float) -> int:
    return round(_SCALE / value) - 1


def read(folder: Path) -> Contents:
    """Return the crossovers of the newest commit, from asv's results or one machine's folder of them."""
    markers = list(folder.glob("machine.json")) or folder.glob("*/machine.json")
    machines = [each.parent for each in markers]
    if len(machines) > 1:
        names = ", ".join(sorted(each.name for each in machines))
        machines = [each for each in machines if each.name == platform.node()]
        if not machines:
            raise ValueError(f"{folder} has results of several machines ({names}): name the folder of one")
    runs = [(_load(file), file) for each in machines for file in each.glob("*.json") if file.name != "machine.json"]
    found = [(run["date"], str(file), contents) for run, file in runs if (contents := _contents(run, file)).entries]
    if not found:
        raise ValueError(f"{folder} has no asv results for {BENCHMARK}")
    return max(found)[2]


def _load(file: Path) -> Any:
    try:
        return json.loads(file.read_text())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {file}: {error}") from error


def _contents(run: Any, file: Path) -> Contents:
    try:
        result = dict(zip(run["result_columns"], run["results"].get(BENCHMARK, ()), strict=False))
        machine = {"cpu": run["params"].get("cpu"), "commit": run["commit_hash"], "python": run["python"]}
        contents = Contents(machine={name: text for name, text in (machine | run["requirements"]).items() if text})
        cases = itertools.product(*result.get("params", ()))
        for parameters, value in zip(cases, result.get("result") or (), strict=False):
            if value is not None and not math.isnan(value):
                case, threads = map(ast.literal_eval, parameters)
                op, dtype, route = case.split()
                key = Key(threads, DTYPES_BY_NAME[dtype], route, check_name("op", op, OPS))
                contents.entries[key] = check_work(from_tracked(value), route)
    except (KeyError, TypeError, AttributeError, SyntaxError, ZeroDivisionError) as error:
        raise ValueError(f"{file} is not a result that asv wrote ({error!r})") from error
    return contents
