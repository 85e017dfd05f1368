"""Guards what Python's rules for attributes read and write. Any Python code that they call is observed as it runs."""

import operator
import threading
import types
from typing import Any

import numpy as np
import torch

from smallops.dispatch.obstacles import Code, UnrecordableError
from smallops.native.runtime import guards as kinds
from smallops.observer import objects
from smallops.observer.guards import ABSENT
from smallops.observer.locations import Location
from smallops.observer.state import State
from smallops.torch_internals import DisableTorchFunction

NextCall = tuple[object, tuple[object, ...]] | None  # a callable that the rules go on to, and its arguments

_FORM_OF_AN_ARRAY = ("shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes", "__class__")
_ADDRESS_OF_AN_ARRAY = ("data", "ctypes", "__array_interface__", "__array_struct__")
STORED = (types.MemberDescriptorType, types.GetSetDescriptorType)  # descriptors of what C code stores
_RUN_BY_A_LOCAL = ("__init__", "__getattribute__")  # when a thread asks a `threading.local` for its dict


def read(state: State, holder: Any, name: str) -> NextCall:
    """Follow `object.__getattribute__`, or its counterpart for a class, a module, a method or `super()`."""
    kind = type(holder)
    if kind is super and name != "__class__":
        return read_through_super(state, holder.__thisclass__, holder.__self__, name)
    member = state.special_method(holder, name)
    fallback = state.class_attribute(kind, "__getattr__")
    if name == "_is_view" and issubclass(kind, torch.Tensor):
        _of_a_tensor(state, holder, "_base")
    if kind is types.MethodType and member is ABSENT:
        return read(state, holder.__func__, name)
    if member is not ABSENT and objects.is_data_descriptor(member):
        return _through_descriptor(state, member, holder, name)
    value = state.class_attribute(holder, name) if issubclass(kind, type) else _read_own(state, holder, name)
    if issubclass(kind, type) and value is not ABSENT:
        state.special_method(value, "__get__")
    elif member is not ABSENT:
        for method in ("__get__",) if value is ABSENT else ("__set__", "__delete__"):
            state.special_method(member, method)
    elif value is ABSENT:
        if issubclass(kind, types.ModuleType):
            _read_own(state, holder, "__getattr__")
        return None if fallback is ABSENT else (fallback, (holder, name))
    return None


def read_through_super(state: State, kind: type, holder: Any, name: str) -> NextCall:
    """Follow `super(kind, holder).name`."""
    is_class = issubclass(type(holder), type) and kind in objects.bases(holder)
    order = state.stored_attribute(holder if is_class else state.type_of(holder), "__mro__")
    for base in order[order.index(kind) + 1 :] if kind in order else ():
        members = objects.class_dict(base)
        if objects.can_change(base):
            state.entry(state.class_dict(base), name)
        if name in members:
            return None if is_class else _through_descriptor(state, members[name], holder, name)
    return None


def write(state: State, holder: Any, name: str, *value: object) -> NextCall:
    """Follow `object.__setattr__` or, given no value, `object.__delattr__`."""
    member = state.special_method(holder, name)
    if member is ABSENT or not objects.is_data_descriptor(member):
        _need_identity(state, holder, f"it assigns the Python attribute `{name}` of an argument")
        if is_class := issubclass(type(holder), type):
            state.class_attribute(holder, name)
            state.write(holder, name)
        if (attributes := own_dict(state, holder)) is None:
            return None
        if is_class or not value:
            state.entry(attributes, name)
        if is_class:  # a class may be assigned the value that it only inherited
            state.write(attributes, name)
        else:
            state.assign(Location(kinds.LOOKUP, attributes, name))
    elif objects.is_slot(member):
        if not value:
            _read_stored(state, holder, name)
        state.assign(Location(kinds.ATTRIBUTE, holder, name), f"{state.source(holder)}.{name}")
    elif type(holder) is types.CellType and name == "cell_contents" and value:
        state.assign(Location(kinds.FIELD, holder, name), state.source(holder))
    elif type(member) not in STORED:
        return state.special_method(member, "__set__" if value else "__delete__"), (member, holder, *value)
    else:
        if state.is_changing_array(holder):
            state.contents(holder)
        state.tape.pin(value)
        _read_stored(state, holder, name)
        state.write(holder, name)
        state.write(holder, is_certain=False)
    return None


def read_all(state: State, holder: object) -> list[object]:
    """Guard and return all the attributes that an object stores, as copying it would read them."""
    attributes = own_dict(state, holder)
    state.contents(attributes)
    members = [each for base in objects.bases(state.type_of(holder)) for each in objects.class_dict(base).values()]
    slots = [each.__name__ for each in members if type(each) is types.MemberDescriptorType]
    stored = (state.stored_attribute(holder, name) for name in slots if state.has(holder))
    return [*(attributes or {}).values(), *stored]


def own_dict(state: State, holder: Any) -> dict[Any, object] | None:
    if not state.has(holder):
        return None
    if issubclass(type(holder), type):
        return state.class_dict(holder)
    if issubclass(type(holder), threading.local):
        source = f"{state.source(holder)}.__dict__"
        if all(state.special_method(holder, name) is getattr(threading.local, name) for name in _RUN_BY_A_LOCAL):
            return state.ask(holder, operator.attrgetter("__dict__"), source)
        return state.result(holder, threading.local.__getattribute__, (holder, "__dict__"), source)
    return state.instance_dict(holder)


def _need_identity(state: State, holder: object, reason: str) -> None:
    state.rely_on_identity(holder)
    if state.is_argument(holder) and not state.is_found_variable(holder):
        raise UnrecordableError(Code.TENSOR_ATTRIBUTE, reason)


def _read_own(state: State, holder: Any, name: str) -> object:
    if state.is_argument(holder) and not state.is_found_variable(holder):
        state.slots.guard_lack_of(holder, name)
    if issubclass(type(holder), objects.PROXIES):
        state.contents(holder)
    attributes = own_dict(state, holder)
    if attributes is None:
        return ABSENT
    return attributes if name == "__dict__" else state.entry(attributes, name)


def _through_descriptor(state: State, member: object, holder: object, name: str) -> NextCall:
    if type(member) in STORED:
        _read_stored(state, holder, name)
        return None
    getter = state.special_method(member, "__get__")
    return (getter, (member, holder)) if issubclass(type(member), property) else None


def _read_stored(state: State, holder: Any, name: str) -> None:
    if name == "__dict__":
        _need_identity(state, holder, "it uses the Python attributes of an argument")
        own_dict(state, holder)
    elif issubclass(type(holder), torch.Tensor):
        _of_a_tensor(state, holder, name)
    elif state.is_changing_array(holder):
        if name not in _FORM_OF_AN_ARRAY:
            state.contents(holder)
    elif name != "__class__" and state.has(holder):
        if name in _ADDRESS_OF_AN_ARRAY and issubclass(type(holder), np.ndarray):
            state.find(holder, state.source(holder))
        if objects.hides_state(type(holder)):
            state.contents(holder)
        if not issubclass(type(holder), type) or objects.can_change(holder):
            state.stored_attribute(holder, name)


def _of_a_tensor(state: State, tensor: torch.Tensor, name: str) -> None:
    """Guard a read of a tensor's autograd state. The modes and the check of its form cover its other attributes."""
    with DisableTorchFunction():
        if name == "grad" and state.has(tensor) and tensor.is_leaf and getattr(tensor.grad, "__dict__", None):
            state.stored_attribute(tensor, name)  # so that its Python attributes are guarded
        elif name in ("is_leaf", "retains_grad") and tensor.requires_grad and state.is_argument(tensor):
            state.slots.guard_stored(tensor, name, getattr(tensor, name))
        elif name == "_base" or (name in ("is_leaf", "grad_fn", "retains_grad") and tensor.requires_grad):
            if state.is_argument(tensor):
                state.find(tensor, "an argument")  # so the recording holds only for this tensor
            if state.has(tensor):
                state.stored_attribute(tensor, name)
