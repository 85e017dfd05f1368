"""`explain` and `profile`: where calls go, and why."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Callable

from smallops.dispatch import decisions
from smallops.dispatch.decisions import Decision
from smallops.dispatch.function import explainer_of
from smallops.system import tables


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Decision:
    """Return the `route` that `fn(*args, **kwargs)` would take now, and the `reason`.

    >>> explain(smallops.mul, torch.ones(5), 2).route
    'numba'

    No argument is changed, and torch's function is not called on them. If a fused function has no recording for the
    call, this makes one and undoes its effects. For such a function, the result's `code` names the first obstacle,
    its `steps` give each op's route, and its `listing()` shows the graph and the plan.
    """
    explainer = explainer_of(fn.__func__ if inspect.ismethod(fn) else fn)
    if explainer is None:
        raise TypeError(f"explain(): fn must be a smallops function, not {fn!r}")
    return explainer.explain((fn.__self__, *args) if inspect.ismethod(fn) else args, kwargs)


class Profile(decisions.Tally):
    """The calls that were counted. `print` it for a table."""

    @property
    def routes(self) -> Counter[str]:
        """The number of calls that took each route."""
        routes: Counter[str] = Counter()
        for (_, route, _), calls in self.calls.most_common():
            routes[route] += calls
        return routes

    def __str__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("{:{}}  {:{}}  {:{}}  {:>{}}".format(*sum(zip(row, widths, strict=True), ())) for row in rows)

    def _repr_html_(self) -> str:
        headings, *rows = self._rows()
        return tables.as_html(headings, rows)

    def _rows(self) -> list[tuple[str, ...]]:
        counts = ((*kind, f"{calls:,}") for kind, calls in self.calls.most_common())
        return [("op", "route", "reason", "calls"), *counts]


def profile() -> contextlib.AbstractContextManager[Profile]:
    """Count the smallops calls of every thread, by op, route and reason.

    >>> with profile() as p:
    ...     _ = smallops.mul(torch.ones(5), 2)
    >>> p.routes["numba"]
    1

    Its `routes` counts the calls by route. Print it for a table.
    Counting changes no route, but makes each call about two microseconds slower.
    """
    return decisions.counted_in(Profile())
