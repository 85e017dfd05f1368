"""The reference page of the public API, from its docstrings. `make generate` writes it."""

import inspect
import re
from collections.abc import Iterator

import smallops
from smallops import optim, rl, thresholds
from smallops.ops.functions import namespace


def page() -> str:
    return "\n\n".join(part for module in (smallops, thresholds, rl, optim) for part in _module(module)) + "\n"


def _module(module) -> Iterator[str]:
    yield from (f"## `{module.__name__}`", _markdown(module))
    ops = namespace("") if module is smallops else ()  # which have a page of their own
    for name in sorted(set(module.__all__).difference(ops), key=lambda each: (each[0].isupper(), each)):
        if inspect.ismodule(item := getattr(module, name)):
            continue
        yield f"### `{name}`"
        if not _is_torchs(item):  # whose parameters differ between its releases
            yield f"```py\n{name}{_parameters(item)}\n```"
        yield _markdown(item)
        if inspect.isclass(item) and not _is_torchs(item) and (members := list(_members(item))):
            yield "\n".join(["| member | does |", "| --- | --- |", *members])


def _is_torchs(item) -> bool:
    return any(base.__module__.startswith("torch.") for base in getattr(item, "__mro__", ()))


def _members(kind: type) -> Iterator[str]:
    for name, member in inspect.getmembers(kind):
        if not name.startswith("_") and (isinstance(member, property) or inspect.isfunction(member)):
            call = "" if isinstance(member, property) else _parameters(member).replace("self, /, ", "self, ")
            call = re.sub(r"\(self(, )?", "(", call)
            yield f"| `{name}{call}` | {' '.join(inspect.getdoc(member).split())} |"


def _parameters(function) -> str:
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def _markdown(item) -> str:
    return "\n\n".join(map(_paragraph, inspect.getdoc(item).split("\n\n")))


def _paragraph(text: str) -> str:
    title, _, rest = text.partition("\n")
    if text.startswith((">>> ", "    ")):
        return f"```{'pycon' if text[0] == '>' else 'py'}\n{inspect.cleandoc(text)}\n```"
    if title in ("Args:", "Attributes:"):
        entries = (" ".join(each.split()).split(": ", 1) for each in re.split(r"\n(?=    \S)", rest))
        heading = "argument" if title == "Args:" else "attribute"
        return "\n".join([f"| {heading} | meaning |", "| --- | --- |", *(f"| `{a}` | {b} |" for a, b in entries)])
    return text
