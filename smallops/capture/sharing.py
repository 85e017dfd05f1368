"""The memory that a recorded call has both as a tensor and as a NumPy array.

NumPy's part of a replay runs as early as it can, so it must not need what a node writes.
"""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.graph.ir import Root

Array = np.ndarray[Any, Any]


class SharedMemory:
    def __init__(self) -> None:
        self._shared: list[tuple[Root, Array, bool]] = []
        self._written: list[Array] = []
        self._constants: dict[Root, tuple[Array, bytes]] = {}
        self._bases: dict[Root, str] = {}

    def share(self, root: Root, array: Array, is_copied: bool = False) -> None:
        """Note that NumPy has some of a root's memory. With `is_copied`, a replay has two separate copies."""
        self._shared.append((root, array, is_copied))

    def add_constant(self, root: Root, array: Array, base: str | None) -> None:
        """Note an array of which a replay has a copy. `base` names the program's array that it is a view of, if any."""
        self._constants[root] = array, array.tobytes()
        if base:
            self._bases[root] = base

    def roots(self) -> list[Root]:
        return [root for root, _, _ in self._shared]

    def check_may_last(self, roots: Iterable[Root]) -> None:
        """Check roots that the program or a backward pass can reach after the call: no copy may stand for a view."""
        for base in filter(None, map(self._bases.get, roots)):
            raise UnrecordableError(Code.NUMPY, f"a tensor that it makes of a view of `{base}` outlasts it")

    def note_write(self, root: Root) -> None:
        for _, array, is_copied in [each for each in self._shared if each[0] is root]:
            others = (other for each, other, _ in self._shared if each is not root)
            if is_copied or any(np.may_share_memory(array, other) for other in others):
                raise UnrecordableError(Code.NUMPY, "it writes to a tensor whose memory is a NumPy array's")
            self._written.append(array)

    def check_unwritten(self, arrays: list[Array]) -> None:
        if any(np.may_share_memory(array, written) for array in arrays for written in self._written):
            raise UnrecordableError(Code.NUMPY, "it has NumPy read what it has written through a tensor")

    def check_constants(self, roots: Collection[Root] | None = None) -> None:
        used = (each for root, each in self._constants.items() if roots is None or root in roots)
        if self._constants and any(array.tobytes() != content for array, content in used):
            raise UnrecordableError(Code.NUMPY, "it changes a NumPy array that it has made a tensor of")
