"""Checks the invariants of a graph that the passes and lowering rely on. Only the tests import this module.

Sizes are compared as they were `recorded`, since comparing a `Size` itself would narrow its domain.
"""

from collections.abc import Iterable

from smallops.dispatch.sizes import recorded
from smallops.dispatch.trees import leaves
from smallops.graph.arithmetic import AT_START, Arithmetic
from smallops.graph.ir import Constant, Graph, Input, Layout, Node, Output, Root, Symbol, View


class InvalidGraphError(Exception):
    """A graph breaks an invariant, which is a bug in capture or in a pass."""


def verify(graph: Graph) -> None:
    """Raise `InvalidGraphError` if a graph breaks an invariant. The message names the node or other part at fault."""
    _check_inputs(graph)
    _check_arithmetic(graph.arithmetic)
    checker = _Checker(graph)
    available = set[Root](graph.inputs)
    for index, node in enumerate(graph.nodes):
        checker.check_node(node, f"node {index} ({node.name})", available)
    _require(len(checker.reads_done) == len(graph.arithmetic.reads), "the arithmetic has a read that no node gives")
    # A derived output is made from its base, so the passes need not keep its root.
    lasting = [each for each in graph.lasting if not (type(each) is Output and each.is_derived)]
    outputs = [each for each in lasting if type(each) is Output]
    where = "an output, a gradient, an effect or an attached tensor"
    checker.check_operands([*lasting, *(each.view for each in outputs)], where, available)
    for output in outputs:
        _require(not isinstance(output.view.root, Constant), f"{where} is a constant, which all calls would share")
        _require(isinstance(output.view.root, Input) or not output.is_input, f"{where} is wrongly marked as an input")
        _require(not output.base or output.base.view.root is output.view.root, f"{where} has a base on another root")


def _check_inputs(graph: Graph) -> None:
    inputs = set(graph.inputs)
    _require(len(inputs) == len(graph.inputs), "an input is listed twice")
    mentioned = [root.gradient_of for root in graph.inputs if root.gradient_of]
    mentioned += [root for root, _ in (*graph.gradients, *graph.version_bumps)]
    mentioned += [root for first, second, _ in graph.shared_versions for root in (first, second)]
    for root in mentioned:
        _require(root in inputs, f"the graph uses the gradient or the version of {root.name}, which is not an input")


def _check_arithmetic(arithmetic: Arithmetic) -> None:
    """Check that places are in the order of evaluation, which is how `Arithmetic.stages` sorts the operations."""
    results = [each.place for each in arithmetic.operations]
    filled = [*arithmetic.inputs, *arithmetic.reads, *results]
    _require(len(set(filled)) == len(filled), "the arithmetic fills a place twice")
    for place in (*filled, *arithmetic.outcomes):
        _require(0 <= place < len(arithmetic.values), f"the arithmetic has no value for ${place}")
    for places in (results, list(arithmetic.reads)):
        _require(places == sorted(places), "the arithmetic is out of order")
    for place, _, operands, *_ in arithmetic.operations:
        _require(all(0 <= each < place for each in operands), f"the arithmetic works out ${place} from a later value")


class _Checker:
    """Follows a graph's nodes in order.

    Attributes:
        reads_done: The places in the arithmetic that the nodes so far have filled.
    """

    def __init__(self, graph: Graph) -> None:
        self._reads = graph.arithmetic.reads
        _, self._waits_for = graph.arithmetic.stages()
        self._nodes = set[Node]()
        self._made = set[Root]()
        self.reads_done = list[int]()

    def check_node(self, node: Node, where: str, available: set[Root]) -> None:
        """Check a node that may use the `available` roots, and add to those the roots that it makes."""
        _require(node not in self._nodes, f"{where} is listed twice")
        self._nodes.add(node)
        self.check_operands(node.operands, where, available)
        self.check_operands(leaves(node.formula), f"the formula of {where}", set(node.reads))
        for root in node.writes:
            _require(not isinstance(root, Constant), f"{where} writes to a constant")
            _require(root in node.reads, f"{where} writes to a root that is not among its operands")
        for view in filter(None, node.results):
            _require(type(view.root) is Root, f"{where} has an input or a constant as its result")
            _require(view.root not in self._made, f"{where} makes a root that has already been made")
            _require(recorded(view.start) == 0, f"{where} has a result that does not begin where its root does")
            _check_bounds(view, where)
            if not node.parts:  # or else a part makes it
                self._made.add(view.root)
        if node.parts is not None:
            self._check_group(node, node.parts, where)
        if node.gives is not None:
            self.reads_done.append(node.gives)
            is_in_turn = tuple(self.reads_done) == self._reads[: len(self.reads_done)]
            _require(is_in_turn, f"{where} gives ${node.gives}, which is not the next read of the arithmetic")
        available.update(node.makes)

    def check_operands(self, operands: Iterable[object], where: str, available: set[Root]) -> None:
        for each in operands:
            if type(each) is View:
                if isinstance(each.root, Constant):
                    is_alike = Layout.of(each.root.tensor) == recorded(each.root.layout)
                    _require(is_alike, f"{where} uses a constant whose tensor has another layout")
                else:
                    _require(each.root in available, f"{where} uses a root that is not available there")
                _check_bounds(each, where)
            elif type(each) is Symbol:
                _require(each.place in self._waits_for, f"{where} uses ${each.place}, which the arithmetic lacks")
                is_ready = self._waits_for[each.place] in (AT_START, *self.reads_done)
                _require(is_ready, f"{where} uses ${each.place} before the read that it depends on")

    def _check_group(self, group: Node, parts: tuple[Node, ...], where: str) -> None:
        """Check that a group's parts need only its operands, and do nothing that is seen but to make its result."""
        _require(len(group.makes) == 1, f"{where} is a group, and must have one result")
        available = set(group.reads)
        for index, part in enumerate(parts):
            name = f"part {index} ({part.name}) of {where}"
            self.check_node(part, name, available)
            _require(set(group.reads).isdisjoint(part.writes), f"{name} writes to an operand of its group")
            is_plain = not (part.may_raise or part.draws or part.tells_python or part.left_to_torch)
            _require(is_plain, f"{name} may raise, draws, tells Python a value or is left to torch")
        _require(not parts or group.makes[0] in available, f"{where} has a result that none of its parts makes")


def _check_bounds(view: View, where: str) -> None:
    layout, start, whole = recorded((view.layout, view.start, view.root.layout))
    end = start * layout.dtype.itemsize + layout.nbytes
    is_within = start >= 0 and min(layout.strides, default=0) >= 0 and end <= whole.nbytes
    _require(is_within or not layout.extent, f"{where} has a view that reaches outside its root")


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise InvalidGraphError(complaint)
