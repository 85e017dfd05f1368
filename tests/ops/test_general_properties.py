"""Reductions, indexing, joins and products against torch, on awkward shapes, strides and values."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

import smallops
from smallops.dispatch.op import Accuracy
from smallops.ops import OPS
from smallops.ops.functions import FUNCTIONS
from smallops.tuning.inputs import Maker
from tests import strategies
from tests.strategies import tensors
from tests.support import check_any_route, is_taken_as_dense

filled_shapes = st.lists(st.sampled_from([1, 2, 3, 4, 9]), min_size=1, max_size=4).filter(lambda s: math.prod(s) < 400)


def tamed(tensor):
    """Remove huge values. Whether a sum of them cancels or overflows depends on its order, in torch too."""
    if tensor.is_floating_point():
        memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
        memory[(memory.abs() > 50) & memory.isfinite() | (memory.abs() < 1e-30) & (memory != 0)] = 7
    elif tensor.dtype != torch.bool:
        torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).clamp_(
            max=9, min=0 if tensor.dtype == torch.uint8 else -9
        )
    return tensor


# With arbitrary values, these magnify rounding errors without bound, in torch too. The last crashes torch.
SENSITIVE = ["solve", "inv", "cholesky", "layer_norm_backward", "cpu_backward", "nll_loss_backward"]
SENSITIVE += ["convolution"]  # whether an infinite weight meets the padding depends on which kernel torch picks
SENSITIVE += ["update_moments"]  # its count is never negative
SENSITIVE += ["lstm_backward"]  # its gates are never beyond one, where they would magnify errors at each step
LAYOUT_EXCUSES = ["contiguous", "one run of memory", "shares the array", "laid out", "not dense", "gaps", "usual form"]


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if not op.polymorphic])
@given(data=st.data())
def test_samples_in_other_layouts_and_with_special_values(name, data):
    op = OPS[name]
    dtype = data.draw(st.sampled_from(op.dtypes))
    sample = data.draw(st.sampled_from(op.samples(Maker(data.draw(st.sampled_from([4, 9, 37, 100])), dtype))))

    is_sensitive = any(word in name for word in SENSITIVE)

    def vary(tensor):
        varied = data.draw(tensors(tensor.shape, tensor.dtype, writable=True))
        if data.draw(st.booleans()) or is_sensitive:  # otherwise its values may be special, or invalid as indices
            varied.copy_(tensor)
        if is_taken_as_dense(name, varied):
            varied = varied.clone(memory_format=torch.contiguous_format)
        return varied if op.accuracy is Accuracy.EXACT else tamed(varied)

    args, kwargs = tree_map_only(torch.Tensor, vary, tuple(sample))
    check_any_route(FUNCTIONS[name], *args, **kwargs, excuses=LAYOUT_EXCUSES)


SEVERAL_DIMS = "sum mean all any amax amin var std var_mean std_mean logsumexp norm linalg.vector_norm count_nonzero"
ONE_DIM = "prod max min argmax argmin median cumsum cumprod softmax log_softmax sort argsort"


@pytest.mark.parametrize("name", f"{SEVERAL_DIMS} {ONE_DIM}".split())
@given(data=st.data(), shape=strategies.shapes, dtype=strategies.dtypes)
def test_any_dimensions(name, data, shape, dtype):
    op, x = OPS[name], data.draw(tensors(shape, dtype))
    dims = st.integers(-len(shape) - 1, len(shape))
    options = {
        "dim": dims | st.none() | (st.lists(dims, max_size=3) if name in SEVERAL_DIMS.split() else st.nothing()),
        "keepdim": st.booleans(),
        "descending": st.booleans(),
        "stable": st.booleans(),
        "correction": st.sampled_from([0, 1, 0.5, 3]),
        "dtype": st.none() | st.sampled_from([torch.float64, torch.int64, torch.float32, torch.bool]),
        "ord": st.sampled_from([0, 1, 2, 3, -1, math.inf, -math.inf]),
    }
    optional = {key: values for key, values in options.items() if key in op.signature.parameters}
    kwargs = data.draw(st.fixed_dictionaries({}, optional=optional))
    excuses = ["degrees of freedom", "no dimension is reduced", "`dim` is of a kind", "not of the form"]
    check_any_route(FUNCTIONS[name], x if op.accuracy is Accuracy.EXACT else tamed(x), **kwargs, excuses=excuses)


@given(data=st.data(), shape=filled_shapes, dtype=strategies.dtypes, largest=st.booleans())
def test_topk(data, shape, dtype, largest):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    check_any_route(
        smallops.topk, data.draw(tensors(shape, dtype)), data.draw(st.integers(0, shape[dim] + 1)), dim, largest
    )


@st.composite
def index_tensors(draw, shape, size):
    """Indices that are mostly in range."""
    indices = draw(tensors(shape, draw(st.sampled_from([torch.int64, torch.int64, torch.int32])), writable=True))
    low, high = draw(st.sampled_from([(0, size), (0, size), (-size, size), (-size - 1, size + 1)]))
    return indices.copy_(
        torch.randint(low, high, shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 99))))
    )


@st.composite
def subscripts(draw, shape):
    if draw(st.integers(0, 4)) == 0:
        return draw(tensors(shape[: draw(st.integers(1, len(shape)))], torch.bool))
    index_shape, entries = draw(st.sampled_from([[1], [3], [2, 3]])), []
    for size in shape[: draw(st.integers(1, len(shape)))]:
        position = st.integers(-size - 1, size)
        bound = st.none() | position
        lists = st.lists(position, min_size=index_shape[-1], max_size=index_shape[-1])
        arrays = strategies.broadcastable(index_shape).flatmap(lambda each, size=size: index_tensors(each, size))
        entries.append(draw(st.one_of(position, st.just(slice(None)), st.builds(slice, bound, bound), lists, arrays)))
    if draw(st.integers(0, 4)) == 0:
        entries.insert(draw(st.integers(0, len(entries))), draw(st.sampled_from([..., ..., None])))
    return entries[0] if len(entries) == 1 and draw(st.booleans()) else tuple(entries)


INDEXING_EXCUSES = [
    "too many indices",
    "is a view",
    "one run of memory",
    "of a kind",
    "slice with bounds",
    "contiguous",
    "tensor's dtype",
]


@settings(max_examples=8 * settings().max_examples)
@given(data=st.data(), shape=filled_shapes, dtype=strategies.dtypes)
def test_getitem(data, shape, dtype):
    check_any_route(
        smallops.getitem, data.draw(tensors(shape, dtype)), data.draw(subscripts(shape)), excuses=INDEXING_EXCUSES
    )


@settings(max_examples=8 * settings().max_examples)
@given(data=st.data(), shape=filled_shapes, dtype=strategies.dtypes)
def test_setitem(data, shape, dtype):
    x, index = data.draw(tensors(shape, dtype, writable=True)), data.draw(subscripts(shape))
    try:
        selected = list(x[index].shape)
    except IndexError:
        selected = []
    shapes = strategies.broadcastable(selected) | st.sampled_from([[1, *selected], [2, *selected[1:]]])
    value = data.draw(strategies.numbers | tensors(data.draw(shapes), data.draw(st.just(dtype) | strategies.dtypes)))
    check_any_route(smallops.setitem, x, index, value, excuses=[*INDEXING_EXCUSES, "more than 5"])


@pytest.mark.parametrize("name", ["gather", "scatter", "scatter_", "scatter_add", "index_select"])
@given(data=st.data(), shape=filled_shapes, dtype=strategies.dtypes)
def test_gathering(name, data, shape, dtype):
    x, dim = tamed(data.draw(tensors(shape, dtype, writable=True))), data.draw(st.integers(-len(shape), len(shape) - 1))
    index_shape = [data.draw(st.integers(1, size)) for size in shape]
    index = data.draw(index_tensors([5] if name == "index_select" else index_shape, shape[dim]))
    source = [tamed(data.draw(tensors(shape, dtype)))] if "scatter" in name else []
    check_any_route(FUNCTIONS[name], x, dim, index, *source, excuses=["one run of memory"])


@pytest.mark.parametrize("name", ["cat", "stack"])
@given(data=st.data(), shape=filled_shapes, count=st.integers(1, 4))
def test_joining(name, data, shape, count):
    pieces = [data.draw(tensors(shape, data.draw(strategies.dtypes))) for _ in range(count)]
    check_any_route(FUNCTIONS[name], pieces, data.draw(st.integers(-len(shape) - 1, len(shape))))


@given(data=st.data(), shape=filled_shapes, dtype=strategies.dtypes)
def test_roll(data, shape, dtype):
    dims = data.draw(st.lists(st.integers(-len(shape), len(shape) - 1), max_size=3))
    shifts = [data.draw(st.integers(-20, 20)) for _ in dims or [0]]
    check_any_route(smallops.roll, data.draw(tensors(shape, dtype)), shifts, dims)


sides = st.sampled_from([1, 2, 3, 4, 5, 8, 9, 16, 17, 35])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@given(data=st.data(), rows=sides, terms=sides, columns=sides)
def test_matmul(dtype, data, rows, terms, columns):
    batches = st.sampled_from([[], [], [1], [2], [3, 1]])
    left = data.draw(st.just([terms]) | batches.map(lambda batch: [*batch, rows, terms]))
    right = data.draw(st.just([terms]) | batches.map(lambda batch: [*batch, terms, columns]))
    check_any_route(smallops.matmul, *(tamed(data.draw(tensors(shape, dtype))) for shape in (left, right)))


@given(data=st.data(), batch=st.sampled_from([[], [1], [5], [2, 3]]), inputs=sides, outputs=sides, biased=st.booleans())
def test_linear(data, batch, inputs, outputs, biased):
    shapes = [[*batch, inputs], [outputs, inputs], *[[outputs]] * biased]
    check_any_route(smallops.functional.linear, *(tamed(data.draw(tensors(shape, torch.float32))) for shape in shapes))
