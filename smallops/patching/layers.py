"""Calls of stock layers, and `train` and `eval`, which RL libraries call at every step.

Nothing is cached: each call reads the module as it is now, so nothing can go stale.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Size, Tensor, nn
from torch.nn import Module
from torch.nn.modules import module as shared

from smallops.dispatch.trees import Args
from smallops.ops.functions import FUNCTIONS
from smallops.patching.patches import Patches, is_compiled_or_traced, unseen_by_dynamo
from smallops.patching.verification import Shortcut, verified

Attributes = dict[str, Any]  # a module's `__dict__`
Forward = Callable[[Attributes, Tensor], object]

_STOCK_WALK = Module.__setattr__, Module.children, Module.named_children
_module_call = Module.__call__
_linear, _gelu = FUNCTIONS["functional.linear"], FUNCTIONS["functional.gelu"]
_EMBEDDING = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OF_HOOKS = (*_HOOKS, "_forward_hooks_always_called", "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")


def _is_unusual(state: Attributes) -> bool:
    """Return whether `weight` or `bias` is something other than the module's parameter of that name."""
    parameters = state["_parameters"]
    return "weight" in state or "bias" in state or "weight" not in parameters or "bias" not in parameters


def _linear_forward(state: Attributes, x: Tensor) -> object:
    if _is_unusual(state):
        return NotImplemented
    return _linear(x, state["_parameters"]["weight"], state["_parameters"]["bias"])


def _norm_forward(state: Attributes, x: Tensor) -> object:
    if _is_unusual(state):
        return NotImplemented
    norm, parameters = FUNCTIONS["functional.layer_norm"], state["_parameters"]
    return norm(x, state["normalized_shape"], parameters["weight"], parameters["bias"], state["eps"])


def _embedding_forward(state: Attributes, x: Tensor) -> object:
    if "weight" in state or "weight" not in state["_parameters"]:
        return NotImplemented
    options = (state[name] for name in _EMBEDDING)
    return FUNCTIONS["functional.embedding"](x, state["_parameters"]["weight"], *options)


def _sequential_forward(state: Attributes, x: object) -> object:
    for module in state["_modules"].values():
        x = module(x)
    return x


def _calling(name: str, *settings: str) -> Forward:
    """Return a `forward` that gives an op the input and some of the module's attributes."""
    function = FUNCTIONS[name]
    if not settings:
        return lambda _, x: function(x)
    return lambda state, x: function(x, *map(state.__getitem__, settings))


FORWARDS: dict[Shortcut, Forward] = {}
_BLANK = vars(Module())


def _example(kind: type[Module], *children: object, **attributes: object) -> Module:
    """Make a module for a trial. Its constructor would draw random numbers, and call the program's hooks."""
    module = object.__new__(kind)
    module.__dict__.update(copy.deepcopy(_BLANK), _modules={str(place): each for place, each in enumerate(children)})
    for name, value in attributes.items():
        if isinstance(value, Size):
            module._parameters[name] = nn.Parameter(torch.linspace(-1, 2, value.numel()).view(value))
        else:
            module.__dict__[name] = value
    return module


def _define(kind: type[Module], forward: Forward | str, *children: object, **state: object) -> None:
    """`state` has an unusual value for each attribute that is used, and for a parameter its size.

    `forward` may be the name of an op that takes those in order.
    """
    run = _calling(forward, *state) if isinstance(forward, str) else forward

    def trials() -> list[Args]:
        x = torch.tensor([[2, 0], [1, 1]]) if kind is nn.Embedding else torch.linspace(-3, 3, 24).view(2, 3, 2, 2)
        return [(_example(kind, *children, **state), x)]

    FORWARDS[Shortcut(kind, "forward", lambda module, x: run(module.__dict__, x), trials, tuple(state))] = run


_define(nn.Sequential, _sequential_forward, torch.exp, torch.neg)
_define(nn.Linear, _linear_forward, weight=Size([3, 2]), bias=Size([3]))
_define(nn.LayerNorm, _norm_forward, weight=Size([2]), bias=Size([2]), normalized_shape=(2,), eps=0.5)
_define(
    nn.Embedding,
    _embedding_forward,
    weight=Size([3, 2]),
    **dict(zip(_EMBEDDING, (1, 0.5, 3.0, False, False), strict=True)),
)
_define(nn.Identity, lambda _, x: x)
_define(nn.Flatten, lambda state, x: x.flatten(state["start_dim"], state["end_dim"]), start_dim=0, end_dim=2)
_define(nn.Tanh, "tanh")
_define(nn.Sigmoid, "sigmoid")
_define(nn.ReLU, "functional.relu", inplace=True)
_define(nn.LeakyReLU, "functional.leaky_relu", negative_slope=0.5, inplace=True)
_define(nn.ELU, "functional.elu", alpha=0.5, inplace=True)
_define(nn.SiLU, "functional.silu", inplace=True)
_define(nn.GELU, lambda state, x: _gelu(x, approximate=state["approximate"]), approximate="tanh")
_define(nn.Softplus, "functional.softplus", beta=2, threshold=3)
_define(nn.Softmax, "functional.softmax", dim=1)
_define(nn.LogSoftmax, "functional.log_softmax", dim=1)
_LAYERS = {each.kind for each in FORWARDS}


def _call_of(kind: Any, forward: Forward) -> Callable[..., object]:
    """Return a class's `__call__`. With grad it makes the same torch calls as ever, with less Python between them."""
    stock = kind.forward

    @unseen_by_dynamo
    def __call__(self: Any, /, *args: object, **kwargs: object) -> object:
        if (
            is_compiled_or_traced()
            or type(self) is not kind
            or len(args) != 1
            or type(args[0]) is not Tensor
            or kwargs
            or (state := self.__dict__)["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or shared._global_forward_hooks
            or shared._global_forward_pre_hooks
            or shared._global_backward_hooks
            or shared._global_backward_pre_hooks
            or "forward" in state
            or "_call_impl" in state
            or "_compiled_call_impl" in state
            or kind.forward is not stock
            or Module.__call__ is not _module_call  # as while torch.fx traces
        ):
            return super(kind, self).__call__(*args, **kwargs)
        result = forward(state, args[0])
        return super(kind, self).__call__(*args) if result is NotImplemented else result

    return __call__


def _train(self: Any, mode: bool = True) -> object:
    kind = type(self)
    if type(mode) is not bool or (kind.__setattr__, kind.children, kind.named_children) != _STOCK_WALK:
        return NotImplemented
    object.__setattr__(self, "training", mode)
    for module in dict.fromkeys(self._modules.values()):
        is_plain = type(module) in _LAYERS and type(module).train is Module.train and "train" not in module.__dict__
        if module is not None and (not is_plain or _train(module, mode) is NotImplemented):
            module.train(mode)
    return self


def _forward_only(module: Module, *args: object, **kwargs: object) -> object:
    return module.forward(*args, **kwargs)


def _unhooked_calls() -> list[Args]:
    is_hooked = any(getattr(shared, f"_global{name}") for name in _HOOKS)  # the program must not hear of a trial
    return [] if is_hooked else [(_example(nn.Tanh), torch.ones(2))]


def _trees() -> list[Args]:
    def tree(twice: Module) -> Module:
        return _example(nn.Sequential, twice, _example(nn.Sequential, _example(nn.Dropout), twice))

    return [(tree(_example(nn.Tanh)), mode) for mode in (False, True)]


# What lies between a module's `__call__` and its `forward`.
CALLS = (
    Shortcut(Module, "_wrapped_call_impl", _forward_only, _unhooked_calls, ("_compiled_call_impl",)),
    Shortcut(
        Module, "_call_impl", _forward_only, _unhooked_calls, (*_OF_HOOKS, *(f"_global{each}" for each in _OF_HOOKS))
    ),
)
TRAIN = Shortcut(Module, "train", _train, _trees, ("training",))


def install(patches: Patches) -> None:
    passed = verified([*FORWARDS, *CALLS, TRAIN])
    for each in FORWARDS if all(each in passed for each in CALLS) else ():
        if each in passed and "__call__" not in vars(each.kind):
            patches.set(each.kind, "__call__", _call_of(each.kind, FORWARDS[each]))
    if TRAIN in passed:
        patches.set(Module, "train", patches.shortcut(_train, Module.train))
