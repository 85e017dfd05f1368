"""The recording that this thread is making, if any. Through it, a routine or a kernel becomes a single node."""

import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch

from smallops.dispatch.jit_calls import JitCall
from smallops.dispatch.obstacles import Code
from smallops.dispatch.op import Op
from smallops.dispatch.trees import Args, Kwargs

T = TypeVar("T")


class ActiveRecording(Protocol):
    def splice(self, op: Op, in_torch: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        """Call an op and record it as one node. If that is impossible, call and record `in_torch`."""

    def call_kernel(self, call: JitCall, args: Args, written: list[torch.Tensor]) -> object:
        """Make and record a call of a `kernel`."""

    def rely_on(self, ask: Callable[[], T], source: str) -> T:
        """Return a setting as it is now, and guard it as it was when the call first asked."""

    def call_unwatched(self, function: Callable[..., T], *args: object) -> T:
        """Make a call that is no part of the recording."""

    def live_groups(self, optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
        """Return an optimizer's groups, with symbolic numbers for their settings."""

    def give_up(self, code: Code, reason: str) -> None:
        """Let the call go on unrecorded."""


class _Thread(threading.local):
    recorder: ActiveRecording | None = None
    is_counted = True  # whether profiles count this thread's calls
    is_planning = False
    depth = 0  # how many calls are being planned or recorded, one within another


THREAD = _Thread()


def current() -> ActiveRecording | None:
    return None if torch.compiler.is_dynamo_compiling() else THREAD.recorder
