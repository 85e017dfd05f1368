"""Draws time against work for each route, with the crossovers marked."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from smallops.dispatch.values import dtype_name
from smallops.tuning.crossover import SPLIT, Curve

_COLOURS = {"numba": "#0072b2", SPLIT: "#56b4e9", "numpy": "#009e73", "torch": "#d55e00", "cuda": "#cc79a7"}
_MOST_PANELS = 24
_PREFERRED_OPS = ("mul", "gt", "exp", "sum", "argmax", "sort", "softmax", "gather", "mm", "functional.linear")


def draw(curves: Sequence[Curve], path: Path) -> None:
    """Draw a panel for each curve, or if there are too many, for a few representative ops."""
    if len(curves) > _MOST_PANELS:
        curves = ([curve for curve in curves if curve.op.name in _PREFERRED_OPS] or curves)[:_MOST_PANELS]
    curves = sorted(curves, key=lambda curve: (curve.op.name, str(curve.dtype), curve.threads))
    columns = min(4, len(curves))
    rows = math.ceil(len(curves) / columns)
    figure = Figure(figsize=(max(3.3 * columns, 5), 2.4 * rows + 0.8), layout="constrained")
    lines = {}
    for index, curve in enumerate(curves, 1):
        axes = figure.add_subplot(rows, columns, index, xscale="log", yscale="log")
        for route, colour in _COLOURS.items():
            timed = [(each.work, each.seconds[route] * 1e6) for each in sorted(curve.points) if route in each.seconds]
            if timed:
                [lines[route]] = axes.plot(*zip(*timed, strict=True), marker=".", color=colour)
        marked = {work: key.route.replace("serial", SPLIT) for key, work in reversed(curve.entries().items()) if work}
        for level, (work, route) in enumerate(sorted(marked.items())):
            axes.axvline(work, color=_COLOURS[route], linestyle=":")
            where: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "ha": "right", "va": "top"}
            axes.text(work, 0.97 - 0.09 * level, f"{work:,} ", color=_COLOURS[route], fontsize=8, **where)
        threads = f"{curve.threads} thread{'s' * (curve.threads > 1)}"
        axes.set_title(f"{curve.op.name}, {dtype_name(curve.dtype)}, {threads}", fontsize=10)
        axes.grid(alpha=0.25)
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=len(lines), frameon=False)
    figure.supxlabel("work: elements, or multiply-adds; a dotted line is a route's threshold", fontsize=10)
    figure.supylabel("microseconds a call", fontsize=10)
    figure.savefig(path, dpi=100)
