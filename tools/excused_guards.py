"""The guards whose removal no test can notice, by reason. Each is a file, and the start of the guard's text."""

EXCUSED: dict[str, list[tuple[str, str]]] = {}


def reason_for(file: str, text: str) -> str | None:
    return next((why for why, each in EXCUSED.items() if any(file == a and text.startswith(b) for a, b in each)), None)
