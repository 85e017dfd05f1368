"""The samples of one process, as it hands them to the launcher."""

import enum
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

FOLDER_VARIABLE = "SMALLOPS_PROFILE_FOLDER"
COMMAND = "<string>"  # the file of a program that is given by `-c`
TOP_LEVEL = "<module>"  # the function of a line that is in none
OWN_CODE, IMPORTS, WAITING, COMPILING, BACKWARD = "your own code", "imports", "waiting", "compiling", "backward"


class Kind(enum.StrEnum):
    NATIVE = "smallops' native calls"
    RECORDING = "recording and compiling"
    TORCH = "torch"
    OTHER = "everything else"


class Line(NamedTuple):
    file: str
    number: int
    function: str


class Activity(NamedTuple):
    """What the main thread was doing.

    Attributes:
        name: The op, or for other work its package or one of the names above.
        cause: The name of the `Reason` for which a call went to torch, if there is one.
        is_in_a_module: Whether a module's method, or a fused function, was running.
        lines: The program's own lines that were running, the outermost first.
    """

    kind: Kind
    name: str
    cause: str
    is_in_a_module: bool
    lines: tuple[Line, ...]


class Cost(NamedTuple):
    seconds: float
    overhead: float  # about how many of those seconds were not arithmetic


Costs = dict[Activity, Cost]


def seconds_of(costs: Costs) -> float:
    return sum(each.seconds for each in costs.values())


@dataclass
class Samples:
    """All that one process has found.

    Attributes:
        saved: About how many seconds torch would have taken for the native calls, beyond what those took.
        declined: Why each hot method was not recorded, by its name.
        command: The program's source, if it was given by `-c`.
    """

    costs: Costs = field(default_factory=dict)
    native_calls: int = 0
    torch_calls: int = 0
    saved: float = 0
    declined: dict[str, str] = field(default_factory=dict)
    command: str = ""

    def add(self, activity: Activity, seconds: float, overhead: float) -> None:
        before = self.costs.get(activity, Cost(0, 0))
        self.costs[activity] = Cost(before.seconds + seconds, before.overhead + overhead)

    def write(self, path: Path) -> None:
        """Replace a file. It is not synced, since that would stall the program, and no one reads it after a crash."""
        temporary = path.with_suffix(".tmp")
        temporary.write_text(json.dumps(vars(self) | {"costs": list(self.costs.items())}), encoding="utf-8")
        temporary.replace(path)

    @classmethod
    def read(cls, path: Path) -> "Samples":
        fields = json.loads(path.read_text(encoding="utf-8"))
        costs = {
            Activity(Kind(kind), name, cause, in_module, tuple(Line(*each) for each in lines)): Cost(*cost)
            for (kind, name, cause, in_module, lines), cost in fields.pop("costs")
        }
        return cls(costs, **fields)
