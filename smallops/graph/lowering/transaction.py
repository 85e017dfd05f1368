"""Makes a replay a transaction: which nodes are in the journal, where it is settled, and what a failure leads to."""

import collections
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from smallops.dispatch.program import FRAME, Held, ProgramBuilder, Step
from smallops.dispatch.sizes import recorded
from smallops.graph.ir import Argument, Graph, Input, Node
from smallops.graph.lowering.arithmetic import NumberLowering
from smallops.graph.lowering.choices import Body, Choice
from smallops.graph.lowering.journal import JournalLowering
from smallops.graph.lowering.memory import Memory
from smallops.graph.lowering.reversibility import Recovery, Reversibility, row_writes
from smallops.graph.subgraphs import Subgraph
from smallops.native.abi.plan import Write
from smallops.native.runtime import journal
from smallops.native.runtime.autograd import gate


class Journaling(Protocol):
    """Adds steps `before`, `within` and `after` each node's own, given its index."""

    def before(self, index: int) -> Recovery: ...
    def within(self, index: int, first: int) -> None: ...
    def after(self, index: int) -> None: ...


class _WithinCall(NamedTuple):
    """The journal's steps in a subroutine. Its caller has made the backups and the mark, if they are needed."""

    journal: JournalLowering
    body: Body

    def before(self, index: int) -> Recovery:
        if (node := self.body.graph.nodes[index]).draws and self.journal.has_mark_for(node):
            self.journal.before_draw(node)
        return Recovery.RETRY

    def within(self, index: int, first: int) -> None:
        pass

    def after(self, index: int) -> None:
        if (node := self.body.graph.nodes[index]).draws and self.journal.has_mark_for(node):
            self.journal.after_draw(node, self.body.choices[index])


class Transaction:
    """Adds the journal's steps and the settling ones."""

    def __init__(
        self,
        builder: ProgramBuilder,
        memory: Memory,
        numbers: NumberLowering,
        graph: Graph,
        pairs: Sequence[tuple[Node, Choice]],
        may_conflict: bool,
    ) -> None:
        self._builder = builder
        self._pairs = pairs
        self._journal = JournalLowering(builder, memory, numbers)
        # Capture does not see when a list or a dict among the arguments changes.
        holders = (each.destination.holder for each in graph.effects if each.destination)
        changes_arguments = any(type(each) is Argument and each.slot < builder.argument_end for each in holders)
        reversibility = Reversibility(pairs, numbers.may_leave)
        self._reach = reversibility.reach(may_conflict, changes_arguments)
        self._journal.single_thread_flag[0] = may_conflict and reversibility.point_of_no_return < len(pairs)
        self._may_shun_threads = may_conflict or graph.branches
        self._adds_to_gradients = may_add_to_gradients(graph)
        self._writes, self._made_before = _writes_in_order(graph, memory)
        self._settled_with: int | None = None  # the count of writes that the latest `settle` has

    @property
    def flag_for_conflicts(self) -> bytearray | None:
        """The flag by which a conflict makes the plan shun threads, since they may write what it has backed up."""
        return self._journal.single_thread_flag if self._journal.has_backups else None

    def before(self, index: int) -> Recovery:
        """Add the steps that come before a node's, and return what is to happen if it fails."""
        node, choice = self._pairs[index]
        was_settled = self._settled_with is not None
        settles_here = node.has_effects and index >= self._reach.end_alone and not was_settled
        if was_settled or settles_here:
            self._settle(self._made_before[index if index <= self._reach.last_failure else -1])
        if node.has_effects and index < self._reach.end:
            self._journal.before(node, choice)
        if was_settled or (settles_here and not choice.checks_first):
            return Recovery.RAISE
        return Recovery.HAND_BACK if settles_here or row_writes(choice) else Recovery.RETRY

    def within(self, index: int, first: int) -> None:
        if self._pairs[index][0].has_effects and index < self._reach.end:
            self._journal.within(first)

    def after(self, index: int) -> None:
        node, choice = self._pairs[index]
        if node.has_effects and index < self._reach.end:
            self._journal.after(node, choice)
        if self._settled_with is not None and index == len(self._pairs) - 1:
            self._settle(self._made_before[-1])

    def within_call(self, body: Body) -> Journaling:
        return _WithinCall(self._journal, body)

    def admit(self) -> None:
        """Add the prologue's checks for other threads, if the plan shuns them or may come to."""
        if self._adds_to_gradients:
            self._builder.steps.append(Step.of(gate.claim_gradients, (), self._builder.new_slot(unused=True)))
        can_be_set = self._may_shun_threads and (self._journal.has_backups or self._journal.has_marks)
        if can_be_set or self._journal.single_thread_flag[0]:
            self._builder.run(journal.admit, Held(self._journal.single_thread_flag))

    def _settle(self, count: int) -> None:
        if count != self._settled_with:
            kernel = journal.settle_if_alone if self._reach.end > self._reach.end_alone else journal.settle
            self._builder.run(kernel, FRAME, self._writes, count)
            self._settled_with = count


def may_add_to_gradients(graph: Graph) -> bool:
    """Return whether a graph adds in place to an input that could be another's `.grad`."""
    shapes = {recorded(root.layout.shape) for root in graph.inputs if root.requires_grad}
    adding = (node for node in graph.nodes if node.writes and _adds(node))
    sums = (root for node in adding for root in node.writes if isinstance(root, Input))
    return any(not root.requires_grad and recorded(root.layout.shape) in shapes for root in sums)


def _adds(node: Node) -> bool:
    return any(map(_adds, node.op.body.nodes)) if type(node.op) is Subgraph else node.name == "add_"


def _writes_in_order(graph: Graph, memory: Memory) -> tuple[list[int], list[int]]:
    """Return a packed `Write` for each write to an input, and how many come before each node and before the end."""
    bumps = collections.Counter(dict(graph.version_bumps))
    remaining = collections.Counter(root for node in graph.nodes for root in node.writes)
    words = list[int]()
    counts = [0]
    for node in graph.nodes:
        inputs = [root for root in node.writes if isinstance(root, Input)]
        for root in inputs:
            share = bumps[root] // remaining[root]  # a routine may move a counter further than an op
            bumps[root] -= share
            remaining[root] -= 1
            words += Write.pack(slot=memory.homes[root].slot, version_bumps=share)
        counts.append(counts[-1] + len(inputs))
    return words, counts
