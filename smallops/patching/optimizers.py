"""Makes torch's optimizers and clipping functions run the code of `smallops.optim`."""

import functools

import torch
from torch.optim import Optimizer

from smallops import optim
from smallops.dispatch.stock import is_stock
from smallops.optim.optimizers import STEPS, replacement_for
from smallops.optim.stepping import has_listeners, zero_grad
from smallops.patching.patches import Patches
from smallops.torch_internals import patch_step_function


def _zero_grad(self: Optimizer, set_to_none: bool = True) -> object:
    return NotImplemented if has_listeners(self) else zero_grad(self, set_to_none)


def install(patches: Patches) -> None:
    # torch wraps a class's `step` in its hooks when it first makes an instance. Our `step` is marked as wrapped, so
    # torch skips that now. It is made up for once the patches are undone.
    made: set[type] = set()
    patches.on_undo(lambda: [patch_step_function(object.__new__(kind)) for kind in made])

    @functools.wraps(patch_step_function)
    def note_instance(self: Optimizer) -> None:
        made.add(type(self))
        patch_step_function(self)

    patches.set(Optimizer, "_patch_step_function", note_instance)
    for kind, original in [(kind, kind.step) for kind in STEPS]:
        hooked = original if getattr(original, "hooked", False) else Optimizer.profile_hook_step(original)
        if quick := replacement_for(hooked, kind):
            step = patches.shortcut(quick, hooked, kind)
            step.hooked = True
            patches.set(kind, "step", step)
            if is_stock(kind.zero_grad):
                patches.set(kind, "zero_grad", patches.shortcut(_zero_grad, kind.zero_grad, kind))
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        original = getattr(torch.nn.utils.clip_grad, name)
        clip = patches.shortcut(getattr(optim, name), original)
        for module in (torch.nn.utils, torch.nn.utils.clip_grad):
            if is_stock(original) and getattr(module, name) is original:
                patches.set(module, name, clip)
