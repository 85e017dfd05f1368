"""Compares two captures of a function. A recording is trusted once they agree, which catches unobserved state."""

from typing import NamedTuple

from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.graph.ir import Constant, Container, Graph, Input, Output, Root, Symbol, View, expect
from smallops.observer.state import State


class Transcript(NamedTuple):
    """What a run did, in a form that can be compared with another's.

    Attributes:
        path: The outcome of each test of a tensor's value or of a changing number.
        reads: Its guards' sources, its arithmetic, its counts of inputs and of writes, and its warnings.
        ops: Each op with a hash of its operands and constants, and lastly what it returned and stored.
    """

    path: tuple[object, ...]
    reads: tuple[object, ...]
    ops: list[tuple[str, int]]

    def check_against(self, first: "Transcript") -> None:
        """Raise if only the ops differ from a run whose guards held. Reads may differ, as when a cache was cold."""
        if self[:2] == first[:2] and self.ops != first.ops:
            name = next(ours[0] for ours, theirs in zip(self.ops, first.ops, strict=False) if ours != theirs)
            raise UnrecordableError(
                Code.HIDDEN_STATE, f"two runs differed at `{name}`, although nothing that it can watch had changed"
            )


def transcribe(graph: Graph, state: State) -> Transcript:
    numbers: dict[Root | Container, int] = {}

    def origin(root: Root) -> object:
        if isinstance(root, Input):
            return ("grad", origin(root.gradient_of)) if root.gradient_of else root.argument or root.name
        return root.tensor.tolist() if isinstance(root, Constant) else None

    def shown(value: object) -> object:
        if type(value) is View:
            first_use = () if value.root in numbers else (origin(value.root),)
            return numbers.setdefault(value.root, len(numbers)), *first_use, *value.layout[1:], value.start
        if state.has(value) and type(value) is not tuple:
            return state.source(value)
        if type(value) is tuple or type(value) is list:
            return list(map(shown, value))
        if type(value) is dict:
            return {key: shown(item) for key, item in value.items()}
        if type(value) is Symbol:
            return Symbol, value.place
        if type(value) is Output:
            return shown(value.view), shown(value.base)
        if type(value) is Container:
            if value in numbers:
                return numbers[value]
            numbers[value] = len(numbers)
            return repr(value.blank), shown(value.items), shown(value.attributes)
        return value

    ops = []
    for node in graph.nodes:
        ops.append((node.name, hash(repr((shown(node.args), node.kwargs and shown(node.kwargs))))))
        for root in node.makes:
            numbers[root] = len(numbers)
    gradients = [grad for _, grad in sorted(graph.gradients, key=lambda each: str(origin(each[0])))]
    ops.append(("return", hash(repr(shown([graph.result, *gradients, *(each.operands for each in graph.effects)])))))
    arithmetic = graph.arithmetic
    writes = (len(graph.inputs), sorted(bumps for _, bumps in graph.version_bumps))
    path = *(node.args[1] for node in graph.nodes if node.op is expect), arithmetic.shown(arithmetic.outcomes)
    return Transcript(path, (state.guarded_sources(), arithmetic.structure(), writes, state.warnings), ops)
