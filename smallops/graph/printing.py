"""Shows a graph as text."""

import reprlib
import textwrap
from collections.abc import Sequence

import torch

from smallops.dispatch.trees import rebuilt
from smallops.dispatch.values import dtype_name
from smallops.graph.arithmetic import AT_START
from smallops.graph.ir import Argument, Constant, Container, Form, Graph, Node, Output, Root, Symbol, View
from smallops.graph.subgraphs import Subgraph
from smallops.native.abi.plan import FIRST_ARGUMENT
from smallops.torch_internals import OpOverload


class _Text(str):
    """A string that prints without quotes, even within a container."""

    def __repr__(self) -> str:
        return self


def tensor_type(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{dtype_name(dtype).replace('float', 'f').replace('int', 'i')}[{','.join(map(str, shape))}]"


def _kind(value: object) -> str:
    return "array" if value is None else type(value).__name__


class Printer:
    """Prints a graph. An intermediate is `%n`, a symbolic number `$n`, and a view `root[shape:strides+start]`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._stages, self._changing = graph.arithmetic.stages()
        self._names: dict[Root, str] = {root: root.name for root in graph.inputs}
        self._names |= {root: f"%{n}" for n, root in enumerate(root for node in graph.nodes for root in node.makes)}

    def graph(self) -> str:
        graph = self._graph
        numbers = graph.arithmetic
        lines = list[str]()
        for subgraph, name in {node.op: node.name for node in graph.nodes if type(node.op) is Subgraph}.items():
            lines += f"def {name}:", textwrap.indent(Printer(subgraph.body).graph(), "    ")
        lines += [f"input {self._declared(root)}" for root in graph.inputs]
        lines += [f"input ${place}: {_kind(numbers.values[place])}" for place in numbers.inputs]
        lines += self._stage(AT_START)
        for node in graph.nodes:
            lines += [self._node(node), *(() if node.gives is None else self._stage(node.gives))]
        lines += [f"{holder.name}.grad = {self._shown(grad)!r}" for holder, grad in graph.gradients]
        for name, _, operands, _ in (each for each in graph.effects if each.name):
            lines.append(name if name.startswith("del ") else f"{name} <- {self._shown(operands[-1])!r}")
        return "\n".join([*lines, f"return {self._shown(graph.result)!r}"])

    def _stage(self, read: int) -> list[str]:
        stage = self._stages[read]
        numbers = self._graph.arithmetic
        lines = []
        for place, function, operands, *_ in stage.operations:
            shown = (f"${each}" if each in self._changing else reprlib.repr(numbers.values[each]) for each in operands)
            lines.append(f"${place} = {getattr(function, '__name__', 'read').strip('_')}({', '.join(shown)})")
        return lines + [f"require ${place} == {numbers.values[place]!r}" for place in stage.outcomes]

    def _node(self, node: Node) -> str:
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
        made = ", ".join(map(self._declared, node.makes)) if node.gives is None else f"${node.gives}"
        note = "; ".join(text for text in notes if notes[text])
        return f"{made} = " * bool(made) + call + f"  # {note}" * bool(note)

    def _declared(self, root: Root) -> str:
        return f"{self._names[root]}: {tensor_type(*root.layout[:2])}"

    def _shown(self, value: object) -> object:
        match value:
            case Output():
                return self._shown(value.view)
            case Container(blank, (), attributes) if isinstance(blank, type):
                fields = (f"{name}={self._shown(each)!r}" for name, each in attributes.items())
                return _Text(f"{blank.__name__}({', '.join(fields)})")
            case Argument(slot):
                return _Text(f"arg{slot - FIRST_ARGUMENT}")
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
