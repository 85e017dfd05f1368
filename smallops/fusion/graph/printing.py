"""Shows a graph as text."""

import reprlib
from collections.abc import Sequence

import torch
from torch._ops import OpOverload

from smallops.dispatch.trees import rebuilt
from smallops.dispatch.values import dtype_name
from smallops.fusion.graph.ir import Constant, Container, Form, Graph, Node, Output, Root, Symbol, View


class _Text(str):
    """Within a container, it prints without quotes."""

    def __repr__(self) -> str:
        return self


def tensor_type(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{dtype_name(dtype).replace('float', 'f').replace('int', 'i')}[{','.join(map(str, shape))}]"


class Printer:
    """An intermediate is `%n`, and a changing number `$n`. A view is `root[shape:strides+start]`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._names: dict[Root, str] = {root: root.name for root in graph.inputs}
        self._names |= {root: f"%{n}" for n, root in enumerate(root for node in graph.nodes for root in node.makes)}

    def graph(self) -> str:
        graph, numbers = self._graph, self._graph.arithmetic
        lines = [f"input {self._declared(root)}" for root in graph.inputs]
        lines += [f"input ${place}: {type(numbers.values[place]).__name__}" for place in numbers.inputs]
        computed = {*numbers.inputs, *(each.place for each in numbers.operations)}
        for place, function, operands in numbers.operations:
            shown = (f"${each}" if each in computed else repr(numbers.values[each]) for each in operands)
            lines.append(f"${place} = {getattr(function, '__name__', 'read').strip('_')}({', '.join(shown)})")
        lines += [f"require ${place} == {numbers.values[place]!r}" for place in dict.fromkeys(numbers.outcomes)]
        lines += map(self.node, graph.nodes)
        holders = {root.holder: root.name for root in graph.inputs if not root.is_gradient}
        lines += [f"{holders[holder]}.grad = {self._shown(grad)!r}" for holder, grad in graph.gradients]
        return "\n".join([*lines, f"return {self._shown(graph.result)!r}"])

    def node(self, node: Node) -> str:
        operands = [repr(self._shown(each)) for each in node.args]
        operands += [f"{name}={self._shown(each)!r}" for name, each in node.kwargs.items()]
        op = str(node.op).removesuffix(".default") if isinstance(node.op, OpOverload) else node.name
        call = f"{op}({', '.join(operands)})"
        notes = {
            "elementwise": node.formula,
            f"writes {', '.join(self._names[root] for root in dict.fromkeys(node.writes))}": node.writes,
            "draws": node.draws,
            "may raise": node.may_raise,
            "torch's": node.left_to_torch,
        }
        made, note = ", ".join(map(self._declared, node.makes)), "; ".join(text for text in notes if notes[text])
        return f"{made} = " * bool(made) + call + f"  # {note}" * bool(note)

    def _declared(self, root: Root) -> str:
        return f"{self._names[root]}: {tensor_type(*root.layout[:2])}"

    def _shown(self, value: object) -> object:
        match value:
            case Output():
                return self._shown(value.view)
            case Container():
                return rebuilt(value.blank, list(map(self._shown, value.items)))
            case View(root, (_, shape, strides), start):
                name = (
                    f"const({reprlib.repr(root.tensor.tolist())})" if isinstance(root, Constant) else self._names[root]
                )
                part = ":".join(",".join(map(str, each)) for each in (shape, strides)) + f"+{start}" * bool(start)
                return _Text(name if value.is_whole else f"{name}[{part}]")
            case Form():
                return _Text(tensor_type(*value.layout[:2]))
            case Symbol():
                return _Text(f"${value.place}")
            case tuple() | list():
                return list(map(self._shown, value))
        return value
