"""Makes two seeded runs in one process give the same bits.

A plan rounds differently from torch, and is made only after some calls. So a second run must switch to its plans at the
same calls as the first did. A restart resets the counts, but keeps the plans *dormant* so that none is made twice.

A run starts with a seed and a new optimizer, in either order. A seed alone is not enough, since some programs set one
for every episode.
"""

import importlib
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from smallops.autograd import gate
from smallops.dispatch import allowance, cache
from smallops.patching.hot_methods import HotMethodFinder
from smallops.patching.patches import Patches, in_place_of, is_compiled_or_traced
from smallops.torch_internals import DYNAMO

_NEW_OPTIMIZER = "_patch_step_function"


class RestartWatcher:
    """Resets all counts when a seed follows a new optimizer, or a new optimizer follows a seed."""

    def __init__(self, finder: HotMethodFinder) -> None:
        self._finder = finder
        self._latest_event = ""

    def install(self, patches: Patches) -> None:
        # These are called by `torch.manual_seed` and by each optimizer's constructor, and by little else.
        for owner, name in ((torch.random, "_seed_custom_device"), (Optimizer, _NEW_OPTIMIZER)):
            if original := getattr(owner, name, None):
                patches.set(owner, name, self._watching(name, original))

    def _watching(self, event: str, original: Callable[..., object]) -> Callable[..., object]:
        def watched(*args: object, **kwargs: object) -> object:
            if not is_compiled_or_traced() and self._latest_event != event:
                self._latest_event = event
                if event == _NEW_OPTIMIZER:  # torch is about to import Dynamo, whose ops must not count for the new run
                    importlib.import_module(DYNAMO)
                start_counting()
                gate.restart()
                self._finder.restart()
            return original(*args, **kwargs)

        return in_place_of(original, watched)


def start_counting() -> None:
    cache.restart()
    allowance.reset()
