"""`accelerate`, and the process-wide switch that it turns on and off."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from smallops.autograd import gate
from smallops.dispatch.function import connect_callbacks
from smallops.native import startup
from smallops.patching import (
    children,
    functions,
    hooks,
    hot_methods,
    loaders,
    methods,
    module_walks,
    optimizers,
    restarts,
)
from smallops.patching.patches import Patches
from smallops.patching.verification import Verifier
from smallops.system.interruptions import fork_safe_lock

F = TypeVar("F", bound=Callable[..., Any])


class Switch:
    """Owns the mutable state of this package, and keeps torch patched while any `accelerate` block is open.

    There is just one, `SWITCH`, since native code keeps the addresses of its tables.
    """

    def __init__(self) -> None:
        self.hook_table = hooks.HookTable()
        # A fork takes the newest lock first. So this is made after the table's, which is taken while this is held.
        self.lock = fork_safe_lock()
        self.finder = hot_methods.HotMethodFinder(self.hook_table)
        self.redirector = functions.Redirector()
        self.verifier = Verifier()
        self._restarts = restarts.RestartWatcher(self.finder)
        self._blocks: list[accelerate] = []  # once for each time that it is open
        self._patches = Patches()
        self._recording_patches = Patches()

    def open(self, block: "accelerate") -> None:
        with self.lock:
            self._blocks.append(block)
            try:
                self._update()
            except BaseException:
                self._blocks.remove(block)
                self._update()
                raise

    def close(self, block: "accelerate") -> None:
        with self.lock:
            if block in self._blocks:
                self._blocks.remove(block)
            self._update()

    def _records(self) -> bool:
        return bool(self._blocks) and all(each.record for each in self._blocks)

    def _update(self) -> None:
        """Make or undo the patches, as the open blocks ask."""
        if not self._records():
            self._recording_patches.undo()
        if not self._blocks:
            self._patches.undo()
        elif startup.mode().entry:
            if not self._patches.are_made:
                self._install(self._patches)
            if self._records() and not self._recording_patches.are_made:
                self.finder.install(self._recording_patches)

    def _install(self, patches: Patches) -> None:
        connect_callbacks()
        restarts.start_counting()
        # The shortcuts come first, since their trials need torch's own methods.
        for each in self.verifier.verified([*module_walks.SHORTCUTS, loaders.SHORTCUT]):
            patches.set(each.kind, each.name, patches.shortcut(each.quick, each.original))
        optimizers.install(patches)
        methods.install(patches)
        self.redirector.install(patches)
        gate.plan_passes(True, self._records)
        patches.on_undo(gate.plan_passes, False)
        self._restarts.install(patches)
        children.install(patches, self._records)


SWITCH = Switch()


class accelerate(contextlib.AbstractContextManager[None]):
    """Speed up torch code without editing it: its ops, its modules' hot methods, its backward passes and optimizers.

    >>> with accelerate():
    ...     doubled = 2 * torch.ones(5)

    It takes effect when it is called, in every thread. Used in a `with` block or as a decorator, it restores
    torch when the last such block or call ends. Otherwise it stays on. Outside native mode it does nothing.

    Args:
        record: Whether to record the methods of modules that are called often, as `fuse` would. While any block
            that says no is open, none is recorded or replayed.
    """

    def __init__(self, *, record: bool = True) -> None:
        if not isinstance(record, bool):
            raise TypeError(f"accelerate(): record must be a bool, not {type(record).__name__}")
        self.record = record
        SWITCH.open(self)
        self._awaits_block = True  # the first `with` takes over this opening, rather than adding one

    def __enter__(self) -> None:
        with SWITCH.lock:
            if not self._awaits_block:
                SWITCH.open(self)
            self._awaits_block = False

    def __exit__(self, *_: object) -> None:
        with SWITCH.lock:
            self._awaits_block = False
            SWITCH.close(self)

    def __call__(self, function: F) -> F:
        self.__exit__()

        @functools.wraps(function)
        def accelerated(*args: object, **kwargs: object) -> Any:
            with accelerate(record=self.record):
                return function(*args, **kwargs)

        return cast(F, accelerated)
