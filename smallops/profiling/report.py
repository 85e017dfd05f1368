"""The report of `smallops run --profile`: where the time went, what smallops saved, and what to change."""

import collections
import linecache
import os
from collections.abc import Iterator
from typing import Any

from smallops.profiling.advice import MIN_GAIN, Advice, best_changes
from smallops.profiling.samples import COMMAND, IMPORTS, Kind, Samples, seconds_of

FORMAT_VERSION = 1

_CHANGES = 3
_MAX_PARTS = 3  # that are shown of each kind of time, and of the methods that were not recorded
_MAX_SOURCE = 100  # characters


def summarize(processes: list[Samples]) -> dict[str, Any]:
    """Return the report as JSON has it. Its times are summed over the processes."""
    merged = Samples()
    imports = Samples()
    for process in processes:
        if process.command:
            linecache.cache.setdefault(COMMAND, (0, None, process.command.splitlines(keepends=True), COMMAND))
        for activity, cost in process.costs.items():
            (imports if activity.name == IMPORTS else merged).add(activity, *cost)
    parts: dict[Kind, collections.Counter[str]] = {kind: collections.Counter() for kind in Kind}
    for activity, cost in merged.costs.items():
        parts[activity.kind][activity.name] += cost.seconds  # type: ignore[assignment]
    total = seconds_of(merged.costs)
    return {
        "version": FORMAT_VERSION,
        "processes": len(processes),
        "seconds": total,
        "seconds_of_imports": seconds_of(imports.costs),
        "time": {
            kind.name.lower(): {"seconds": each.total(), "parts": dict(each.most_common())}
            for kind, each in parts.items()
        },
        "native_calls": sum(each.native_calls for each in processes),
        "torch_calls": sum(each.torch_calls for each in processes),
        "estimated_seconds_saved": sum(each.saved for each in processes) - parts[Kind.RECORDING].total(),
        "changes": [_described(each, total) for each in best_changes(merged.costs, _CHANGES)],
        "not_recorded": {name: reason for each in processes for name, reason in each.declined.items()},
    }


def _described(advice: Advice, total: float) -> dict[str, object]:
    file, number, _ = advice.line or (None, None, None)
    return {
        "file": file,
        "line": number,
        "source": linecache.getline(file, number).strip() if file and number else None,
        "share": seconds_of(advice.costs) / total,
        "edit": advice.edit,
        "estimated_speed_up": total / max(total - advice.gain, total / 100),
    }


def as_text(summary: dict[str, Any]) -> str:
    if not summary["seconds"]:
        return "smallops: there is no profile, since no process ran torch in native mode."
    sections = (_time(summary), _saving(summary), _changes(summary), _not_recorded(summary))
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _time(summary: dict[str, Any]) -> Iterator[str]:
    total = summary["seconds"]
    where = f", summed over {summary['processes']} processes" * (summary["processes"] > 1)
    yield f"smallops: where {total:.1f} s went{where}, not counting imports"
    for kind in Kind:
        spent = summary["time"][kind.name.lower()]
        shown = [(name, seconds) for name, seconds in spent["parts"].items() if name and seconds >= total / 100]
        parts = ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in shown[:_MAX_PARTS])
        yield f"  {spent['seconds'] / total:4.0%} {spent['seconds']:7.1f} s  {kind:24} {parts}".rstrip()


def _saving(summary: dict[str, Any]) -> Iterator[str]:
    saved = summary["estimated_seconds_saved"]
    yield f"{summary['native_calls']:,} calls ran natively, and {summary['torch_calls']:,} were handed to torch."
    yield f"By a rough estimate, smallops {'saved' if saved >= 0 else 'cost'} {abs(saved):.1f} s."


def _changes(summary: dict[str, Any]) -> Iterator[str]:
    if not summary["changes"]:
        yield f"There is nothing to gain: no change that smallops knows of would save {MIN_GAIN:.0%} of the time."
        return
    yield "What would gain most:"
    for rank, change in enumerate(summary["changes"], 1):
        where = f"{os.path.basename(change['file'])}, line {change['line']}: " if change["file"] else ""
        gain = f"{change['share']:.0%} of the time, for an estimated {change['estimated_speed_up']:.2f}x"
        yield f"{rank}. {where}{gain}"
        if change["source"]:
            yield f"     {change['source'][:_MAX_SOURCE]}"
        yield f"   {change['edit']}"


def _not_recorded(summary: dict[str, Any]) -> Iterator[str]:
    if declined := list(summary["not_recorded"].items()):
        yield "Methods that are called often, but were not recorded:"
        yield from (f"   {name}: {reason}" for name, reason in declined[:_MAX_PARTS])
