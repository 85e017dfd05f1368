"""Works out a view's sizes, strides and offset from a call's arguments.

Each rule returns False for whatever it does not know, errors included, and torch then gets the call.
"""

from typing import Annotated

from smallops.compiler.primitives import on_stack, out_of_line, scalar_loops
from smallops.compiler.structs import Inline, Object, Pointer, Struct
from smallops.native.abi import cpython
from smallops.native.abi.cpython import NumpyScalar, PyList, PyObject, PySlice, PyTuple
from smallops.native.abi.libtorch import MAX_RANK, TensorImpl
from smallops.native.abi.plan import Words
from smallops.native.abi.state import STATE
from smallops.native.abi.views import VIEW_FACTS

# The rules. Those from `VIEW` on also take their integers as one sequence.
INDEX, STRIDED, DETACH, FLATTEN, UNSQUEEZE, SQUEEZE, TRANSPOSE, T, VIEW, PERMUTE, EXPAND = range(11)

LIMIT = 1 << 30  # of any integer and of a view's elements, so that no product overflows
_NOT_AN_INTEGER = -2 * LIMIT  # too low for a dimension, a size, a position or the end of a slice
_MAX_ENTRIES = 2 * MAX_RANK  # of an index


class ViewLayout(Struct):
    rank: int
    offset: int
    creation: int  # the value for `ViewMeta.creation`, or -1 if that follows from the thread's modes
    sizes: Annotated[Pointer[int], Inline(MAX_RANK + _MAX_ENTRIES)]
    strides: Annotated[Pointer[int], Inline(MAX_RANK + _MAX_ENTRIES)]


@scalar_loops
def lay_out(rule: int, source: TensorImpl, arguments: Pointer[Object], count: int, out: ViewLayout) -> bool:
    """Fill in a view's layout from the arguments after the tensor. The source must not be empty, and no view is."""
    out.rank = 0
    out.offset = source.offset
    out.creation = _integer(arguments[3]) if rule == STRIDED else -1
    if rule == INDEX:
        is_tuple = count == 1 and PyObject(arguments[0]).type == STATE.tuple_type
        entries = PyTuple(arguments[0]).items if is_tuple else arguments
        length = PyTuple(arguments[0]).length if is_tuple else count
        is_known = _index(source, entries, length, out)
    elif rule == STRIDED:
        is_known = _strided(PyTuple(arguments[0]), PyTuple(arguments[1]), _integer(arguments[2]), out)
    else:
        is_known = _by_integers(rule, source, arguments, count, out)
    return is_known and out.rank <= MAX_RANK


@scalar_loops
def _strided(sizes: PyTuple, strides: PyTuple, start: int, out: ViewLayout) -> bool:
    """The rule of `view_of_base`. Only plans use it, with the layout of a view that torch made of such a source."""
    out.offset += start
    is_known = start >= 0 and sizes.length <= MAX_RANK
    for dim in range(sizes.length if is_known else 0):
        _add(out, _integer(sizes.items[dim]), _integer(strides.items[dim]))
        is_known = is_known and out.sizes[dim] > 0 and out.strides[dim] >= 0
    return is_known


@scalar_loops
def _by_integers(rule: int, source: TensorImpl, arguments: Pointer[Object], count: int, out: ViewLayout) -> bool:
    if count == 1 and rule >= VIEW:
        kind = PyObject(arguments[0]).type
        if kind == STATE.tuple_type or kind == STATE.size_type:
            count, arguments = PyTuple(arguments[0]).length, PyTuple(arguments[0]).items
        elif kind == STATE.list_type:
            count, arguments = PyList(arguments[0]).length, PyList(arguments[0]).items
    if count > MAX_RANK:
        return False
    given = on_stack(Words).items
    rank = source.rank
    for at in range(count):
        given[at] = _integer(arguments[at])
    if rule == VIEW:
        return count > 0 and _view(source, given, count, out)
    if rule == FLATTEN:
        first = _dimension(given[0] if count else 0, rank)
        last = _dimension(given[1] if count > 1 else -1, rank)
        return count <= 2 and _flatten(source, first, last, out)
    if rule == UNSQUEEZE:
        return count == 1 and _unsqueeze(source, _dimension(given[0], rank + 1), out)
    if rule == SQUEEZE:
        only = _dimension(given[0], rank) if count else -1
        return (count == 0 or (count == 1 and only >= 0)) and _squeeze(source, only, out)
    if rule == TRANSPOSE:
        return count == 2 and _transpose(source, _dimension(given[0], rank), _dimension(given[1], rank), out)
    if rule == T:
        return count == 0 and rank <= 2 and _transpose(source, 0, rank - 1, out)
    if rule == PERMUTE:
        return 0 < count == rank and _permute(source, given, out)
    if rule == EXPAND:
        return 0 < rank <= count and _expand(source, given, count, out)
    _keep(source, 0, rank, out)
    return count == 0


@out_of_line
def _integer(item: Object) -> int:
    value = _NOT_AN_INTEGER
    if PyObject(item).type == STATE.int_type:
        overflow = on_stack(Words).items
        overflow[0] = 0
        value = cpython.int_value(item, overflow)
        if overflow[0]:
            return _NOT_AN_INTEGER
    elif PyObject(item).type == STATE.numpy_int64_type:
        value = NumpyScalar(item).int64
    return value if -LIMIT < value < LIMIT else _NOT_AN_INTEGER


def _dimension(dim: int, rank: int) -> int:
    """Return a dimension or an index counted from the front, or -1 if it is out of range."""
    return (dim + rank if dim < 0 else dim) if -rank <= dim < rank else -1


def _add(out: ViewLayout, size: int, stride: int) -> None:
    out.sizes[out.rank] = size
    out.strides[out.rank] = stride
    out.rank += 1


@scalar_loops
def _keep(source: TensorImpl, start: int, stop: int, out: ViewLayout) -> None:
    for dim in range(start, stop):
        _add(out, source.sizes[dim], source.strides[dim])


def _add_new(source: TensorImpl, before: int, out: ViewLayout) -> None:
    _add(out, 1, source.sizes[before] * source.strides[before] if before < source.rank else 1)


@scalar_loops
def _index(source: TensorImpl, entries: Pointer[Object], count: int, out: ViewLayout) -> bool:
    used = 0
    ellipses = 0
    for at in range(min(count, _MAX_ENTRIES)):
        ellipses += entries[at] == VIEW_FACTS.ellipsis
        used += entries[at] != VIEW_FACTS.ellipsis and entries[at] != STATE.none
    if count > _MAX_ENTRIES or ellipses > 1 or used > source.rank:
        return False
    dim = 0
    for at in range(count):
        entry = entries[at]
        if entry == STATE.none:
            _add_new(source, dim, out)
        elif entry == VIEW_FACTS.ellipsis:
            _keep(source, dim, dim + source.rank - used, out)
            dim += source.rank - used
        elif PyObject(entry).type == STATE.slice_type:
            if not _slice(source.sizes[dim], source.strides[dim], PySlice(entry).items, out):
                return False
            dim += 1
        else:
            position = _dimension(_integer(entry), source.sizes[dim])
            if position < 0:
                return False
            out.offset += position * source.strides[dim]
            dim += 1
    _keep(source, dim, source.rank, out)
    return True


def _slice(size: int, stride: int, bounds: Pointer[Object], out: ViewLayout) -> bool:
    start = 0 if bounds[0] == STATE.none else _integer(bounds[0])
    stop = size if bounds[1] == STATE.none else _integer(bounds[1])
    step = 1 if bounds[2] == STATE.none else _integer(bounds[2])
    if start == _NOT_AN_INTEGER or step <= 0:
        return False
    start = max(start + size, 0) if start < 0 else start
    stop = stop + size if stop < 0 else min(stop, size)
    out.offset += start * stride
    _add(out, (stop - start + step - 1) // step, stride * step)
    return start < stop and stride * step < LIMIT


@scalar_loops
def _view(source: TensorImpl, sizes: Pointer[int], rank: int, out: ViewLayout) -> bool:
    """Lay out `view`. The new sizes must divide up each run of source dimensions that is evenly spaced in memory."""
    known = 1
    inferred = -1
    for dim in range(rank):
        if sizes[dim] == -1 and inferred < 0:
            inferred = dim
        elif sizes[dim] > 0 and known <= source.numel:
            known *= sizes[dim]
        else:
            return False
        _add(out, sizes[dim], 1)
    if inferred >= 0:
        out.sizes[inferred] = source.numel // known
        known *= out.sizes[inferred]
    if known != source.numel:
        return False

    old = source.rank - 1
    new = rank - 1
    in_run = 1
    taken = 1
    spacing = source.strides[old] if source.rank else 1
    while old >= 0:
        in_run *= source.sizes[old]
        old -= 1
        if old < 0 or (source.sizes[old] != 1 and source.strides[old] != in_run * spacing):
            while new >= 0 and (taken < in_run or out.sizes[new] == 1):
                out.strides[new] = taken * spacing
                taken *= out.sizes[new]
                new -= 1
            if taken != in_run:
                return False
            spacing = source.strides[max(old, 0)]
            in_run = 1
            taken = 1
    return True


@scalar_loops
def _flatten(source: TensorImpl, first: int, last: int, out: ViewLayout) -> bool:
    if not 0 <= first < last:  # with one dimension to join, torch returns the tensor itself
        return False
    sizes = on_stack(Words).items
    rank = source.rank - (last - first)
    for dim in range(rank):
        sizes[dim] = source.sizes[dim if dim < first else dim + last - first]
    sizes[first] = -1
    return _view(source, sizes, rank, out)


def _unsqueeze(source: TensorImpl, dim: int, out: ViewLayout) -> bool:
    if dim < 0:
        return False
    _keep(source, 0, dim, out)
    _add_new(source, dim, out)
    _keep(source, dim, source.rank, out)
    return True


@scalar_loops
def _squeeze(source: TensorImpl, only: int, out: ViewLayout) -> bool:
    for dim in range(source.rank):
        if source.sizes[dim] != 1 or (only >= 0 and dim != only):
            _keep(source, dim, dim + 1, out)
    return True


@scalar_loops
def _transpose(source: TensorImpl, first: int, second: int, out: ViewLayout) -> bool:
    if first < 0 or second < 0:
        return False
    for dim in range(source.rank):
        old = second if dim == first else first if dim == second else dim
        _keep(source, old, old + 1, out)
    return True


@scalar_loops
def _permute(source: TensorImpl, dims: Pointer[int], out: ViewLayout) -> bool:
    seen = 0
    for at in range(source.rank):
        old = _dimension(dims[at], source.rank)
        if old < 0 or seen >> old & 1:
            return False
        seen |= 1 << old
        _keep(source, old, old + 1, out)
    return True


@scalar_loops
def _expand(source: TensorImpl, sizes: Pointer[int], rank: int, out: ViewLayout) -> bool:
    out.rank = rank
    numel = 1
    for back in range(1, rank + 1):
        new = rank - back
        old = source.rank - back
        size = source.sizes[old] if old >= 0 else 1
        stride = source.strides[old] if old >= 0 else out.sizes[new + 1] * out.strides[new + 1]
        wanted = size if sizes[new] == -1 and old >= 0 else sizes[new]
        numel *= wanted
        if not 0 < numel < LIMIT or (wanted != size and size != 1):
            return False
        out.sizes[new] = wanted
        out.strides[new] = stride if wanted == size else 0
    return True
