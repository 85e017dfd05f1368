"""The state that libraries keep out of the observer's sight: torch's generators, modes and hooks, and some settings."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from smallops.dispatch.checking import state_of
from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.native.abi import raw
from smallops.native.abi.probe import symbol_address
from smallops.native.abi.search import ProbeError
from smallops.observer.state import State
from smallops.torch_internals import (
    DisableTorchFunction,
    are_functorch_transforms_active,
    function_stack_length,
    get_deterministic_algorithms,
    get_fills_uninitialized_memory,
    top_saved_tensors_hooks,
)


class Generators:
    """Checks that a capture moves torch's random generators only by its recorded draws, as a replay will."""

    def __init__(self) -> None:
        self._states: dict[torch.Generator, bytes] = {}  # as the latest draw left them
        self._saved: set[tuple[torch.Generator, bytes]] = set()
        self._was_set = False
        self.watch(torch.default_generator)

    def watch(self, generator: torch.Generator) -> None:
        if generator not in self._states:
            self._states[generator] = _bytes_of(state_of(generator))

    def watched(self) -> list[torch.Generator]:
        return list(self._states)

    def drew(self) -> None:
        self._states = {generator: _bytes_of(state_of(generator)) for generator in self._states}

    def check(self) -> None:
        """Raise if a generator has moved since the last draw. Call this before each draw, and at the end."""
        moved = any(_bytes_of(state_of(generator)) != state for generator, state in self._states.items())
        if moved and (self._was_set or threading.active_count() == 1):  # or else it was another thread's draw
            raise UnrecordableError(
                Code.GENERATOR, "it moves a random generator by other means than a draw, as `checkpoint` does"
            )

    def get_state(self, generator: torch.Generator) -> None:
        self.watch(generator)
        self._saved.add((generator, _bytes_of(state_of(generator))))

    def set_state(self, generator: torch.Generator, state: object, is_old: bool) -> None:
        """Allow going back to a state that this call saved. `check` will tell if anything is drawn from there."""
        self._was_set = True
        if is_old or type(state) is not torch.Tensor or (generator, _bytes_of(state)) not in self._saved:
            raise UnrecordableError(Code.GENERATOR, "it sets the state of a random generator")


class Switches:
    """Guards torch's global settings. Each is guarded only once the call depends on it, since asking takes time."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._before = modes()
        self._saving_hooks = saved_tensors_hooks(True)
        self.has_built_a_graph = False
        self.has_packed_saved_tensors = False  # by hooks that the call itself has turned on

    def builds_a_graph(self) -> None:
        self.has_built_a_graph = True
        self._state.result_outside(saved_tensors_hooks, (True,), "saved_tensors_hooks")
        if self._saving_hooks:
            raise UnrecordableError(Code.MODE, "it is called within `saved_tensors_hooks`")
        self.has_packed_saved_tensors |= bool(saved_tensors_hooks(True))
        if has_no_hooks := _node_creation_query():
            self._state.result_outside(has_no_hooks, (), "node_creation_hook")
            if not has_no_hooks():
                raise UnrecordableError(Code.MODE, "it is called within `node_creation_hook`")
        self.avoids_anomaly_mode()

    def avoids_anomaly_mode(self) -> None:
        """Guard that anomaly mode is off. In it, each node notes the line that made it, and checks its gradients."""
        self._state.result_outside(torch.is_anomaly_enabled, (), "torch.is_anomaly_enabled()")
        if torch.is_anomaly_enabled():
            raise UnrecordableError(Code.MODE, "it builds or differentiates a graph in anomaly mode")

    def fills_new_memory(self) -> bool:
        """Return whether `empty` gives NaN."""
        for query in (get_deterministic_algorithms, get_fills_uninitialized_memory):
            self._state.result_outside(query, (), "torch.use_deterministic_algorithms")
            if not query():
                return False
        return True

    def check(self) -> None:
        if modes() != self._before:
            raise UnrecordableError(Code.MODE, "it leaves grad mode or another of torch's settings changed")


def warning_filters() -> tuple[Any, ...]:
    return tuple(warnings.filters)


def _numpy_errors() -> tuple[object, ...]:
    return tuple(np.geterr().values())


# By unobserved file: a function that reads the settings which that file may change, and their source.
SETTINGS = {
    **dict.fromkeys(("python/warnings.py", "python/_py_warnings.py"), (warning_filters, "warnings.filters")),
    **dict.fromkeys(("numpy/core/_ufunc_config.py", "numpy/_core/_ufunc_config.py"), (_numpy_errors, "np.geterr()")),
}


def guard_settings(state: State, file: str) -> object:
    """Guard the settings that a library's file may change. Return them as they were when first guarded."""
    read, source = SETTINGS[file]
    before = state.result(state.find(read, source), read, (), source)
    state.write(read, None, is_certain=False)
    return before


@functools.cache
def _node_creation_query() -> Callable[[], bool] | None:
    """Return a function that tells whether there is no node creation hook, or None if torch has no such hooks."""
    if not hasattr(torch.autograd.graph, "node_creation_hook"):
        return None
    try:
        address = symbol_address(
            "torch_cpu", "_ZN2at4impl17NodeCreationHooks5emptyEv", "?empty@NodeCreationHooks@impl@at@@SA_NXZ"
        )
    except ProbeError as error:
        raise UnrecordableError(Code.UNSUPPORTED, str(error)) from None
    is_empty = raw.routine_at(address, 0, returns=bool)
    return lambda: is_empty()  # a function, so that a recording may hash it and keep it


def _refuses_to_disable_hooks(_: bool) -> bool:
    """Return whether there are hooks for saved tensors. Older releases of torch tell that only in this way."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


saved_tensors_hooks = top_saved_tensors_hooks or _refuses_to_disable_hooks


def modes() -> tuple[object, ...]:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        function_stack_length(),
        are_functorch_transforms_active(),
        saved_tensors_hooks(True),
    )


def _bytes_of(state: torch.Tensor) -> bytes:
    with DisableTorchFunction():
        is_dense = state.is_cpu and state.is_contiguous()
        return raw.read_bytes(state.data_ptr(), state.nbytes) if is_dense else b""
