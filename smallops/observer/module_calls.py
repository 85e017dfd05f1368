"""What calling a module and looking up its members read. torch's Python for those is most of what a network runs.

Each is observed once in a recording, which guards its code and its globals. From then on this adds the guards of each
module directly, and the frame runs unobserved.
"""

from types import CodeType, FunctionType
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as torchs

from smallops.observer import objects
from smallops.observer.frames import Slots
from smallops.observer.guards import ABSENT
from smallops.observer.state import State

_LOOKUP, _OUTER_CALL, _INNER_CALL = (
    each.__code__ for each in (Module.__getattr__, Module._wrapped_call_impl, Module._call_impl)
)
_MEMBERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks")
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in _HOOKS)
_INHERITED = {"_compiled_call_impl": None, "_call_impl": Module._call_impl, "__getattribute__": object.__getattribute__}
_INHERITED |= dict.fromkeys(_HOOKS, ABSENT)

# A release of torch whose code names anything else on the way to `forward` is observed throughout.
_NAMES = {
    _LOOKUP: {"__dict__", "AttributeError", "type", "__name__"},
    _OUTER_CALL: {"_compiled_call_impl", "_call_impl"},
    _INNER_CALL: {"torch", "_C", "_get_tracing_state", "_slow_forward", "forward", *_HOOKS, *_GLOBAL_HOOKS},
}
KNOWN = {id(code) for code, names in _NAMES.items() if set(code.co_names[: len(names)]) == names}


class ModuleCalls:
    """Those of one recording."""

    def __init__(self) -> None:
        self._observed: set[int] = set()  # ids of code

    def accounts_for(self, state: State, code: CodeType, slots: Slots) -> bool:
        """Guard all that a frame of `KNOWN` code is about to read, or else return False."""
        module = objects.contents_of(slots[0])
        state.sources.name(module, "self")
        if (
            id(module) not in state.found
            or state.special_method(module, "__getattribute__") is not object.__getattribute__
        ):
            return False
        own: Any = state.instance_dict(module)
        if not (own and (_finds(state, own, slots[1]) if code is _LOOKUP else _only_calls_forward(state, module, own))):
            return False
        was_observed = id(code) in self._observed
        self._observed.add(id(code))
        return was_observed


def _finds(state: State, own: dict[str, object], name: object) -> bool:
    for members in (state.entry(own, each) for each in _MEMBERS):
        if type(members) is not dict or type(name) is not str:
            return False
        if state.entry(members, name) is not ABSENT:
            return True
    return False


def _only_calls_forward(state: State, module: object, own: dict[str, object]) -> bool:
    kind = type(module)
    forward = state.class_attribute(kind, "forward")
    if type(forward) is not FunctionType or vars(forward) or any(vars(torchs)[name] for name in _GLOBAL_HOOKS):
        return False
    if any(state.class_attribute(kind, name) is not usual for name, usual in _INHERITED.items()):
        return False
    if any(state.entry(own, name) is not ABSENT for name in ("forward", "_call_impl", "_compiled_call_impl")):
        return False
    for hooks in (state.entry(own, name) for name in _HOOKS):
        if type(hooks) not in objects.MAPPINGS or hooks:
            return False
        state.length(hooks)
    return True
