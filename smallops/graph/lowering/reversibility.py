"""Decides how far into a graph a replay can be taken back, and which elements each node needs a backup of."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch

from smallops.dispatch.jit_calls import JitCall
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.dispatch.op import Op
from smallops.dispatch.program import Step
from smallops.dispatch.values import Buffer
from smallops.graph.ir import Input, Node, Symbol, View, assert_true, put_window
from smallops.graph.lowering.choices import Choice, MustInlineError
from smallops.graph.subgraphs import Subgraph
from smallops.kernels import storage
from smallops.ops import stream
from smallops.torch_internals import OpOverload

MAX_BACKUP_BYTES = 64 << 20  # of all of a plan's backups
MAX_SPARSE_BYTES = 64 << 10  # up to here, a backup is in proportion even if its node changes few of the elements
_MAX_EXCESS = 4  # a larger one may have this many times the elements that its node reads

_FILLS = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "exponential_", "random_", "addmm_"}
# Routines that change all the elements which they are given. `_UPDATES` fail only for settings that are never valid.
_UPDATES = {"optim.adam_", "optim.sgd_", "optim.rmsprop_", "optim.clip_values_", "rl.blend_"}
_DENSE_ROUTINES = {*_UPDATES, "optim.clip_norm_", "rl.update_moments_"}
# These ops have a result for any floats.
_TOTAL = {"mm", "addmm", "bmm", "convolution", "convolution_backward", "sum", "mean", "clone", "copy_", "zero_"}


class Recovery(enum.Enum):
    """What happens when a node's native steps decline, or torch's call raises."""

    RETRY = enum.auto()  # torch runs the node. If that raises, the call is taken back and runs as written.
    HAND_BACK = enum.auto()  # the node has no backup for torch to rely on, so the call runs as written at once
    RAISE = enum.auto()  # torch runs the node, and any error goes to the caller


class Written(NamedTuple):
    """The elements of an input that a node may change. It `is_sparse` unless it is known to change them all."""

    view: View
    is_sparse: bool


class Reach(NamedTuple):
    """How far into a graph's nodes the journal is kept."""

    end: int  # the index of the first node whose effects never get a backup
    end_alone: int  # likewise while there are no other threads
    last_failure: int  # the index of the last node that may fail, or -1


class Reversibility:
    """Finds which of a graph's nodes may fail, and which can be taken back.

    Attributes:
        point_of_no_return: The index of the first node whose effects cannot have a backup, or else the node count.
    """

    def __init__(self, pairs: Sequence[tuple[Node, Choice]], may_leave: Callable[[Node], bool]) -> None:
        self._pairs = pairs
        self._may_leave = may_leave
        self._failures = [index for index, pair in enumerate(pairs) if may_leave(pair[0]) or _may_fail(*pair)]
        self.point_of_no_return = self._first_irreversible()

    def reach(self, may_conflict: bool, changes_arguments: bool) -> Reach:
        """Return how far the journal must go. If the commit `may_conflict` with another thread, that can fail too."""
        last = max(self._failures, default=-1)
        needed = max(last, 0) + (last >= 0 and not self._pairs[last][1].checks_first)
        if self.point_of_no_return < needed:
            self._check_after(self.point_of_no_return, changes_arguments)
            return Reach(self.point_of_no_return, self.point_of_no_return, last)
        goes_on = may_conflict and self.point_of_no_return == len(self._pairs)
        return Reach(len(self._pairs) if goes_on else needed, needed, last)

    def _first_irreversible(self) -> int:
        size = 0
        covered = set[View]()
        for index, (node, choice) in enumerate(self._pairs):
            if _lasting_effect(node):
                return index
            for view, is_sparse in written_by(node, choice):
                if view not in covered and view.root.whole not in covered:
                    size += _bytes_of(view) * (1 + is_sparse)
                    covered |= set() if is_sparse else {view}
                    if size > MAX_BACKUP_BYTES or (is_sparse and _is_out_of_proportion(node, view)):
                        return index
        return len(self._pairs)

    def _check_after(self, point: int, changes_arguments: bool) -> None:
        """Refuse the graph unless each error after the point of no return can simply be raised to the caller."""
        culprit, choice = self._pairs[point]
        if any(self._pairs[index][1].body for index in self._failures if index >= point):
            raise MustInlineError  # only then can torch take over a node
        done = _lasting_effect(culprit) or "writes to a large tensor"
        for index in (each for each in self._failures if each >= point + choice.checks_first):
            node = self._pairs[index][0]
            if self._may_leave(node):
                reason = "it then branches on a value"
            elif node.op is assert_true:
                reason = "it then validates a value"
            elif _may_give_another_result(node):
                reason = f"the result of `{node.name}` may then have another shape"
            elif node.follows_python or changes_arguments:
                reason = f"`{node.name}` may then fail after an assignment, an append, a `try` or a `with`"
            else:
                continue
            raise UnrecordableError(
                Code.IRREVERSIBLE, f"`{culprit.name}` {done}, which a replay cannot take back, and {reason}"
            )


def _lasting_effect(node: Node) -> str:
    """Say what a node does that no backup can cover, if anything."""
    if type(node.op) is JitCall:
        return "" if node.op.is_reversible else "may print or change an object"
    is_for_good = node.draws and not stream.can_rewind(generator_of(node))
    return "draws from a generator that cannot be rewound" if is_for_good else ""


def _may_give_another_result(node: Node) -> bool:
    if type(node.op) is JitCall:
        return not node.op.has_fixed_result
    return bool(node.makes) and not isinstance(node.op, OpOverload | Op)


def generator_of(node: Node) -> torch.Generator:
    return next((each for each in node.operands if isinstance(each, torch.Generator)), torch.default_generator)


def written_by(node: Node, choice: Choice) -> list[Written]:
    """Return what a node writes, except for windows and for the rows that `row_writes` has."""
    if not node.has_effects or node.op is put_window:
        return []
    if choice.body and type(node.op) is Subgraph:
        if any(row_writes(each) for each in choice.body.choices):
            raise MustInlineError
        inside = dict.fromkeys(each for pair in choice.body.pairs for each in written_by(*pair))
        return [each for each in node.op.outside(node, list(inside)) if isinstance(each.view.root, Input)]
    views = [each for each in node.operands if type(each) is View and each.root in node.writes]
    is_exact = len(set(views)) == len(set(node.writes))
    if isinstance(node.op, Op) and choice.program:
        slots = {slot for slot, _ in choice.program.writes} - {_target(each).slot for each in row_writes(choice)}
        views = [cast(View, choice.operands[slot]) for slot in sorted(slots)]
        is_exact = True
    elif isinstance(node.op, OpOverload) and len(node.writes) == 1 and node.name.endswith("_"):
        views = views[:1]
        is_exact = True
    views = [each for each in dict.fromkeys(views) if isinstance(each.root, Input) and each.layout.extent]
    return [Written(view, not (is_exact and _changes_all(node))) for view in views]


def row_writes(choice: Choice) -> list[Step]:
    """Return the steps that write chosen rows of an operand which no other step touches."""
    steps = choice.steps if choice.program and choice.program.writes else ()
    others = (each for step in steps if not writes_rows(step) for each in step.flat_operands())
    touched = {each.slot for each in others if isinstance(each, Buffer)}
    return [step for step in steps if writes_rows(step) and _target(step).slot not in touched]


def writes_rows(step: Step) -> bool:
    width = step.operands[-1] if step.operands else None
    return step.kernel is storage.set_leaves or (type(width) is int and step.kernel is storage.put_kernel(width))


def _target(step: Step) -> Buffer:
    return cast(Buffer, step.operands[0])


def _may_fail(node: Node, choice: Choice) -> bool:
    """Return whether a node can really fail. `may_raise` errs on the safe side, which here would cost large backups."""
    if choice.body:
        return any(_may_fail(*pair) for pair in choice.body.pairs)
    if node.may_raise and choice.program and not node.draws:  # a check of constants has passed once and for all
        checked = (each for step in choice.steps[: choice.program.harmless] for each in step.flat_operands())
        return any(
            type(choice.operands.get(each.slot)) in (View, Symbol) for each in checked if isinstance(each, Buffer)
        )
    if not (node.may_raise and node.left_to_torch):
        return node.may_raise
    if not isinstance(node.op, OpOverload):
        return not (isinstance(node.op, Op) and node.name in _UPDATES)
    views = [each for each in node.operands if type(each) is View]
    is_plain = all(each.dtype.is_floating_point for each in views) and Symbol not in map(type, node.operands)
    return not (is_plain and not node.draws and (node.name in _TOTAL or torch.Tag.pointwise in node.op.tags))


def _changes_all(node: Node) -> bool:
    if isinstance(node.op, OpOverload):
        is_elementwise = torch.Tag.pointwise in node.op.tags and not node.name.startswith("masked")
        return is_elementwise or node.name in _FILLS
    return isinstance(node.op, Op) and node.name in _DENSE_ROUTINES


def _is_out_of_proportion(node: Node, view: View) -> bool:
    read = sum(_count(each) for each in node.operands if type(each) is View and each.root not in node.writes)
    return _bytes_of(view) > MAX_SPARSE_BYTES and _count(view) > _MAX_EXCESS * read


def _count(view: View) -> int:
    return math.prod(view.layout.shape)


def _bytes_of(view: View) -> int:
    return _count(view) * view.dtype.itemsize
