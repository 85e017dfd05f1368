"""The net for whatever the capture did not foresee: a recording is trusted only once a second run has done the same."""

from typing import NamedTuple

from smallops.dispatch.function import UNLIMITED, Dispatcher, Handle
from smallops.dispatch.packing import Plan
from smallops.dispatch.trees import Args, Kwargs
from smallops.fusion.capture.errors import UnrecordableError
from smallops.fusion.capture.python.state import State
from smallops.fusion.graph.ir import Constant, Container, Graph, Input, Output, Root, Symbol, View
from smallops.native.abi.function import UNTIL_EFFECTS


class Transcript(NamedTuple):
    """What a run did, in a form that can be compared with another's.

    Attributes:
        reads: The Python values that it read, what it did with numbers, and how many tensors it found and wrote.
        ops: Each op with a hash of its operands and constants, and lastly what it returned.
    """

    reads: tuple[object, ...]
    ops: list[tuple[str, int]]

    def confirms(self, first: "Transcript") -> bool:
        """Given that of a run whose guards held. Reads may differ for good reason, as when a cache was cold."""
        if self.reads != first.reads:
            return False
        if self.ops != first.ops:
            name = next(ours[0] for ours, theirs in zip(self.ops, first.ops, strict=False) if ours != theirs)
            raise UnrecordableError(f"two runs differed at `{name}`, although nothing that it can watch had changed")
        return True


def transcribe(graph: Graph, state: State) -> Transcript:
    numbers: dict[Root, int] = {}

    def origin(root: Root) -> object:
        if isinstance(root, Input):
            return root.argument or id(root.holder)
        return root.tensor.tolist() if isinstance(root, Constant) else None

    def shown(value: object) -> object:
        if type(value) is View:
            first_use = () if value.root in numbers else (origin(value.root),)
            return numbers.setdefault(value.root, len(numbers)), *first_use, *value.layout[1:], value.start
        if type(value) is Symbol:
            return Symbol, value.place
        if type(value) is Output:
            return shown(value.view)
        if type(value) is Container:
            return repr(value.blank), shown(value.items), shown(value.attributes)
        if type(value) is dict:
            return {key: shown(item) for key, item in value.items()}
        if type(value) is tuple or type(value) is list:
            return list(map(shown, value))
        return id(value) if state.has(value) else value

    ops = []
    for node in graph.nodes:
        ops.append((node.name, hash(repr(shown([node.args, node.kwargs])))))
        numbers |= {root: len(numbers) + place for place, root in enumerate(node.makes)}
    gradients = [grad for _, grad in sorted(graph.gradients, key=lambda each: id(each[0]))]
    ops.append(("return", hash(repr(shown([graph.result, *gradients])))))
    writes = len(graph.inputs), sorted(bumps for _, bumps in graph.version_bumps)
    return Transcript((state.sources(), graph.arithmetic.outline(), writes), ops)


class Candidates:
    """The plans of a fused function that have had one run. The entry tries their guards, but never runs their steps."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.plans: list[Plan] = []
        self._handle = Handle(dispatcher, dry=UNTIL_EFFECTS, recordings=id(self.plans), budget=-UNLIMITED)

    def fitting(self, args: Args, kwargs: Kwargs) -> Plan | None:
        """Return the one that would have served a call."""
        return self._handle(*args, **kwargs).plan if self.plans else None

    def remove(self, plan: Plan) -> None:
        self.plans[:] = [each for each in self.plans if each is not plan]
