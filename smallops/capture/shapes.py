"""The shapes that ATen's commonest ops give, for operands whose sizes change.

A shape rule gets the op's arguments by name, with a `Part` for each tensor. It must compare every pair of sizes on
which torch's result or errors depend, since comparing `Size`s narrows their domain, and `int` of one ties it. Its
answer is checked against torch's for the recorded call. An op without a shape rule ties the recording.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from smallops.dispatch.op import Op
from smallops.dispatch.sizes import varies
from smallops.dispatch.values import broadcast
from smallops.torch_internals import OpOverload, schema_of

Shape = tuple[Any, ...]


class Part(NamedTuple):
    """Where a view lies in its root. Any of these numbers may be a `Size`."""

    shape: Shape
    strides: Shape
    start: Any

    def along(self, dims: Sequence[int]) -> "Part":
        return Part(tuple(self.shape[each] for each in dims), tuple(self.strides[each] for each in dims), self.start)

    def with_dim(self, dim: int, sizes: Shape, strides: Shape, skipped: Any = 0) -> "Part":
        """Return the part with one dimension replaced by any number of others, starting `skipped` elements along it."""
        shape = (*self.shape[:dim], *sizes, *self.shape[dim + 1 :])
        old = self.strides
        return Part(shape, (*old[:dim], *strides, *old[dim + 1 :]), self.start + skipped * old[dim])


class UnknownShapeError(Exception):
    """No shape rule covers the call."""


def _same(*shapes: Shape) -> Shape:
    if any(each != shapes[0] for each in shapes):
        raise UnknownShapeError
    return shapes[0]


def _at_most(smaller: Any, larger: Any) -> None:
    if smaller > larger:
        raise UnknownShapeError


# Views. Each gives a list of parts.


def _view(self: Part, size: Shape) -> list[Part]:
    numel = math.prod(self.shape)
    known = math.prod(each for each in size if type(each) is not int or each != -1)
    shape = tuple(numel // known if type(each) is int and each == -1 else each for each in size)
    _same((math.prod(shape),), (numel,))
    # Each run of dimensions that lie evenly in memory becomes some of the new ones.
    strides = []
    pending = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
    run = 1
    stride = self.strides[-1] if self.strides else 1
    used = 1
    for each in reversed(shape):
        if used == run and each != 1:
            run, stride = pending.pop()
            used = 1
            while pending and pending[-1][1] == run * stride:
                run *= pending.pop()[0]
        strides.append(stride * used)
        used *= each
        _at_most(used, run)
    return [Part(shape, tuple(reversed(strides)), self.start)]


def _transpose(self: Part, dim0: int = 0, dim1: int = -1) -> list[Part]:
    dims = list(range(len(self.shape)))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return [self.along(dims)]


def _expand(self: Part, size: Shape, **_: object) -> list[Part]:
    new = len(size) - len(self.shape)
    old = (1,) * new + self.shape
    strides = (0,) * new + self.strides
    shape = tuple(was if type(each) is int and each == -1 else each for each, was in zip(size, old, strict=True))
    _same(broadcast(old, shape), shape)
    return [Part(shape, tuple(0 if was == 1 else each for was, each in zip(old, strides, strict=True)), self.start)]


def _select(self: Part, dim: int, index: int) -> list[Part]:
    dim %= len(self.shape)
    _at_most(index + 1 if index >= 0 else -index, self.shape[dim])
    return [self.with_dim(dim, (), (), index if index >= 0 else self.shape[dim] + index)]


def _slice(self: Part, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> list[Part]:
    dim %= len(self.shape)
    if not start and (end is None or end >= 1 << 62) and step == 1:
        return [self]
    kept = range(self.shape[dim])[start:end:step]
    return [self.with_dim(dim, (len(kept),), (self.strides[dim] * step,), kept.start)]


def _split(self: Part, split_sizes: Sequence[int], dim: int = 0) -> list[Part]:
    ends = list(itertools.accumulate(split_sizes))
    _same((self.shape[dim],), (ends[-1],))
    return [part for size, end in zip(split_sizes, ends, strict=True) for part in _slice(self, dim, end - size, end)]


def _split_evenly(self: Part, split_size: int, dim: int = 0) -> list[Part]:
    starts = range(0, self.shape[dim], split_size)
    return [part for start in starts for part in _slice(self, dim, start, start + split_size)]


def _squeeze(self: Part, dim: Any = None) -> list[Part]:
    dims = _dims(self, dim)
    return [self.along([each for each, size in enumerate(self.shape) if each not in dims or size != 1])]


def _unsqueeze(self: Part, dim: int) -> list[Part]:
    dim %= len(self.shape) + 1
    stride = self.shape[dim] * self.strides[dim] if dim < len(self.shape) else 1
    shape = (*self.shape[:dim], 1, *self.shape[dim:])
    return [Part(shape, (*self.strides[:dim], stride, *self.strides[dim:]), self.start)]


VIEWS: dict[str, Callable[..., list[Part]]] = {
    **dict.fromkeys(("view", "_unsafe_view"), _view),
    **dict.fromkeys(("t", "transpose"), _transpose),
    **dict.fromkeys(("detach", "alias"), lambda self: [self]),
    "permute": lambda self, dims: [self.along(dims)],
    "expand": _expand,
    "select": _select,
    "slice": _slice,
    **dict.fromkeys(("split", "unsafe_split"), _split_evenly),
    "split_with_sizes": _split,
    "unbind": lambda self, dim=0: [part for each in range(self.shape[dim]) for part in _select(self, dim, each)],
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
}


# The other ops. Each gives a list of shapes.


def _dims(part: Part, dim: Any) -> set[int]:
    rank = len(part.shape)
    return {each % max(rank, 1) for each in ([dim] if isinstance(dim, int) else dim or range(rank))}


def _broadcast(**arguments: object) -> list[Shape]:
    return [broadcast(*(each.shape for each in arguments.values() if type(each) is Part))]


def _like(**arguments: Any) -> list[Shape]:
    return [_same(*(each.shape for each in arguments.values() if type(each) is Part))]


def _written(self: Part, **others: object) -> list[Shape]:
    return [_same(self.shape, *_broadcast(self=self, **others))]


def _reduced(self: Part, dim: Any = None, keepdim: bool = False, **_: object) -> list[Shape]:
    dims = _dims(self, dim)
    return [tuple(1 if each in dims else size for each, size in enumerate(self.shape) if keepdim or each not in dims)]


def _spread(self: Part, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> list[Shape]:
    if math.prod(self.shape[each] for each in _dims(self, dim)) <= (1 if correction is None else correction):
        raise UnknownShapeError  # torch warns
    return _reduced(self, dim, keepdim)


def _product(first: Part, second: Part) -> list[Shape]:
    *batch, rows, terms = first.shape
    _same((*batch, terms), second.shape[:-1])
    return [(*batch, rows, second.shape[-1])]


def _addmm(self: Part, mat1: Part, mat2: Part, **_: object) -> list[Shape]:
    [shape] = _product(mat1, mat2)
    return [_same(shape, broadcast(self.shape, shape))]


def _cat(tensors: Sequence[Part], dim: int = 0) -> list[Shape]:
    dim %= len(tensors[0].shape)
    rest = _same(*(each.with_dim(dim, (), ()).shape for each in tensors))
    return [(*rest[:dim], sum(each.shape[dim] for each in tensors), *rest[dim:])]


def _stack(tensors: Sequence[Part], dim: int = 0) -> list[Shape]:
    shape = _same(*(each.shape for each in tensors))
    dim %= len(shape) + 1
    return [(*shape[:dim], len(tensors), *shape[dim:])]


def _gather(self: Part, dim: int, index: Part, **_: object) -> list[Shape]:
    for each, (size, whole) in enumerate(zip(index.shape, self.shape, strict=True)):
        _at_most(size if each != dim % len(self.shape) else 0, whole)
    return [index.shape]


def _scatter(self: Part, dim: int, index: Part, src: Part | None = None, **_: object) -> list[Shape]:
    _gather(self, dim, index)
    for size, available in zip(index.shape, (src or index).shape, strict=True):
        _at_most(size, available)
    return [self.shape]


def _index(self: Part, indices: Sequence[Any]) -> list[Shape]:
    if None in indices:
        raise UnknownShapeError
    return [(*broadcast(*(each.shape for each in indices)), *self.shape[len(indices) :])]


def _index_put(self: Part, indices: Sequence[Any], values: Part, **_: object) -> list[Shape]:
    [shape] = _index(self, indices)
    _same(shape, broadcast(shape, values.shape))
    return [self.shape]


def _index_select(self: Part, dim: int, index: Part) -> list[Shape]:
    return [self.with_dim(dim % len(self.shape), (math.prod(index.shape),), (0,)).shape]


def _index_add(self: Part, dim: int, index: Part, source: Part, **_: object) -> list[Shape]:
    _same(source.shape, *_index_select(self, dim, index))
    return [self.shape]


def _loss(self: Part, target: Part, reduction: int = 1, **others: object) -> list[Shape]:
    shape = _same(self.shape, target.shape, *_broadcast(self=self, **others))
    return [() if reduction else shape]


def _nll_loss(self: Part, target: Part, reduction: int, **_: object) -> list[Shape]:
    shape = _same(self.shape[:-1], target.shape)
    int(self.shape[-1])  # the number of classes is fixed, as the weights' length is
    return [() if reduction else shape, ()]


def _nll_loss_backward(grad_output: Part, self: Part, **others: Any) -> list[Shape]:
    _same(grad_output.shape, _nll_loss(self, **others)[0])
    return [self.shape]


def _layer_norm(input: Part, normalized_shape: Shape, **_: object) -> list[Shape]:
    outer = input.shape[: len(input.shape) - len(normalized_shape)]
    return [_same(input.shape, (*outer, *normalized_shape)), *[(*outer, *[1] * len(normalized_shape))] * 2]


def _layer_norm_backward(grad_out: Part, input: Part, normalized_shape: Shape, **_: object) -> list[Shape]:
    return [_same(grad_out.shape, _layer_norm(input, normalized_shape)[0]), *[tuple(normalized_shape)] * 2]


def _multinomial(self: Part, num_samples: int, **_: object) -> list[Shape]:
    int(self.shape[-1])
    return [(*self.shape[:-1], num_samples)]


def _arange(end: Any, start: Any = 0, step: int = 1, **_: object) -> list[Shape]:
    if type(start) is not int or start or type(step) is not int or step != 1 or type(end) is float:
        raise UnknownShapeError
    return [(end,)]


def _lstm_layer(input: Part, *states: Part) -> tuple[Any, Any, Any]:
    """Return an LSTM layer's time steps, rows and width. Each time step is planned apart, so only rows may change."""
    steps, rows, inputs = input.shape
    _same(*((each.shape[-2],) for each in (input, *states)))
    int(inputs)
    return int(steps), rows, int(_same(*(each.shape[-1:] for each in states))[0])


def _lstm(input: Part, hx: Sequence[Part], params: Sequence[Part], batch_first: bool, **_: object) -> list[Shape]:
    if batch_first or hx[0].shape[0] != 1 or varies(params):
        raise UnknownShapeError
    return [_lstm_layer(input, *hx), hx[0].shape, hx[1].shape]


def _lstm_forward(input: Part, state: Sequence[Part], weights: Sequence[Part]) -> list[Shape]:
    steps, rows, width = _lstm_layer(input, *state)
    return [(steps, rows, each * width) for each in (1, 4, 1)]


def _lstm_backward(weight: Part, gates: Part, cells: Part, grads: Sequence[Part]) -> list[Shape]:
    steps, rows, width = _lstm_layer(gates, cells, *grads)
    return [_same(gates.shape, (steps, rows, 4 * width)), (rows, width), (rows, width)]


_ROUTINES: dict[str, Callable[..., list[Shape]]] = {
    "lstm": _lstm,
    "ops.lstm_forward": _lstm_forward,
    "ops.lstm_backward": _lstm_backward,
}

_KEEPING_SHAPE = """_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data clone _to_copy
cumsum flip tril triu empty_like zeros_like ones_like full_like rand_like randn_like bernoulli log_sigmoid_backward"""
_FILLS = "copy_ fill_ zero_ normal_ uniform_ bernoulli_ exponential_ masked_fill masked_fill_"
_REDUCING = "sum mean prod amax amin argmax argmin all any _is_all_true logsumexp linalg_vector_norm"
_LOSSES = "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"
FACTORIES = ("empty", "zeros", "ones", "rand", "randn", "new_empty", "new_zeros", "new_ones")

_RULES: dict[str, Callable[..., list[Shape]]] = {
    **dict.fromkeys(_KEEPING_SHAPE.split(), _like),
    **dict.fromkeys(_FILLS.split(), _written),
    **dict.fromkeys(_REDUCING.split(), _reduced),
    **dict.fromkeys(("max.dim", "min.dim"), lambda **arguments: 2 * _reduced(**arguments)),
    **dict.fromkeys(("max.default", "min.default"), _reduced),
    **dict.fromkeys(("var.correction", "std.correction"), _spread),
    **dict.fromkeys(_LOSSES.split(), _loss),
    **dict.fromkeys((*FACTORIES, "full", "new_full"), lambda size, **_: [tuple(size)]),
    **dict.fromkeys(("mm", "bmm"), lambda self, mat2: _product(self, mat2)),
    **dict.fromkeys(("scatter", "scatter_", "scatter_add", "scatter_add_"), _scatter),
    **dict.fromkeys(("index_put", "index_put_", "_index_put_impl_"), _index_put),
    **dict.fromkeys(("normal.Tensor_Tensor", "normal.Tensor_float"), _broadcast),
    **dict.fromkeys(("gelu", "gelu_backward", "elu_backward", "hardtanh_backward", "leaky_relu"), _like),
    "addmm": _addmm,
    "mv": lambda self, vec: [_product(self, _unsqueeze(vec, 1)[0])[0][:1]],
    "dot": lambda self, tensor: [_same(self.shape, tensor.shape)[1:]],
    "cat": _cat,
    "stack": _stack,
    "gather": _gather,
    "index": _index,
    "index_select": _index_select,
    "index_add_": _index_add,
    "embedding": lambda weight, indices, **_: [(*indices.shape, *weight.shape[1:])],
    "nll_loss_forward": _nll_loss,
    "nll_loss_backward": _nll_loss_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "multinomial": _multinomial,
    "arange": _arange,
}

NAMES = frozenset(each.partition(".")[0].strip("_") for each in (*VIEWS, *_RULES))


def shapes_of(op: OpOverload | Op, arguments: dict[str, Any]) -> list[Shape]:
    """Return the shape of each result of an op that gives no view."""
    if isinstance(op, Op) and op.polymorphic and op.name not in _ROUTINES and arguments.get("out") is None:
        return _broadcast(**arguments)  # a `vectorize` op
    if isinstance(op, Op):
        if op.name not in _ROUTINES or varies([arguments.get("weights"), arguments.get("weight")]):
            raise UnknownShapeError
        return _ROUTINES[op.name](**arguments)
    name = op.overloadpacket.__name__
    if any(each.is_out for each in schema_of(op).arguments):
        raise UnknownShapeError
    if rule := _RULES.get(op.__name__) or _RULES.get(name):
        return rule(**arguments)
    if torch.Tag.pointwise not in op.tags:
        raise UnknownShapeError
    return (_written if schema_of(op).is_mutable else _broadcast)(**arguments)
