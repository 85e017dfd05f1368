"""Tables for a notebook to display."""

import html
from collections.abc import Iterable, Sequence


def as_html(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "".join(f'<{tag} style="text-align: left">{html.escape(each)}</{tag}>' for each in cells)

    lines = [row("th", headings), *(row("td", each) for each in rows)]
    return "<table>" + "".join(f"<tr>{each}</tr>" for each in lines) + "</table>"
