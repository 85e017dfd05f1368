"""Lets smallops' own functions take part whole in the recording that this thread is making, if any."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch


class Recorder(Protocol):
    def splice(self, function: Any, reference: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make and record a call of a routine, whose torch version is `reference`."""

    def call_out(self, name: str, function: Callable[..., Any], args: Any, written: list[torch.Tensor]) -> Any:
        """Make and record a call of a Python function that touches nothing but its arguments."""

    def call_unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        """Make a call that is no part of the recording."""

    def live_groups(self, optimizer: Any) -> list[dict[str, Any]]:
        """Return an optimizer's groups, with symbolic numbers for their numbers."""

    def give_up(self, reason: str, for_now: bool = False) -> None:
        """Let the call go on unrecorded. `for_now` says that the next may well be recordable."""


class _Thread(threading.local):
    recorder: Recorder | None = None
    depth = 0  # how many calls that the entry found no plan for are under way


THREAD = _Thread()


def current() -> Recorder | None:
    return None if torch.compiler.is_dynamo_compiling() else THREAD.recorder
