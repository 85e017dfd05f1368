"""Puts the entry behind the functions of `torch` and `torch.nn.functional`, without rebinding a name.

torch's functions are builtins whose `vectorcall` field is null, so CPython calls them by way of `tp_call`. Filling
the field redirects the calls, while compilers and modes still see the same object. A copy of the builtin, whose field
stays null, gets the calls that go to torch.
"""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from smallops.compiler.structs import WORD, keep_forever
from smallops.dispatch import views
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
from smallops.patching.patches import Patches
from smallops.torch_internals import nn_functions, schema_of, variable_functions_module

_BUILTIN = types.BuiltinFunctionType
# These have no op, but may be all that a layer calls. They are redirected only so that sampling counts their calls.
_SAMPLED: tuple[str, ...] = ("conv1d", "conv2d", "gru", "gru_cell", "lstm_cell", "rnn_tanh", "rnn_tanh_cell")
_SAMPLED += ("broadcast_tensors", "_is_all_true")
_CONSTRUCTORS = ("Tensor", "FloatTensor", "DoubleTensor", "LongTensor")  # a class has such a field too
_MAX_DUMMY = 1 << 20  # elements of a tensor that is made only to have torch check a call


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
    """Return a copy of an op that takes the parameters of the ATen op `name`."""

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


class Redirector:
    """Redirects torch's builtins to their stand-ins. It keeps those between blocks, so that they keep their plans."""

    def __init__(self) -> None:
        self._stand_ins: dict[object, Callable[..., object]] = {}  # by the builtin; native code reads it
        self._offset: int | None = None  # what `_probe` gave

    def install(self, patches: Patches) -> None:
        if self._offset is None:
            REDIRECTIONS.targets = keep_forever(self._stand_ins)
            self._offset = self._probe()
        if not self._offset:
            return
        ours = startup.load(redirect)
        for target, make_stand_in in _targets():
            if type(target).__flags__ & HAVE_VECTORCALL:
                field = raw.Word.from_address(id(target) + word_at(id(type(target)) + self._offset))
                if not field.value:
                    if target not in self._stand_ins:
                        self._stand_ins[target] = make_stand_in(target)
                    patches.set_word(field, ours)

    def _probe(self) -> int:
        """Return where a class keeps the offset of its instances' `vectorcall`, or zero if a trial redirect fails."""
        try:
            definition = word_at(id(len) + object.__basicsize__)
            code_offset = offset_of("a builtin's code", python_api.routine_of_builtin(len), definition, 2 * WORD)
            expect(code_offset == WORD, "a builtin's definition")
            offset = _BUILTIN.__basicsize__ - WORD
            trial = _copy(OPS["cat"].reference)
            with_field = _copy(len)
            expect(word_at(id(trial) + offset) == 0 != word_at(id(with_field) + offset), "a builtin's `vectorcall`")
            # Skip the reference count, which may happen to equal the offset.
            found = WORD + offset_of("the offset of `vectorcall`", offset, id(_BUILTIN) + WORD, 7 * WORD)
            self._stand_ins[trial] = dict
            try:
                raw.Word.from_address(id(trial) + offset).value = startup.load(redirect)
                expect(trial([(1, 2)], key=3) == {1: 2, "key": 3}, "a redirected call")
            finally:
                del self._stand_ins[trial]
        except (ProbeError, TypeError):
            return 0
        return found


def _targets() -> Iterator[tuple[object, Callable[[Any], Callable[..., object]]]]:
    """Yield each builtin or class to redirect, with the function that makes a stand-in of it."""
    yield from ((each, _for_op) for each in redirected() if type(each) is _BUILTIN)
    sampled = (getattr(variable_functions_module, name) for name in _SAMPLED)
    yield from ((each, _copy) for each in sampled if type(each) is _BUILTIN)
    for name, view in views.VIEWS.items() if views.are_native() else ():
        if view.is_a_function and type(builtin := getattr(torch, name)) is _BUILTIN:
            yield builtin, functools.partial(_for_view, name)
    if {"__new__", "__init__"}.isdisjoint(vars(torch.Tensor)):
        yield from ((getattr(torch, name), functools.partial(_for_constructor, name)) for name in _CONSTRUCTORS)


def _for_op(builtin: Any) -> OpFunction:
    op = redirected()[builtin]
    return _op_function(op, _copy(builtin), f"torch.{op.name}" if op.functional else op.reference_name)


def _for_view(name: str, builtin: Any) -> views.ViewFunction:
    return views.ViewFunction(name, _copy(builtin))


def _for_constructor(name: str, kind: type) -> OpFunction:
    op = replace(OPS["as_tensor"], lower=lower_legacy_constructor)
    return _op_function(op, vars(type)["__call__"].__get__(kind), f"torch.{name}")


def _op_function(op: Op, reference: Callable[..., object], name: str) -> OpFunction:
    connect_early(function := OpFunction(op.in_place_of(reference), name))
    return function


def _copy(builtin: Any) -> Callable[..., object]:
    definition = word_at(id(builtin) + object.__basicsize__)
    return python_api.new_builtin(definition, python_api.self_of_builtin(builtin), id(builtin.__module__))
