"""The net for whatever the capture did not foresee: a recording is trusted only once a second run has done the same."""

from typing import Any, NamedTuple

from smallops.dispatch.assembler import Plan
from smallops.dispatch.function import UNLIMITED, Handle, NativeFunction
from smallops.dispatch.values import version_of
from smallops.fusion.capture.recorder import Recorder
from smallops.fusion.graph import External, Root, UnrecordableError, View
from smallops.fusion.outputs import Container, Output, Outputs


class Transcript(NamedTuple):
    """What a run did, in a form that can be compared with another's.

    Attributes:
        reads: The Python values that it read, what it did with changing numbers, and how often tensors were written.
        ops: Each op with a hash of its operands and constants, and lastly what it returned.
    """

    reads: tuple[Any, ...]
    ops: list[tuple[str, int]]

    def confirms(self, first: "Transcript") -> bool:
        """Given that of a run whose guards held. Reads may differ for good reason, as when a cache was cold."""
        if self.reads != first.reads:
            return False
        if self.ops != first.ops:
            name = next(ours[0] for ours, theirs in zip(self.ops, first.ops, strict=False) if ours != theirs)
            raise UnrecordableError(f"two runs differed at `{name}`, although nothing that it can watch had changed")
        return True


def transcribe(recorder: Recorder, outputs: Outputs) -> Transcript:
    """Do this before linking, which changes the nodes."""
    numbers: dict[Root, int] = {}

    def origin(root: Root) -> Any:
        if not isinstance(root, External) or root.argument:
            return getattr(root, "argument", None)
        is_constant = root.holder is None and not recorder.state.has(root.tensor)
        return root.tensor.tolist() if is_constant else id(root.tensor if root.holder is None else root.holder)

    def shown(value: Any) -> Any:
        if type(value) is View:
            first_use = () if value.root in numbers else (origin(value.root),)
            return numbers.setdefault(value.root, len(numbers)), *first_use, *value.layout[1:], value.start
        if type(value) is Output:
            return shown(value.view)
        if type(value) is Container:
            return repr(value.blank), shown(value.items), shown(value.attributes)
        if type(value) is dict:
            return {key: shown(item) for key, item in value.items()}
        if type(value) in (tuple, list):
            return list(map(shown, value))
        return id(value) if recorder.state.has(value) else value

    ops = []
    for node in recorder.nodes:
        ops.append((node.name, hash(repr(shown([node.args, node.kwargs])))))
        numbers |= {root: len(numbers) + place for place, root in enumerate(node.makes)}
    ops.append(("return", hash(repr(shown(outputs.described())))))
    writes = sorted(version_of(root.tensor) - root.version for root in recorder.tracker.externals)
    return Transcript((recorder.state.sources(), recorder.tape.outline(), writes), ops)


class Candidates(Handle):
    """The plans of a fused function that have had one run. The entry tries their guards, but never runs their steps."""

    def __init__(self, function: NativeFunction) -> None:
        super().__init__(function, dry=True)
        self.plans: list[Plan] = []

    def fitting(self, args: Any, kwargs: Any) -> Plan | None:
        """Return the one that would have served a call."""
        return self(*args, **kwargs)._plan if self.plans else None

    def remove(self, plan: Plan) -> None:
        self.plans[:] = [each for each in self.plans if each is not plan]

    def _settings(self) -> dict[str, int]:
        return super()._settings() | {"recordings": id(self.plans), "budget": -UNLIMITED}  # so that it never records
