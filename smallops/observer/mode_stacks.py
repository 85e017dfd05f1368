"""Puts a capture's modes on torch's stacks and takes them off, and hides them from the code that it observes.

A mode's own `__enter__` would also set flags that every thread sees.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import CodeType
from typing import NamedTuple

from smallops import torch_internals
from smallops.observer.libraries import is_ours, library_path
from smallops.system.trust import Trust, declared_for

QUERIES = set(map(id, torch_internals.MODE_QUERIES))


class Stack(NamedTuple):
    """One of the thread's two stacks of modes. While a mode handles a call, torch has taken it off."""

    length: Callable[[], int]
    at: Callable[[int], object]
    push: Callable[[object], None]
    pop: Callable[[], object]

    def remove(self, mode: object) -> bool:
        """Take a mode off the stack, wherever it lies. Return whether it was there."""
        modes = list(map(self.at, range(self.length())))
        depth = next((depth for depth, each in enumerate(reversed(modes), 1) if each is mode), 0)
        for other in reversed([self.pop() for _ in range(depth)][:-1]):
            self.push(other)
        return bool(depth)

    def insert(self, mode: object) -> None:
        """Put a mode back at the bottom. It was there before, since no capture starts within another mode."""
        for each in [mode, *reversed([self.pop() for _ in range(self.length())])]:
            self.push(each)

    @contextlib.contextmanager
    def without(self, mode: object) -> Iterator[None]:
        was_there = self.remove(mode)
        try:
            yield
        finally:
            if was_there:
                self.insert(mode)


FUNCTION_MODES = Stack(
    torch_internals.function_stack_length,
    torch_internals.function_mode_at,
    torch_internals.push_function_mode,
    torch_internals.pop_function_mode,
)
DISPATCH_MODES = Stack(
    torch_internals.dispatch_stack_length,
    torch_internals.dispatch_mode_at,
    torch_internals.push_dispatch_mode,
    lambda: torch_internals.pop_dispatch_mode(None),
)


class RecordingModes:
    """The function mode and the dispatch mode of one capture."""

    def __init__(self) -> None:
        self._function_mode: object = None
        self._dispatch_mode: object = None
        self._pass = torch_internals.current_graph_task_id()  # the backward pass that the call is within, if any

    def enter(self, function_mode: object, dispatch_mode: object) -> None:
        self._function_mode = function_mode
        self._dispatch_mode = dispatch_mode
        DISPATCH_MODES.push(dispatch_mode)
        FUNCTION_MODES.push(function_mode)

    def leave(self) -> bool:
        """Remove both modes. Return False while the function mode is handling a call, since torch will put it back."""
        if torch_internals.current_graph_task_id() != self._pass:
            return False
        DISPATCH_MODES.remove(self._dispatch_mode)
        return FUNCTION_MODES.remove(self._function_mode)

    def hidden_from(self, query: Callable[..., object]) -> Callable[..., object]:
        """Return a function that answers as one of the `QUERIES` would outside the capture."""

        def ask(*args: object, **kwargs: object) -> object:
            with FUNCTION_MODES.without(self._function_mode), DISPATCH_MODES.without(self._dispatch_mode):
                return query(*args, **kwargs)

        return ask


def may_know(code: CodeType) -> bool:
    """Return whether some code asks about modes only so as to pass a call on to them."""
    if is_ours(code):
        return declared_for(code) is not Trust.OBSERVED  # our observed code makes calls for the program
    path = library_path(code.co_filename) or ""
    # The functions behind `unique` ask, and then leave the passing on to another, which asks again.
    return path == "torch/functional.py" or (path.startswith("torch/") and "handle_torch_function" in code.co_names)
