"""The backward passes that are under way, in all threads."""

import os
import threading
import time
from collections.abc import Collection

from smallops.autograd.cpp import Node
from smallops.compiler.structs import keep_forever
from smallops.native.abi import python_api
from smallops.native.runtime.autograd.gate import GATE, is_claimed
from smallops.system.interruptions import fork_safe_lock

_POLL_SECONDS = 1e-4

LOCK = fork_safe_lock()  # held to begin a pass, to make one by plans, and to change a node's edges
UNDER_WAY: dict[int, tuple[int, list[Node]]] = {}  # for each pass: its thread, and its unexpanded fused nodes


def wait_until_unused(nodes: Collection[Node]) -> None:
    """Wait until no other thread's pass runs any of these fused nodes. The caller holds the lock.

    The program's own code never runs in a pass that has a fused node, so such a pass ends by itself.
    """
    wanted = set(nodes)
    thread = threading.get_ident()
    while any(other != thread and not wanted.isdisjoint(fused) for other, fused in list(UNDER_WAY.values())):
        time.sleep(_POLL_SECONDS)


def share_with_replays() -> None:
    """Let the replays that add to gradients see the passes, and the passes see them."""
    GATE.claim = keep_forever(object())
    GATE.passes = keep_forever(UNDER_WAY)


def wait_for_replays() -> None:
    """Wait while another thread's replay adds to gradients, since it does not take torch's lock for that."""
    while is_claimed() and GATE.claimant != python_api.current_thread_state():
        time.sleep(_POLL_SECONDS)


def _forget_other_threads() -> None:
    for key, (thread, _) in list(UNDER_WAY.items()):
        if thread != threading.get_ident():
            del UNDER_WAY[key]
    if GATE.passes:
        share_with_replays()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
