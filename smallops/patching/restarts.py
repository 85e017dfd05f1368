"""Makes two seeded runs in one process give the same bits.

A plan rounds otherwise than torch's nodes, and it takes some calls to earn one. So a second run must earn them
at the same calls as the first did. It forgets the counts, but the plans lie *dormant* and need not be made again.

A run starts with a seed and a new optimizer, in either order. A seed alone is not enough, since some programs set one
for every episode.
"""

import importlib
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from smallops.autograd import gate
from smallops.dispatch import allowance, cache
from smallops.patching import hot_methods
from smallops.patching.patches import Patches, in_place_of, is_compiled_or_traced
from smallops.torch_internals import DYNAMO

_NEW_OPTIMIZER = "_patch_step_function"

_latest = [""]  # which of the two events came last


def install(patches: Patches) -> None:
    # These are called by `torch.manual_seed` and by each optimizer's constructor, and by little else.
    for owner, name in ((torch.random, "_seed_custom_device"), (Optimizer, _NEW_OPTIMIZER)):
        if original := getattr(owner, name, None):
            patches.set(owner, name, _noting(name, original))


def start_counting() -> None:
    cache.restart()
    allowance.reset()


def _noting(event: str, original: Callable[..., object]) -> Callable[..., object]:
    def noted(*args: object, **kwargs: object) -> object:
        if not is_compiled_or_traced() and _latest[0] != event:
            _latest[0] = event
            if event == _NEW_OPTIMIZER:  # which is about to import this, and in some releases that calls ops
                importlib.import_module(DYNAMO)
            start_counting()
            gate.restart()
            hot_methods.restart()
        return original(*args, **kwargs)

    return in_place_of(original, noted)
