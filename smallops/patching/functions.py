"""Puts the entry behind the functions of `torch` and `torch.nn.functional`, without rebinding a name.

torch's functions are builtins whose `vectorcall` field is null, so CPython calls them by way of `tp_call`. Filling
the field redirects the calls, while compilers and modes still see the same object. A copy of the builtin, whose field
stays null, gets the calls that go to torch.
"""

import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from smallops.compiler.structs import WORD, keep_forever
from smallops.dispatch.abstract import AbstractEvaluation
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.function import OpFunction, connect_early
from smallops.dispatch.op import Adapter, Op
from smallops.dispatch.values import UnsupportedError
from smallops.native import startup
from smallops.native.abi import python_api, raw
from smallops.native.abi.cpython import HAVE_VECTORCALL
from smallops.native.abi.search import ProbeError, expect, offset_of, word_at
from smallops.native.runtime.builtins import REDIRECTIONS, redirect
from smallops.ops import OPS, aten
from smallops.ops.construction import lower_legacy_constructor
from smallops.patching import views
from smallops.patching.patches import Patches
from smallops.torch_internals import nn_functions, schema_of, variable_functions_module

_BUILTIN = types.BuiltinFunctionType
# These have no op, but may be all that a layer calls. Their calls only count towards a sample of `hot_methods`.
_SAMPLED: tuple[str, ...] = ("conv1d", "conv2d", "gru", "gru_cell", "lstm_cell", "rnn_tanh", "rnn_tanh_cell")
_SAMPLED += ("broadcast_tensors", "_is_all_true")
_CONSTRUCTORS = ("Tensor", "FloatTensor", "DoubleTensor", "LongTensor")  # a class has such a field too
_MAX_DUMMY = 1 << 20  # elements

_targets: dict[Callable[..., object], Callable[..., object]] = {}


@functools.cache
def redirected() -> dict[Any, Op]:
    """Return the op behind each builtin. A function of `F` that is Python is served by the builtin that it calls."""
    found = {}
    for op in OPS.values():
        if type(op.reference) is _BUILTIN and str(op.reference.__module__).partition(".")[0] == "torch":
            found[op.reference] = op
        elif op.functional and op.is_method and type(builtin := getattr(torch, op.name, None)) is _BUILTIN:
            found[builtin] = op
        elif op.name.startswith("functional."):
            for name, adapter in ((key.partition(".")[0], each) for key, each in op.aten.items()):
                found[getattr(nn_functions, name, None) or getattr(torch, name)] = _adapted(op, name, adapter)
    return found


def _adapted(op: Op, name: str, adapter: Adapter | None) -> Op:
    """Return a record with the parameters of an ATen op."""

    def lower(plan: PlanBuilder) -> object:
        call = plan.call
        if call.kwargs or any(each.numel > _MAX_DUMMY for each in call.tensors):
            raise UnsupportedError("it has keywords, or a tensor is large")
        AbstractEvaluation(call.op.reference, call.args, {}, fill=0 if op.any_size else 1)  # 0 suits an index
        if not (given := aten.adapted(adapter, call.args, {})):
            raise UnsupportedError("it has options that there is no kernel for")
        plan.call = replace(call, op=op, args=given.args, kwargs=given.kwargs)
        return op.lower(plan)

    arguments = schema_of(getattr(torch.ops.aten, name).default).arguments
    parameters = [inspect.Parameter(each.name, inspect.Parameter.POSITIONAL_ONLY) for each in arguments]
    return replace(op, lower=lower, signature=inspect.Signature(parameters))


def install(patches: Patches) -> None:
    if not _offset_field():
        return
    ours = startup.load(redirect)
    ops = redirected()
    for builtin in (*ops, *(getattr(variable_functions_module, name) for name in _SAMPLED)):
        if type(builtin) is _BUILTIN and (field := _field_of(builtin)) is not None:
            if builtin not in _targets:  # the same one serves each time, and so keeps its plans
                _targets[builtin] = _function(ops[builtin], builtin) if builtin in ops else _copy(builtin)
            _fill(patches, field, ours)
    for name, view in views.VIEWS.items() if views.are_native() else ():
        builtin = getattr(torch, name) if view.is_a_function else None
        if type(builtin) is _BUILTIN and (field := _field_of(builtin)) is not None:
            if builtin not in _targets:
                _targets[builtin] = views.ViewFunction(name, _copy(builtin))
            _fill(patches, field, ours)
    for name in _CONSTRUCTORS if {"__new__", "__init__"}.isdisjoint(vars(torch.Tensor)) else ():
        kind = getattr(torch, name)
        if (field := _field_of(kind)) is not None:
            if kind not in _targets:
                op = replace(OPS["as_tensor"], lower=lower_legacy_constructor)
                _targets[kind] = _stand_in(op, vars(type)["__call__"].__get__(kind), f"torch.{name}")
            _fill(patches, field, ours)


def _function(op: Op, builtin: Any) -> OpFunction:
    name = f"torch.{op.name}" if op.functional else op.reference_name
    return _stand_in(op, _copy(builtin), name)


def _stand_in(op: Op, reference: Callable[..., object], name: str) -> OpFunction:
    connect_early(function := OpFunction(op.in_place_of(reference), name))
    return function


def _field_of(target: object) -> raw.Word | None:
    """Return an object's `vectorcall`, if it has one that is null."""
    if not type(target).__flags__ & HAVE_VECTORCALL:
        return None
    field = raw.Word.from_address(id(target) + word_at(id(type(target)) + _offset_field()))
    return None if field.value else field


def _fill(patches: Patches, field: raw.Word, ours: int) -> None:
    patches.afterwards(_clear, field, ours)
    field.value = ours


def _clear(field: raw.Word, ours: int) -> None:
    if field.value == ours:
        field.value = 0


def _copy(builtin: Any) -> Callable[..., object]:
    definition = word_at(id(builtin) + object.__basicsize__)
    return python_api.new_builtin(definition, python_api.self_of_builtin(builtin), id(builtin.__module__))


@functools.cache
def _offset_field() -> int:
    """Return where a class keeps the offset of its instances' `vectorcall`, once a trial has worked. Or else zero."""
    REDIRECTIONS.targets = keep_forever(_targets)
    try:
        definition = word_at(id(len) + object.__basicsize__)
        expect(
            offset_of("a builtin's code", python_api.routine_of_builtin(len), definition, 2 * WORD) == WORD,
            "a builtin's definition",
        )
        offset = _BUILTIN.__basicsize__ - WORD
        trial = _copy(OPS["cat"].reference)
        with_field = _copy(len)
        expect(word_at(id(trial) + offset) == 0 != word_at(id(with_field) + offset), "a builtin's `vectorcall`")
        # Past the count of references, which may happen to equal it.
        place = WORD + offset_of("the offset of `vectorcall`", offset, id(_BUILTIN) + WORD, 7 * WORD)
        _targets[trial] = dict
        try:
            raw.Word.from_address(id(trial) + offset).value = startup.load(redirect)
            expect(trial([(1, 2)], key=3) == {1: 2, "key": 3}, "a redirected call")
        finally:
            del _targets[trial]
    except (ProbeError, TypeError):
        return 0
    return place
