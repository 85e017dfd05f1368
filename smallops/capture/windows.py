"""Records windows: views at an index that changes between calls, such as `buffer[step]`.

The function gets torch's own view. In the graph, an op works on a copy of those elements, which is copied back if it
writes. Any other use of the view pins the index.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from smallops.capture.tracking import Tracker
from smallops.graph.ir import Input, Layout, Node, Root, View, put_window, take_window
from smallops.observer.tape import Tape
from smallops.torch_internals import cpp_address_of

_ChangingDim = tuple[range, int, int | None]  # its indices, its stride, and the slice's length if it is sliced


@dataclass(eq=False)
class _Window:
    """A run of consecutive elements of a root, whose start changes between calls."""

    base: torch.Tensor
    root: Root
    start: float  # where it begins in the root, as a symbolic number
    offset: int  # where it begins in the storage, in this call
    layout: Layout
    copy: tuple[int, Node] | None = None  # the index and the node of its latest copy, while that is valid


class Windows:
    def __init__(self, tape: Tape, tracker: Tracker, nodes: list[Node]) -> None:
        self._tape = tape
        self._tracker = tracker
        self._nodes = nodes
        self._open: dict[_Window, int] = {}  # the storage of each window whose index is not pinned
        self._views: dict[int, tuple[torch.Tensor, _Window | None]] = {}  # by id, the known views of those storages
        self._written: list[tuple[_Window, Root]] = []
        tracker.before_lookup = self._pin_windows_of

    def open(self, base: torch.Tensor, key: tuple[Any, ...], view: torch.Tensor) -> None:
        """Take note of a view that a key with symbolic numbers has given."""
        layout = Layout.of(view)
        found = self._tracker.view(view)
        root = found.root
        if not (layout.is_compact and root.layout.is_addressable and self._tracker.root(base) is root):
            self._tape.pin(key)
            return
        dims, numbers = _changing_dims(self._tape, base, key)
        locate = functools.partial(_start, dims, found.start - _start(dims, 0, *numbers))
        flat = Layout.dense(layout.dtype, [layout.extent])
        window = _Window(base, root, self._tape.compute(locate, *numbers), int(view.storage_offset()), flat)
        self._open[window] = cpp_address_of(view.untyped_storage())
        self._views |= {id(base): (base, None), id(view): (view, window)}

    def view(self, tensor: torch.Tensor, requires_grad: bool = False) -> View:
        """Return a node's operand for a tensor. If that lies in a window, it is a view of the window's copy."""
        if not (window := self._window_of(tensor)):
            return self._tracker.view(tensor, requires_grad)
        layout = Layout.of(tensor)
        start = int(tensor.storage_offset()) - window.offset
        if layout.dtype != window.layout.dtype or start < 0 or start + layout.extent > window.layout.extent:
            return self._tracker.view(tensor, requires_grad)
        if not (window.copy and self._nodes[window.copy[0] : window.copy[0] + 1] == [window.copy[1]]):
            operands = window.root.whole, self._tape.symbol(window.start), window.layout.extent
            node = Node("take_window", take_window, operands, results=(Root(window.layout).whole,))
            window.copy = len(self._nodes), node
            self._nodes.append(node)
        return View(window.copy[1].makes[0], layout, start, requires_grad)

    def write(self, tensor: torch.Tensor, operand: View) -> Root:
        """Note a write that is about to happen. Return the root that it ends up in."""
        copies = {window.copy[1].makes[0]: window for _, window in self._views.values() if window and window.copy}
        if operand.root in copies:
            self._written.append((copies[operand.root], operand.root))
            return self._tracker.write(copies[operand.root].base)
        return self._tracker.write(tensor)

    def is_view(self, result: torch.Tensor, operands: list[torch.Tensor]) -> bool:
        """Take note of what a call returned. Return whether it is part of a window."""
        storage = self._storage_of(result)
        if storage not in self._open.values():
            return False
        source = next((each for each in operands if cpp_address_of(each.untyped_storage()) == storage), None)
        window = None if source is None else self._window_of(source)
        if window is None and source is not None:
            self._pin_windows_of(source)
        self._views.setdefault(id(result), (result, window))
        return window is not None

    def after(self, node: Node) -> list[Node]:
        """Return the nodes that copy back the windows which a node has written."""
        for window in self._open if node.writes else ():
            if window.root in node.writes or (isinstance(window.root, Input) and node.has_effects):
                window.copy = None
        nodes = []
        for window, copy in self._written:
            operands = window.root.whole, self._tape.symbol(window.start), copy.whole
            nodes.append(Node("put_window", put_window, operands, writes=(window.root,)))
        self._written = []
        return nodes

    def may_hold(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor may lie in a window, so that asking for its view would pin that."""
        if id(tensor) in self._views:
            return self._window_of(tensor) is not None
        return self._storage_of(tensor) in self._open.values()

    def _storage_of(self, tensor: torch.Tensor) -> int:
        """Return a tensor's storage, or zero if it has none or no window is open."""
        return cpp_address_of(tensor.untyped_storage()) if self._open and tensor.layout is torch.strided else 0

    def _window_of(self, tensor: torch.Tensor) -> _Window | None:
        window = self._views.get(id(tensor), (None, None))[1]
        return window if window in self._open else None

    def _pin_windows_of(self, tensor: torch.Tensor) -> None:
        """Pin the windows that a tensor may be a view of, since the graph is about to rely on its present offset."""
        if not (storage := self._storage_of(tensor)):
            return
        known = self._views.get(id(tensor))
        for window in [each for each, at in self._open.items() if at == storage and (not known or known[1] is each)]:
            self._tape.pin(window.start)
            del self._open[window]


def is_window_key(tape: Tape, key: tuple[object, ...]) -> bool:
    """Return whether a key gives a view, and has symbolic numbers that only say where that begins."""
    if any(type(each) is slice and tape.is_symbolic(each.step) for each in key):
        return False
    atoms = [atom for each in key for atom in ((each.start, each.stop) if type(each) is slice else [each])]
    are_basic = all(each is None or each is ... or type(each) in (int, np.int64) for each in atoms)
    return are_basic and any(map(tape.is_symbolic, atoms))


def _changing_dims(tape: Tape, base: torch.Tensor, key: tuple[Any, ...]) -> tuple[list[_ChangingDim], list[object]]:
    dims = list[_ChangingDim]()
    numbers = list[object]()
    dim = 0
    for part in key:
        if tape.is_symbolic(part):
            dims.append((range(base.size(dim)), base.stride(dim), None))
            numbers += part, None, None
        elif type(part) is slice and (tape.is_symbolic(part.start) or tape.is_symbolic(part.stop)):
            indices = range(base.size(dim))
            dims.append((indices, base.stride(dim), len(indices[part])))
            numbers += part.start, part.stop, part.step
        if part is ...:
            dim += base.dim() - sum(each is not None and each is not ... for each in key)
        elif part is not None:
            dim += 1
    return dims, numbers


def _start(dims: list[_ChangingDim], start: float, *numbers: Any) -> float:
    """Return where a window begins in its root. It is a float, since a plan serves only integers of one magnitude."""
    for index, (indices, stride, length) in enumerate(dims):
        if length is None:
            start += indices[numbers[3 * index]] * stride
        elif len(chosen := indices[slice(*numbers[3 * index : 3 * index + 3])]) == length:
            start += chosen[0] * stride
        else:
            raise IndexError("the slice has another length than when it was recorded")
    return float(start)
