"""A shortcut for torch's Python that calls a module and looks up its members, which is most of what a network runs.

Each such function is observed once in a capture, which guards its code and its globals. From then on the guards of
each module are added directly, and the frame runs unobserved.
"""

from types import CodeType, FunctionType
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as torchs

from smallops.observer import objects
from smallops.observer.frames import Slots
from smallops.observer.guards import ABSENT
from smallops.observer.state import State
from smallops.torch_internals import (
    CALL_OVERRIDES,
    GLOBAL_MODULE_HOOKS,
    MODULE_HOOKS,
    MODULE_MEMBERS,
    NAMES_IN_CALL_IMPL,
    call_impl,
    wrapped_call_impl,
)

_LOOKUP, _OUTER_CALL, _INNER_CALL = (each.__code__ for each in (Module.__getattr__, wrapped_call_impl, call_impl))
_INHERITED = CALL_OVERRIDES | {"__getattribute__": object.__getattribute__} | dict.fromkeys(MODULE_HOOKS, ABSENT)

# A release of torch whose code names anything else on the way to `forward` is observed throughout.
_NAMES = {
    _LOOKUP: {"__dict__", "AttributeError", "type", "__name__"},
    _OUTER_CALL: set(CALL_OVERRIDES),
    _INNER_CALL: {*NAMES_IN_CALL_IMPL, *MODULE_HOOKS, *GLOBAL_MODULE_HOOKS},
}
KNOWN = {id(code) for code, names in _NAMES.items() if set(code.co_names[: len(names)]) == names}


class ModuleCalls:
    """Notes which of the `KNOWN` functions one capture has observed, and guards their later calls."""

    def __init__(self) -> None:
        self._observed: set[int] = set()  # ids of code

    def accounts_for(self, state: State, code: CodeType, slots: Slots) -> bool:
        """Guard all that a frame of `KNOWN` code is about to read, or else return False."""
        module = objects.contents_of(slots[0])
        state.sources.name(module, "self")
        is_found = id(module) in state.found
        if not is_found or state.special_method(module, "__getattribute__") is not object.__getattribute__:
            return False
        own: Any = state.instance_dict(module)
        if not (own and (_finds(state, own, slots[1]) if code is _LOOKUP else _only_calls_forward(state, module, own))):
            return False
        was_observed = id(code) in self._observed
        self._observed.add(id(code))
        return was_observed


def _finds(state: State, own: dict[str, object], name: object) -> bool:
    for members in (state.entry(own, each) for each in MODULE_MEMBERS):
        if type(members) is not dict or type(name) is not str:
            return False
        if state.entry(members, name) is not ABSENT:
            return True
    return False


def _only_calls_forward(state: State, module: object, own: dict[str, object]) -> bool:
    kind = type(module)
    forward = state.class_attribute(kind, "forward")
    if type(forward) is not FunctionType or vars(forward) or any(vars(torchs)[name] for name in GLOBAL_MODULE_HOOKS):
        return False
    if any(state.class_attribute(kind, name) is not usual for name, usual in _INHERITED.items()):
        return False
    if any(state.entry(own, name) is not ABSENT for name in ("forward", *CALL_OVERRIDES)):
        return False
    for hooks in (state.entry(own, name) for name in MODULE_HOOKS):
        if type(hooks) not in objects.MAPPINGS or hooks:
            return False
        state.length(hooks)
    return True
