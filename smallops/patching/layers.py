"""Calls of stock layers, and `train` and `eval`, which RL libraries call at every step.

Nothing is cached: each call reads the module as it is now, so nothing can go stale.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import Module
from torch.nn.modules import module as shared

from smallops.ops.functions import FUNCTIONS
from smallops.patching.patches import Patches, is_compiled_or_traced, is_stock, unseen_by_dynamo

State = dict[str, Any]  # a module's `__dict__`

_STOCK_WALK = Module.__setattr__, Module.children, Module.named_children
_module_call = Module.__call__
_linear, _gelu = FUNCTIONS["functional.linear"], FUNCTIONS["functional.gelu"]


def _layer(name: str, *settings: str) -> Callable[[State, Tensor], Tensor]:
    """Return a `forward` that gives an op the input and some of the module's attributes."""
    function = FUNCTIONS[name]
    if not settings:
        return lambda _, x: function(x)
    return lambda state, x: function(x, *map(state.__getitem__, settings))


def _is_unusual(state: State) -> bool:
    """Return whether `weight` or `bias` is something other than the module's parameter of that name."""
    parameters = state["_parameters"]
    return "weight" in state or "bias" in state or "weight" not in parameters or "bias" not in parameters


def _linear_forward(state: State, x: Tensor) -> Any:
    if _is_unusual(state):
        return NotImplemented
    return _linear(x, state["_parameters"]["weight"], state["_parameters"]["bias"])


def _norm_forward(state: State, x: Tensor) -> Any:
    if _is_unusual(state):
        return NotImplemented
    norm, parameters = FUNCTIONS["functional.layer_norm"], state["_parameters"]
    return norm(x, state["normalized_shape"], parameters["weight"], parameters["bias"], state["eps"])


def _embedding_forward(state: State, x: Tensor) -> Any:
    if "weight" in state or "weight" not in state["_parameters"]:
        return NotImplemented
    options = (state[name] for name in ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"))
    return FUNCTIONS["functional.embedding"](x, state["_parameters"]["weight"], *options)


def _sequential_forward(state: State, x: Any) -> Any:
    for module in state["_modules"].values():
        x = module(x)
    return x


_FORWARDS: dict[Any, Callable[[State, Tensor], Any]] = {
    nn.Sequential: _sequential_forward,
    nn.Linear: _linear_forward,
    nn.LayerNorm: _norm_forward,
    nn.Embedding: _embedding_forward,
    nn.Identity: lambda _, x: x,
    nn.Flatten: lambda state, x: x.flatten(state["start_dim"], state["end_dim"]),
    nn.Tanh: _layer("tanh"),
    nn.Sigmoid: _layer("sigmoid"),
    nn.ReLU: _layer("functional.relu", "inplace"),
    nn.LeakyReLU: _layer("functional.leaky_relu", "negative_slope", "inplace"),
    nn.ELU: _layer("functional.elu", "alpha", "inplace"),
    nn.SiLU: _layer("functional.silu", "inplace"),
    nn.GELU: lambda state, x: _gelu(x, approximate=state["approximate"]),
    nn.Softplus: _layer("functional.softplus", "beta", "threshold"),
    nn.Softmax: _layer("functional.softmax", "dim"),
    nn.LogSoftmax: _layer("functional.log_softmax", "dim"),
}


def _call_of(kind: Any, forward: Callable[[State, Tensor], Any]) -> Callable[..., Any]:
    """Return a class's `__call__`. With grad it makes the same torch calls as ever, with less Python between them."""
    stock = kind.forward

    @unseen_by_dynamo
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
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


_CALLS = {kind: _call_of(kind, forward) for kind, forward in _FORWARDS.items() if is_stock(kind.forward)}


def _train(self: Any, mode: bool = True) -> Any:
    kind = type(self)
    if type(mode) is not bool or (kind.__setattr__, kind.children, kind.named_children) != _STOCK_WALK:
        return NotImplemented
    object.__setattr__(self, "training", mode)
    for module in dict.fromkeys(self._modules.values()):
        is_plain = type(module) in _CALLS and type(module).train is Module.train and "train" not in module.__dict__
        if module is not None and (not is_plain or _train(module, mode) is NotImplemented):
            module.train(mode)
    return self


def install(patches: Patches) -> None:
    for kind, call in _CALLS.items():
        if "__call__" not in vars(kind):
            patches.set(kind, "__call__", call)
    if is_stock(Module.train):
        patches.set(Module, "train", patches.shortcut(_train, Module.train))
