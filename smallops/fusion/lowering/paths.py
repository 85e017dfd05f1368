"""The steps that check a call against the recorded path, and that let it leave the path without a trace."""

import functools
from collections.abc import Callable

import torch

from smallops.dispatch.checking import state_of
from smallops.dispatch.program import FRAME, Compiled, Operand, ProgramBuilder
from smallops.dispatch.values import UnsupportedError
from smallops.fusion.graph.ir import Input, Node, View
from smallops.fusion.lowering.memory import Memory
from smallops.native.compiler.structs import joined
from smallops.native.runtime import paths

MAX_BACKUP_BYTES = 16 << 20


class PathLowering:
    """What is written or drawn before the last check is backed up, and put back if a check fails.

    Attributes:
        turns: One for each check so far.
    """

    def __init__(self, builder: ProgramBuilder, memory: Memory, early: list[Node]) -> None:
        """The `early` nodes are those before the last check."""
        self._builder, self._memory, self._early = builder, memory, set(early)
        self._backups: dict[View, list[int]] = {}
        self._rewinder, self._size = 0, 0
        self.turns: list[int] = []

    def before(self, node: Node) -> None:
        if node not in self._early:
            return
        if node.draws and not self._rewinder:
            given = (each for early in self._early for each in early.operands if isinstance(each, torch.Generator))
            self._rewinder = self._builder.call_python(_marker([torch.default_generator, *given])).slot
        for view in node.operands:
            if type(view) is View and isinstance(view.root, Input) and view.root in node.writes:
                self._back_up(view)

    def check(self, kernel: Compiled, *operands: Operand, outcome: object) -> None:
        self.turns.append(hash((*self.turns[-1:], outcome)) | 1)
        undo = [self._rewinder, len(self._backups), *joined(reversed(self._backups.values()))]
        self._builder.run(kernel, FRAME, *operands, self.turns[-1], undo)

    def _back_up(self, view: View) -> None:
        if view in self._backups or view.root.whole in self._backups:
            return
        (slot, offset), size = self._memory.address_of(view), view.layout.nbytes
        self._size += size
        if self._size > MAX_BACKUP_BYTES:
            raise UnsupportedError(f"it writes to over {MAX_BACKUP_BYTES >> 20} MB of tensors before it branches")
        self._backups[view] = paths.Backup.pack(
            slot=slot, offset=offset, copy=self._memory.scratch.take(size), size=size
        )
        self._builder.run(paths.back_up, FRAME, self._backups[view])


def _marker(generators: list[torch.Generator]) -> Callable[[], Callable[[], object]]:
    """Return a function that gives another, which takes the generators back to where they then were."""
    first, *others = dict.fromkeys(generators)
    if not others:
        return lambda: functools.partial(first.set_state, state_of(first))
    markers = [_marker([each]) for each in (first, *others)]
    return lambda: functools.partial(lambda *rewinders: [each() for each in rewinders], *(each() for each in markers))
