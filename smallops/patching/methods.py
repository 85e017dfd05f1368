"""Puts the entry behind `Tensor`'s methods and operators."""

import functools
import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from smallops.compiler.structs import WORD, keep_forever
from smallops.dispatch import views
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.function import NativeFunction, OpFunction, connect_early
from smallops.dispatch.op import Op
from smallops.dispatch.program import Made
from smallops.dispatch.stock import is_stock
from smallops.dispatch.values import UnsupportedError
from smallops.native import startup
from smallops.native.abi import cpython, python_api, raw
from smallops.native.runtime import subscripts
from smallops.native.runtime.views import index_view
from smallops.ops import OPS
from smallops.ops.iteration import dense
from smallops.patching.patches import Patches
from smallops.system import trust
from smallops.torch_internals import TensorBase

trust.declare(__file__, trust.Trust.SKIPPED)  # capture's modes see each op that it calls

METHODS = {  # the op behind each method, by its name
    **{name: op for name, op in OPS.items() if op.is_method and hasattr(Tensor, name)},
    **{name: op for op in OPS.values() for name in op.methods},
    "__bool__": OPS["item"],
}

_SET_ITEM, _GET_ITEM = 3, 5  # the numbers of the slots in CPython's stable ABI


def _get_torchs(method: NativeFunction, instance: object, owner: type | None = None) -> Any:
    """Return torch's own method to whoever reads the attribute. For `a * b` and `a.mul(b)`, Python skips `__get__`.

    So modes, subclasses and compilers, which tell methods apart by identity, notice nothing.
    """
    return method._reference.__get__(instance, owner)  # noqa: SLF001 - as with `Fused`, public names are torch's


class ViewMethod(views.ViewFunction):
    __get__ = _get_torchs


class Method(OpFunction):
    __get__ = _get_torchs

    def __init__(self, name: str, op: Op, reference: Any) -> None:
        lower = _truth if name == "__bool__" else op.lower
        super().__init__(replace(op.in_place_of(reference), lower=lower), f"Tensor.{name}")
        self.__name__ = name
        connect_early(self)


def _truth(plan: PlanBuilder) -> Made:
    call = plan.call
    if len(call.args) != 1 or call.kwargs or call.args[0].numel != 1:
        raise UnsupportedError("there is not just one element")
    return plan.boxed(dense(plan, call.args[0], torch.bool))


def install(patches: Patches) -> None:
    for stand_in in (Method, ViewMethod):
        cpython.PyType(id(stand_in)).flags |= cpython.METHOD_DESCRIPTOR
    startup.lend_levels(_get_torchs)
    for name in (*METHODS, *(views.VIEWS if views.are_native() else ())):
        if is_stock(original := inspect.getattr_static(Tensor, name, None)):  # or the program has patched it
            patches.set(Tensor, name, _method(name, original))
    for kind in (Tensor, torch.nn.Parameter):
        for slot, (theirs, ours) in _subscripts().items():
            _fill_slot(patches, kind, slot, theirs, ours)


@functools.cache
def _method(name: str, original: Any) -> NativeFunction:
    """Return the stand-in for a method. It is cached so that it keeps its plans between blocks."""
    return Method(name, METHODS[name], original) if name in METHODS else ViewMethod(name, original)


@functools.cache
def _subscripts() -> dict[int, tuple[int, int]]:
    """Return torch's function and ours for each slot of indexing.

    Setting `__getitem__` instead would make tensors sequences, which breaks `torch.tensor([t, t])`.
    """
    state = subscripts.SUBSCRIPTS
    state.get = keep_forever(Method("__getitem__", OPS["getitem"], TensorBase.__getitem__))
    state.set = keep_forever(Method("__setitem__", OPS["setitem"], TensorBase.__setitem__))
    state.torch_get = python_api.class_slot(TensorBase, _GET_ITEM)
    state.torch_set = python_api.class_slot(TensorBase, _SET_ITEM)
    state.view = startup.load(index_view) if views.are_native() else state.torch_get
    return {
        _GET_ITEM: (state.torch_get, startup.load(subscripts.get_item)),
        _SET_ITEM: (state.torch_set, startup.load(subscripts.set_item)),
    }


def _fill_slot(patches: Patches, kind: type, slot: int, theirs: int, ours: int) -> None:
    words = list(raw.words_at(id(kind), type.__basicsize__ // WORD))
    if python_api.class_slot(kind, slot) == theirs and words.count(theirs) == 1:
        patches.set_word(raw.Word.from_address(id(kind) + WORD * words.index(theirs)), ours)
