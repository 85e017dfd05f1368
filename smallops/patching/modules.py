"""`Module.train`, and so `eval`, which RL libraries call at every step."""

import copy
from typing import Any

from torch import nn
from torch.nn import Module

from smallops.dispatch.trees import Args
from smallops.patching.patches import Patches
from smallops.patching.verification import Shortcut, verified

_STOCK_WALK = Module.__setattr__, Module.children, Module.named_children
_BLANK = vars(Module())


def _train(self: Any, mode: bool = True) -> object:
    kind = type(self)
    if type(mode) is not bool or (kind.__setattr__, kind.children, kind.named_children) != _STOCK_WALK:
        return NotImplemented
    object.__setattr__(self, "training", mode)
    for module in dict.fromkeys(self._modules.values()):
        is_plain = getattr(type(module), "train", None) is Module.train and "train" not in module.__dict__
        if module is not None and (not is_plain or _train(module, mode) is NotImplemented):
            module.train(mode)
    return self


def _example(kind: type[Module], *children: Module) -> Module:
    """Make a module for a trial. Its constructor would call the program's hooks."""
    module = object.__new__(kind)
    module.__dict__.update(copy.deepcopy(_BLANK), _modules={str(place): each for place, each in enumerate(children)})
    return module


def _trees() -> list[Args]:
    def tree(twice: Module) -> Module:
        return _example(nn.Sequential, twice, _example(nn.Sequential, _example(nn.Dropout), twice))

    return [(tree(_example(nn.Tanh)), mode) for mode in (False, True)]


TRAIN = Shortcut(Module, "train", _train, _trees, ("training",))


def install(patches: Patches) -> None:
    if verified([TRAIN]):
        patches.set(Module, "train", patches.shortcut(_train, Module.train))
