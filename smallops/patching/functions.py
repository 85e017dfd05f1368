"""Puts the entry behind the functions of `torch` and `torch.nn.functional`, without rebinding a name.

torch's functions are builtins whose `vectorcall` field is null, so CPython calls them by way of `tp_call`. Filling
the field redirects the calls, while compilers and modes still see the same object. A copy of the builtin, whose field
stays null, gets the calls that go to torch.
"""

import ctypes
import functools
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from smallops.dispatch.function import OpFunction
from smallops.dispatch.op import Op
from smallops.native import startup
from smallops.native.abi.search import ProbeError, expect, offset_of, word_at
from smallops.native.compiler.structs import WORD, keep_forever
from smallops.native.runtime.builtins import REDIRECTIONS, redirect
from smallops.ops import OPS
from smallops.patching.patches import Patches

_BUILTIN = types.BuiltinFunctionType
# These have no op, but may be all that a layer calls. Their calls only count towards a sample of `hot_methods`.
_SAMPLED = ("conv1d", "conv2d", "embedding", "layer_norm", "gru", "gru_cell", "lstm_cell", "rnn_tanh", "rnn_tanh_cell")
_SAMPLED += ("broadcast_tensors", "_is_all_true")  # those of distributions

_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
_function_of = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object)(("PyCFunction_GetFunction", ctypes.pythonapi))
_self_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyCFunction_GetSelf", ctypes.pythonapi))

_targets: dict[Callable[..., object], Callable[..., object]] = {}


def redirected_ops() -> list[Op]:
    """Return those that stand for a builtin of torch's."""
    builtins = (op for op in OPS.values() if type(op.reference) is _BUILTIN)
    return [op for op in builtins if str(op.reference.__module__).partition(".")[0] == "torch"]


def install(patches: Patches) -> None:
    if not (offset := _field_offset()):
        return
    ours, ops = startup.load(redirect), {op.reference: op for op in reversed(redirected_ops())}
    for builtin in (*ops, *(getattr(torch._VF, name) for name in _SAMPLED)):
        field = ctypes.c_int64.from_address(id(builtin) + offset)
        if type(builtin) is _BUILTIN and not field.value:
            if builtin not in _targets:  # the same one serves each time, and so keeps its plans
                _targets[builtin] = _function(ops[builtin]) if builtin in ops else _copy(builtin)
            patches.afterwards(_clear, field, ours)
            field.value = ours


def _function(op: Op) -> OpFunction:
    return OpFunction(replace(op, reference=_copy(op.reference), ignores_grad=not op.differentiable), op.reference_name)


def _clear(field: ctypes.c_int64, ours: int) -> None:
    if field.value == ours:
        field.value = 0


def _copy(builtin: Any) -> Callable[..., object]:
    definition = word_at(id(builtin) + object.__basicsize__)
    return _new_builtin(definition, _self_of(builtin), id(builtin.__module__))


@functools.cache
def _field_offset() -> int:
    """Return where a builtin has its `vectorcall`, once redirecting one of Python's own has worked. Or else zero."""
    REDIRECTIONS.targets = keep_forever(_targets)
    try:
        definition = word_at(id(len) + object.__basicsize__)
        expect(offset_of("a builtin's code", _function_of(len), definition, 2 * WORD) == WORD, "a builtin's definition")
        offset = _BUILTIN.__basicsize__ - WORD
        trial, with_field = _copy(OPS["cat"].reference), _copy(len)
        expect(word_at(id(trial) + offset) == 0 != word_at(id(with_field) + offset), "a builtin's `vectorcall`")
        expect(offset_of("the offset of `vectorcall`", offset, id(_BUILTIN), 8 * WORD), "a builtin's `vectorcall`")
        _targets[trial] = dict
        try:
            ctypes.c_int64.from_address(id(trial) + offset).value = startup.load(redirect)
            expect(trial([(1, 2)], key=3) == {1: 2, "key": 3}, "a redirected call")
        finally:
            del _targets[trial]
    except (ProbeError, TypeError):
        return 0
    return offset
