"""What the guards call while `remove_guards` finds out which tests reach each."""

import os

_seen: set[tuple[str, int, str]] = set()


def reached(file: str, line: int) -> None:
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
    if test and (file, line, test) not in _seen:
        _seen.add((file, line, test))
        with open(os.environ["SMALLOPS_REACHED"], "a", encoding="utf-8") as log:
            print(file, line, test, sep="\t", file=log)
