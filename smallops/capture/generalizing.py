"""Turns the graph of a call that has followed a size into a graph for many sizes."""

import dataclasses
from typing import Any

from smallops.capture.size_tracking import TIED, SizeTracker, layout_of
from smallops.dispatch.obstacles import UnrecordableError
from smallops.dispatch.sizes import varies
from smallops.dispatch.trees import leaves, mapped
from smallops.graph.arithmetic import Arithmetic
from smallops.graph.ir import Container, Form, Graph, Input, Node, Output, Root, Variable, View


class Generalizer:
    """Puts `Size`s into graphs. A root or a container that several graphs share is still shared afterwards."""

    def __init__(self, sizes: SizeTracker, arithmetic: Arithmetic) -> None:
        sizes.meet_inputs()
        self._sizes = sizes
        self._arithmetic = arithmetic
        self._roots: dict[Root, Root] = {}
        self._containers: dict[Container, Container] = {}

    def graph(self, graph: Graph) -> Graph:
        """Return the graph for many sizes. Raise `UnrecordableError` if it suits one size only."""
        self._check_not_tied()
        fields = ("inputs", "nodes", "result", "gradients", "version_bumps", "effects", "shared_versions", "attached")
        changed = {name: mapped(self._lifted, getattr(graph, name)) for name in fields}
        self._check_not_tied()
        variables = tuple(map(self._variable, graph.variables))
        return dataclasses.replace(graph, arithmetic=self._arithmetic, variables=variables, **changed)

    def _variable(self, variable: Variable) -> Variable:
        changing = self._sizes.changing
        if (part := changing.parts.get(variable.slot)) is None:
            return variable
        slot, dim = changing.source or (None, 0)
        form = {"sizes": part.shape, "strides": part.strides, "resizing_dim": dim + 1 if slot == variable.slot else 0}
        return variable._replace(form={**variable.form, **form})

    def _check_not_tied(self) -> None:
        assert self._sizes.domain
        if self._sizes.domain.is_tied:
            raise UnrecordableError(TIED.code, TIED.reason)

    def _lifted(self, value: Any) -> object:
        kind = type(value)
        if isinstance(value, Root):
            return self._root(value)
        if kind is View:
            return self.view(value)
        if kind is Output:
            return value.moved(self.view)
        if kind is Node:
            return self._node(value)
        if kind is Container and value not in self._containers:
            self._containers[value] = Container(value.blank, *mapped(self._lifted, (value.items, value.attributes)))
        return self._containers[value] if kind is Container else value

    def _root(self, root: Root) -> Root:
        if root not in self._roots:
            changes: dict[str, Any] = {}
            if varies(part := self._sizes.parts.get(root.whole)):
                changes["layout"] = layout_of(part, root.layout)  # type: ignore[arg-type]
            if isinstance(root, Input) and root.gradient_of and self._root(root.gradient_of) is not root.gradient_of:
                self._sizes.tie()
            self._roots[root] = dataclasses.replace(root, **changes) if changes else root
        return self._roots[root]

    def view(self, view: View) -> View:
        root = self._root(view.root)
        part = self._sizes.parts.get(dataclasses.replace(view, requires_grad=False))
        if part is None:
            if root is not view.root:
                self._sizes.tie()
            return view
        return View(root, layout_of(part, view.layout), part.start, view.requires_grad)

    def _node(self, node: Node) -> Node:
        fields = node.args, node.kwargs, node.results, node.formula, node.writes
        args, kwargs, results, formula, writes = mapped(self._lifted, fields)
        if (noted := self._sizes.arguments.get(node)) is None:
            views = (each for each in leaves((args, kwargs, results)) if type(each) is View)
            if any(varies((view.layout, view.start)) for view in views):
                self._sizes.tie()
        else:
            args = tuple(map(_with_sizes, args, noted.values()))
            kwargs = {name: _with_sizes(each, noted[name]) for name, each in kwargs.items()}
            formula = None if varies((args, kwargs)) else formula
        return dataclasses.replace(node, args=args, kwargs=kwargs, results=results, formula=formula, writes=writes)


def _with_sizes(operand: Any, noted: Any) -> object:
    """Return a node's operand with the sizes that were noted for it."""
    if type(operand) is Form:
        return Form(layout_of(noted, operand.layout))
    is_plain = all(type(each) is int for each in leaves(operand))
    return noted if is_plain and varies(noted) else operand
