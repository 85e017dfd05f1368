"""Shortcuts for `Module.train`, `eval` and `parameters`, which many programs call at every step."""

import copy
import operator
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import nn
from torch.nn import Module

from smallops.dispatch.trees import Args
from smallops.patching.verification import Shortcut
from smallops.torch_internals import SUBMODULES, parameters_of

_STOCK_WALK = Module.__setattr__, Module.children, Module.named_children
_naming_of = operator.attrgetter("named_parameters", "_named_members", "named_modules", "__eq__")
_STOCK_NAMING = _naming_of(Module)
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


def _parameters(self: Module, recurse: bool = True) -> object:
    return _each_parameter(self) if recurse is True and isinstance(self, Module) else NotImplemented


def _each_parameter(root: Any) -> Iterator[nn.Parameter]:
    """Yield the parameters in torch's order, but without building their names, which takes most of torch's time."""
    modules: dict[int, Any] = {}  # by id
    seen: dict[int, nn.Parameter] = {}
    if not _add_modules(root, modules):
        yield from (parameter for _, parameter in root.named_parameters(recurse=True))
        return
    for module in modules.values():
        for parameter in parameters_of(module).values():
            if parameter is not None and id(parameter) not in seen:
                yield seen.setdefault(id(parameter), parameter)


def _add_modules(module: Any, found: dict[int, Any]) -> bool:
    """Add a module and those below it to `found`. Return False if any has its own way of listing its members."""
    own = module.__dict__
    if not issubclass(type(module), Module) or _naming_of(type(module)) != _STOCK_NAMING:
        return False
    if "named_modules" in own or "named_parameters" in own or SUBMODULES not in own:
        return False
    found[id(module)] = module
    for child in own[SUBMODULES].values():
        if child is not None and id(child) not in found and not _add_modules(child, found):
            return False
    return True


def _example(kind: type[Module], *children: Module) -> Module:
    """Make a module for a trial without its constructor, which would call the program's hooks."""
    module = object.__new__(kind)
    module.__dict__.update(copy.deepcopy(_BLANK), _modules={str(index): each for index, each in enumerate(children)})
    return module


def _trees() -> list[Args]:
    def tree(twice: Module) -> Module:
        return _example(nn.Sequential, twice, _example(nn.Sequential, _example(nn.Dropout), twice))

    return [(tree(_example(nn.Tanh)), mode) for mode in (False, True)]


def _trees_with_parameters() -> list[Args]:
    tree = cast(Module, _trees()[0][0])
    shared = nn.Parameter(torch.zeros(1, device="cpu"))
    for index, module in enumerate(tree.modules()):
        parameters_of(module).update(weight=nn.Parameter(torch.zeros(index, device="cpu")), bias=None, shared=shared)
    return [(tree,)]


SHORTCUTS = (
    Shortcut(Module, "train", _train, _trees, ("training",)),
    Shortcut(Module, "parameters", _parameters, _trees_with_parameters),
)
