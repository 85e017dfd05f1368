"""The steps around a node that keep the journal: backups of what it writes, and marks of the generators."""

import math
from typing import Any, cast

import torch

from smallops.dispatch.jit_calls import JitCall
from smallops.dispatch.program import FRAME, Held, ProgramBuilder, Step
from smallops.dispatch.sizes import domain_of
from smallops.dispatch.trees import leaves
from smallops.dispatch.values import Buffer
from smallops.graph.ir import Input, Layout, Node, Symbol, View, put_window
from smallops.graph.lowering.arithmetic import NumberLowering
from smallops.graph.lowering.choices import Choice
from smallops.graph.lowering.memory import Memory
from smallops.graph.lowering.reversibility import generator_of, row_writes, writes_rows, written_by
from smallops.graph.subgraphs import Subgraph
from smallops.kernels import storage
from smallops.native import startup
from smallops.native.abi.plan import SCRATCH_SLOT
from smallops.native.runtime import backups, draws, journal, marks, steps
from smallops.torch_internals import OpOverload

# These draws are *steady*: how many words they take from a generator depends only on their operands' forms.
_STEADY_DRAWS = {"bernoulli", "bernoulli_", "exponential_", "uniform_", "rand", "rand_like", "native_dropout"}
_STEADY_DRAWS |= {"randint", "randint_like", "randperm", "random_", "multinomial", "cauchy_", "geometric_"}
_NORMAL_DRAWS = {"normal", "normal_", "randn", "randn_like"}  # likewise, unless they are drawn in pairs


class JournalLowering:
    """Adds the journal's steps. A view that is written whole is backed up once, and a generator is marked once.

    Attributes:
        single_thread_flag: A one-byte flag. If it is set, calls run as written while there are other threads.
    """

    def __init__(self, builder: ProgramBuilder, memory: Memory, numbers: NumberLowering) -> None:
        self._builder = builder
        self._memory = memory
        self._numbers = numbers
        self._covered: set[View] = set()  # the views that have a full backup
        self._marks: dict[torch.Generator, Buffer] = {}
        self._unsealed: list[Buffer] = []  # sparse backups that have yet to learn which elements the node changed
        self._for_rows: list[Buffer | None] = []  # for each of the node's steps that writes rows
        self.has_backups = False
        self.single_thread_flag = bytearray(1)

    @property
    def has_marks(self) -> bool:
        return bool(self._marks)

    def before(self, node: Node, choice: Choice) -> None:
        if node.op is put_window:
            self._back_up_window(*cast(tuple[View, Symbol, View], node.args))
        if choice.body and type(node.op) is Subgraph:
            for each in (each for each in choice.body.graph.nodes if each.op is put_window):
                whole, start = node.op.outside(node, each.args[:2])
                self._back_up_window(whole, start, cast(View, each.args[2]))
        for view, is_sparse in written_by(node, choice):
            if view not in self._covered and view.root.whole not in self._covered:
                self._back_up(view, is_sparse)
        # Their memory is taken now, so that it lies apart from what the node's own steps will use.
        self._for_rows = [self._reserve_rows(step, choice) for step in filter(writes_rows, choice.steps)]
        if type(node.op) is JitCall:
            for save in node.op.savers:
                entry = self._reserve(journal.Call.nbytes), startup.load(journal.call)
                self._builder.run(journal.add_call, FRAME, *entry, self._builder.call_python(save))
        elif node.draws and not choice.body:
            self.before_draw(node)
        elif node.draws and not self.has_mark_for(node):  # a subroutine has its own steps around each draw
            self.before_draw(node)
            self._builder.run(marks.after_draw, FRAME, self._marks[generator_of(node)], 0, 0)

    def has_mark_for(self, node: Node) -> bool:
        return generator_of(node) in self._marks

    def before_draw(self, node: Node) -> None:
        if (generator := generator_of(node)) in self._marks:
            self._builder.run(marks.before_draw, FRAME, self._marks[generator])
        else:
            self._marks[generator] = mark = self._reserve(marks.Mark.nbytes)
            undo = startup.load(marks.rewind)
            self._builder.run(marks.mark, FRAME, mark, undo, Held(generator), Held(self.single_thread_flag))

    def within(self, first: int) -> None:
        """Insert backups of rows among a node's own steps, from index `first`. Only those work out which rows."""
        builder = self._builder
        reserved = iter(self._for_rows)
        own = builder.steps[first:]
        builder.steps[first:] = []
        for step in own:
            if writes_rows(step) and (memory := next(reserved)):
                target, rows, count, run, leaf_count = _rows_of(step)
                where = startup.load(backups.restore), target.slot, run, target.offset
                builder.run(backups.back_up_rows, FRAME, memory, *where, rows, count, leaf_count)
            builder.steps.append(step)

    def after(self, node: Node, choice: Choice) -> None:
        while self._unsealed:
            self._builder.run(backups.seal, FRAME, self._unsealed.pop())
        if node.draws and not (choice.body or type(node.op) is JitCall):
            self.after_draw(node, choice)

    def after_draw(self, node: Node, choice: Choice) -> None:
        is_steady = _is_steady_in_torch(node, choice)
        if not is_steady and _is_drawn_by_torch(choice):  # another thread's draw could not be told from the node's
            self.single_thread_flag[0] = True
        draw_length = _draw_length_of(node) if is_steady else (0, 0)
        self._builder.run(marks.after_draw, FRAME, self._marks[generator_of(node)], *draw_length)

    def _back_up(self, view: View, is_sparse: bool) -> None:
        slot, start = self._memory.address_of(view)
        run, dims = runs_of(view.layout)
        memory = self._reserve_backup(run, math.prod(dims[::2]), is_sparse)
        undo = startup.load(backups.restore)
        self._builder.run(backups.back_up_view, FRAME, memory, undo, slot, run, start, [*dims, 0])
        if is_sparse:
            self._unsealed.append(memory)
        else:
            self._covered.add(view)

    def _back_up_window(self, whole: View, start: Symbol, window: View) -> None:
        if isinstance(whole.root, Input) and whole not in self._covered:
            slot = self._memory.address_of(whole).slot
            run = window.layout.nbytes
            where = slot, run, self._numbers.double_of(start), whole.dtype.itemsize
            undo = startup.load(backups.restore)
            self._builder.run(backups.back_up_window, FRAME, self._reserve_backup(run, 1), undo, *where)

    def _reserve_rows(self, step: Step, choice: Choice) -> Buffer | None:
        target, _, count, run, leaf_count = _rows_of(step)
        if step in row_writes(choice) and isinstance(cast(View, choice.operands[target.slot]).root, Input):
            return self._reserve_backup(run, count * max(leaf_count.bit_length(), 1))
        return None

    def _reserve_backup(self, run: int, count: int, is_sealed: bool = False) -> Buffer:
        self.has_backups = True
        return self._reserve(backups.size_of(run, count, is_sealed))

    def _reserve(self, size: int) -> Buffer:
        return Buffer(torch.uint8, (), (), SCRATCH_SLOT, self._memory.scratch.take(size))


def _draw_length_of(node: Node) -> tuple[Held, int]:
    """Return memory with a `marks.DrawLength` for each size, and the offset of the one for the size at hand."""
    domain = domain_of(leaves(node.layouts))
    count = len(domain.values) if domain else 1
    index = cast(Any, domain.size) - domain.values[0] if domain else 0
    return Held(bytearray(count * marks.DrawLength.nbytes)), index * marks.DrawLength.nbytes


def _is_drawn_by_torch(choice: Choice) -> bool:
    return not choice.program or any(step.kernel is steps.call_python for step in choice.steps)


def _is_steady_in_torch(node: Node, choice: Choice) -> bool:
    """Return whether torch makes a node's draws, and always takes as many words for them."""
    if choice.program:
        return _is_drawn_by_torch(choice)
    if isinstance(node.op, OpOverload) and node.name in _NORMAL_DRAWS:
        layout = (node.makes[0].whole if node.makes else cast(View, node.args[0])).layout
        return not node.varies and layout.is_dense and layout.extent >= draws.BLOCK
    return isinstance(node.op, OpOverload) and node.name in _STEADY_DRAWS


def runs_of(layout: Layout) -> tuple[int, list[int]]:
    """Return the length of a view's runs of adjacent bytes, and the sizes and strides by which those repeat."""
    run = layout.dtype.itemsize
    dims = list[int]()
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if stride * layout.dtype.itemsize == run:
            run *= size
        elif stride and size > 1:
            dims += size, stride * layout.dtype.itemsize
    return run, dims


def _rows_of(step: Step) -> tuple[Buffer, Buffer, int, int, int]:
    """Return a step's target, its row indices, their count, the bytes in a row, and a sum tree's leaf count or 0."""
    if step.kernel is storage.set_leaves:
        tree, leaf_count, rows, _, _, count = cast(tuple[Buffer, int, Buffer, Buffer, int, int], step.operands)
        return tree, rows, count, tree.dtype.itemsize, leaf_count
    target, _, rows, count, width = cast(tuple[Buffer, Buffer, Buffer, int, int], step.operands)
    return target, rows, count, width * target.dtype.itemsize, 0
