"""Tells native code what each class of autograd's nodes saves, and whether a backward plan may stand for it."""

import array
import sys
from collections.abc import Iterable

from smallops.autograd import cpp, formulas
from smallops.autograd.cpp import Node
from smallops.compiler.structs import keep_forever
from smallops.native.abi.autograd_probe import FunctionBase, address_of, vector_offset
from smallops.native.abi.search import word_at
from smallops.native.runtime.autograd import survey
from smallops.native.runtime.autograd.survey import FOREIGN, KIND_BITS, LEAF, OPAQUE, PLANNED, PYTHON, WRAPPER, Kind
from smallops.native.runtime.autograd.walk import MAX_OPERANDS
from smallops.torch_internals import node_classes_module

_WITH_NUMBERS = ("MulBackward0", "DivBackward0")  # their formulas have no constant to mistake for the number
_HAND_WRITTEN = {"AccumulateGrad": LEAF, "CopySlices": WRAPPER, "CopyBackwards": OPAQUE}
_SPARSE_OPTIONS = ("_saved_sparse", "_saved_sparse_grad")
_MAX_KINDS = 1 << (KIND_BITS - 1)

_known: set[int] = set()  # the classes in the table, by the address of their virtual functions


def classify(nodes: Iterable[Node]) -> None:
    """Add the classes of some nodes to the survey's table."""
    for node in nodes:
        table = word_at(address_of(node))
        if table in _known or len(_known) >= _MAX_KINDS or (fields := _fields_of(node)) is None:
            continue
        words = array.array("q", Kind.pack(virtual_functions=table, **fields))
        keep_forever(words)
        cpp.callable_of(survey.add_kind)(words.buffer_info()[0])
        _known.add(table)


def _fields_of(node: Node) -> dict[str, object] | None:
    """Return the fields of a node's `Kind`, or None if it has an empty or freed list, which hides its offset."""
    kind = type(node)
    name = kind.__name__
    if isinstance(node, FunctionBase):
        return {"treatment": PYTHON, "max_null_edges": MAX_OPERANDS, "names": keep_forever(())}
    if kind is not getattr(node_classes_module, name, None) or not (formulas.op_of(kind) or name in _HAND_WRITTEN):
        return {"treatment": FOREIGN}

    tensors = cpp.saved_names(kind)
    base = address_of(node)
    singles = []
    lists = []
    for each in tensors:
        try:
            first = cpp.saved_variables(node, each)[0]
        except (RuntimeError, IndexError):
            return None
        if isinstance(getattr(node, f"_raw{each}"), tuple):
            lists.append(vector_offset(first.address, base))
        else:
            singles.append(first.address - base)
    others = tuple(sys.intern(each) for each in vars(kind) if each.startswith("_saved_") and each not in tensors)
    is_planned = formulas.op_of(kind) in formulas.SELF_DESCRIBING and not lists
    return {
        "treatment": PLANNED if is_planned else _HAND_WRITTEN.get(name, OPAQUE),
        "takes_numbers": name in _WITH_NUMBERS,
        "max_null_edges": 1 if name.startswith("Cat") else MAX_OPERANDS,  # it hides the sizes of its parts
        "names": keep_forever(others),
        "size_names": sum(("_sym_" in each) << index for index, each in enumerate(others)),
        "sparse_option": next((id(each) for each in others if each in _SPARSE_OPTIONS), 0),
        "saved_count": len(singles),
        "saved_offsets": singles,
        "list_count": len(lists),
        "list_offsets": lists,
    }
