"""Each guard of an op or a routine sends a call to torch for its own reason, so that none is hidden behind another."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from torch import ones, tensor, zeros

import smallops
from smallops.dispatch.function import OpFunction
from smallops.dispatch.op import OPS, sample
from smallops.ops.functions import FUNCTIONS
from tests.support import check

pytestmark = pytest.mark.native

X, M, CUBE, EMPTY = ones(3), ones(3, 3), ones(3, 3, 3), ones(0)
INDEX, MASK, ALL = tensor([0, 1]), tensor([True, False, True]), slice(None)
IMAGE, FILTER, CONVOLUTION = ones(1, 1, 3, 3), ones(1, 1, 2, 2), (None, [1, 1], [0, 0], [1, 1])
COUNT, F64, ATTENTION = tensor(0), torch.float64, "functional.scaled_dot_product_attention"
FLASH, HEADS = "aten._scaled_dot_product_flash_attention_for_cpu", ones(1, 1, 3, 3)
CELL, WEIGHT = ones(1, 1, 1), ones(4, 1)


def read_only(array):
    array.flags.writeable = False
    return array


def adam(*row, lr=0.1, beta=0.9, eps=1e-8):
    return sample(
        [row or (ones(3), X, tensor(1.0), ones(3), ones(3))], lr, beta, 0.9, eps, None, False, False, None, None
    )


def moments(mean, samples=X):
    return sample(mean, ones(mean.shape, dtype=F64), COUNT, samples, None)


def episodes(narrow):
    state = [X.double(), X.long(), X.double(), X.long(), COUNT]
    state[narrow] = torch.cat([state[narrow]] * 2)[::2] if narrow < 4 else COUNT.int()
    return sample(*state, X, MASK, None, None)


def ranking(leaves=4, indices=INDEX, priority=1.0, filled=2, greatest=F64):
    return sample(ones(2 * leaves, dtype=F64), ones((), dtype=greatest), indices, ones(2) * priority, 0.5, filled)


def lstm(steps=2, dropout=0.0, dtype=torch.float32, state=(CELL, CELL), weights=2, layers=1):
    return sample(ones(steps, 1, 1, dtype=dtype), state, [WEIGHT] * weights, False, layers, dropout, True, False, False)


def layer(input=CELL, states=2, biases=0):
    return sample(input, [CELL[0]] * states, [WEIGHT] * 2 + [ones(4)] * biases)


def layer_backward(steps=1, weight=None, gates=None, cells=None, grads=3):
    weight, gates = WEIGHT if weight is None else weight, ones(steps, 1, 4) / 2 if gates is None else gates
    return sample(weight, gates, ones(cells or steps + 1, 1, 1), [ones(steps, 1, 1), CELL[0], CELL[0]][:grads])


def flash_backward(grad=HEADS, **options):
    return sample(grad, HEADS, HEADS, HEADS, HEADS, HEADS[..., 0], 0.0, False, **options)


def nll_backward(grad=X[0], target=INDEX, total=X[0]):
    return sample(grad, M[:2], target, None, 1, -100, total)


def norm_backward(grad=M, mean=X, rstd=X):
    return sample(grad, torch.eye(3), [3], mean, rstd, None, None, [True, False, False])


# By the words of the reason. These follow from the signature.
OF_FORM = {
    "beyond the range of float32": [("round", sample(X, decimals=39))],
    "not square": [
        ("linalg.inv", sample(ones(2, 3))),
        ("linalg.solve", sample(M, X.double())),
        ("linalg.inv", sample(X)),
    ],
    "the matrix is not of floats": [("linalg.inv", sample(M.long()))],
    "there is dropout, or the operands": [
        (ATTENTION, sample(M, M, M, dropout_p=0.5)),
        (ATTENTION, sample(*[M.long()] * 3)),
        (ATTENTION, sample(X, X, X)),
    ],
    "rows are not contiguous": [(FLASH, sample(ones(1, 1, 3, 6)[..., ::2], HEADS, HEADS))],
    "not those of such operands": [(f"{FLASH}_backward", flash_backward(HEADS.double()))],
    "differ in their batches": [(ATTENTION, sample(CUBE, M, M)), (ATTENTION, sample(M, M, M[:2]))],
    "differ in width": [(ATTENTION, sample(M, ones(3, 2), M))],
    "scale is not a positive": [(ATTENTION, sample(M, M, M, scale=0.0))],
    "the mask has another": [
        (ATTENTION, sample(M.double(), M.double(), M.double(), M)),
        (f"{FLASH}_backward", flash_backward(attn_mask=HEADS[None])),
    ],
    "dropout or a projection": [
        ("lstm", lstm(dropout=0.5)),
        ("lstm", lstm(weights=0, layers=0)),
        ("lstm", lstm(weights=3)),
        ("lstm", lstm(state=[CELL] * 3)),
    ],
    "over 256 steps": [
        ("lstm", lstm(steps=257)),
        ("ops.lstm_forward", layer(ones(257, 1, 1))),
        ("ops.lstm_backward", layer_backward(steps=257)),
    ],
    "does not suit the layers": [("lstm", lstm(state=[ones(2, 1, 1)] * 2))],
    "not those of one layer": [
        *(("ops.lstm_forward", each) for each in (layer(CELL[0]), layer(states=3), layer(biases=1))),
        ("ops.lstm_backward", layer_backward(weight=WEIGHT[None])),
        ("ops.lstm_backward", layer_backward(gates=ones(1, 4))),
        ("ops.lstm_backward", layer_backward(grads=2)),
    ],
    "do not suit the layer": [("ops.lstm_backward", layer_backward(cells=1))],
    "do not suit the input": [("lstm", lstm(dtype=F64))],
    "the tensor is not contiguous, is not of floats": [
        ("rand_like", sample(ones(2, 3).T)),
        ("uniform_", sample(INDEX)),
        ("uniform_", sample(EMPTY)),
        ("bernoulli", sample(ones(2, 3).T)),
    ],
    "the deviations differ in dtype": [("normal", sample(X, X.double()))],
    "not integers in order": [
        ("randint", sample(1 << 30, (2,))),
        ("randint", sample(0, (2,), (2,))),
        ("randint", sample(3, 5)),
    ],
    "the dtype is narrow": [("randperm", sample(3, dtype=torch.uint8))],
    "`p` is not below 1": [("functional.dropout", sample(X, 1.0)), ("functional.dropout", sample(X, inplace=True))],
    "not tensors of integers": [
        ("index_put", sample(X, [MASK], tensor(1.0), True)),
        ("index_put", sample(X, [], X, True)),
        ("index_put", sample(X, [INDEX, INDEX], X[0], True)),
    ],
    "the input has no dimensions": [("index_fill", sample(X[0], 0, INDEX[:1], 2.0))],
    "one int64 class": [
        ("aten.nll_loss_forward", sample(X, COUNT, None, 1, -100)),
        ("aten.nll_loss_forward", sample(X[:1], INDEX[:1], None, 1, -100)),
        ("aten.nll_loss_forward", sample(M[:2], INDEX.byte(), None, 1, -100)),
        ("aten.nll_loss_backward", nll_backward(grad=X[0].double())),
    ],
    "laid out as a recording's": [("aten.nll_loss_backward", nll_backward(total=X[:1]))],
    "operands differ in shape or dtype": [
        ("aten.native_layer_norm_backward", norm_backward(mean=ones(4))),
        ("aten.native_layer_norm_backward", norm_backward(grad=M.double())),
    ],
    "moments are not dense": [
        ("aten.native_layer_norm_backward", norm_backward(mean=torch.arange(6.0)[::2])),
        ("aten.native_layer_norm_backward", norm_backward(rstd=torch.arange(6.0)[::2])),
    ],
    "outside the range of the dtype": [("tensor", sample([300], dtype=torch.uint8))],
    "nested lists of either": [("tensor", sample([tensor(1.0)]))],
    "ragged": [("tensor", sample([[], [1.0]]))],
    "the arrays differ": [
        ("tensor", sample([np.ones(())] * 2)),
        ("tensor", sample([np.ones(2), np.ones(2, np.float32)])),
    ],
    "would be rounded": [("arange", sample(0, 1, 0.1)), ("arange", sample(0, 1, 0))],
    "bounds are not integers": [("arange", sample(0.5, 3, dtype=torch.int64))],
    "convolution is transposed": [
        ("aten.convolution", sample(IMAGE, FILTER, *CONVOLUTION, True, [0, 0], 1)),
        ("aten.convolution", sample(M, M, *CONVOLUTION, False, [0, 0], 1)),
        ("aten.convolution", sample(IMAGE, M, *CONVOLUTION, False, [0, 0], 1)),
        ("aten.convolution", sample(IMAGE.long(), FILTER.long(), *CONVOLUTION, False, [0, 0], 1)),
    ],
    "not of floats": [("aten.max_pool2d_with_indices", sample(IMAGE.long(), [2, 2]))],
    "no elements": [
        ("neg", sample(EMPTY)),
        ("zeros", sample(0)),
        ("diag", sample(M, 3)),
        ("aten._linalg_check_errors", sample(EMPTY.int(), "linalg.inv", is_matrix=False)),
        ("cat", sample([X, EMPTY])),
        ("zero_", sample(EMPTY)),
        ("setitem", sample(X, INDEX[:0], 1)),
        ("rl.draw_rows", sample([X], tensor(2), 0, False, None)),
        ("rl.blend_", sample([X, EMPTY], [X, EMPTY], 0.5)),
        ("rl.blend_", sample([], [], 0.5)),
    ],
    "depends on the values": [("functional.one_hot", sample(INDEX))],
    "not indexed are not one run": [("index_select", sample(CUBE.transpose(1, 2), 0, INDEX))],
    "result's shape and dtype": [("sum", sample(M, 0, out=ones(3, dtype=F64)))],
    "the result requires grad": [("ones", sample(3, out=X, requires_grad=True))],
    "not floats of one shape": [
        ("functional.mse_loss", sample(X, X.double())),
        ("functional.mse_loss", sample(INDEX, INDEX)),
    ],
    "a value of another dtype": [("fill_", sample(INDEX, tensor(0.5))), ("masked_fill", sample(X, MASK, tensor(2)))],
    "not just one element": [("item", sample(X))],
    "depends on the shift": [("roll", sample(ones(2, 2, 2, 2).contiguous(memory_format=torch.channels_last), 1, 1))],
    "not vectors or matrices": [
        ("matmul", sample(X[0], X)),
        ("matmul", sample(X, X[0])),
        ("matmul", sample(X, X.double())),
    ],
    "weight is not a matrix": [("functional.linear", sample(X, X)), ("functional.linear", sample(X, M, X[:1]))],
    "no dimension is reduced": [("any", sample(M, ()))],
    "no degrees of freedom": [("var", sample(X[:1]))],
    "read-only": [("tensor", sample(read_only(np.ones(2))))],
    "is of a kind": [("norm", sample(M, (1,)))],
    "weights are not contiguous": [("multinomial", sample(ones(6)[::2], 1)), ("multinomial", sample(X, 2))],
    "not of bools": [("where", sample(MASK.byte(), X, X))],
    "range of bool": [("masked_fill", sample(MASK, MASK, 0.5))],
    "mask does not cover": [
        ("getitem", sample(X, MASK[:2])),
        ("setitem", sample(M.T, M > 0, 1)),
        ("getitem", sample(ones(3, 0), MASK)),
    ],
    "does not broadcast": [("setitem", sample(M, 0, M)), ("setitem", sample(M, 0, X[:2]))],
    "shapes do not broadcast": [("index_put", sample(M, [INDEX, tensor([0, 1, 2])], X, True))],
    "after the slice": [("setitem", sample(CUBE.transpose(1, 2), slice(1, 2), 0))],
    "too many indices": [("setitem", sample(X, (0, 0), 1))],
    "comes with another": [("setitem", sample(M, (slice(1), slice(1)), 0))],
    "tensor is not contiguous": [("getitem", sample(M.T, MASK))],
    "is a view": [("getitem", sample(M, 0))],
    "not one element": [("setitem", sample(X, MASK, ones(2, dtype=F64))), ("setitem", sample(M, MASK, ones(1, 1)))],
    "not of the tensor's dtype": [("setitem", sample(X, INDEX, ones(2, dtype=F64)))],
    "which of two repeats": [("setitem", sample(X, INDEX.repeat(2, 1).T, ones(2, 2)))],
    "outside the range of float32": [("optim.adam_", adam(lr=1e40)), ("norm", sample(X, 1e40))],
    "changes the gradient too": [
        ("optim.sgd_", sample([(ones(3), ones(3), ones(3))], 0.1, 0.9, 0, None, True, False, True, None))
    ],
    "several elements": [("optim.adam_", adam(eps=X))],
    "differs from its parameter": [
        ("optim.sgd_", sample([(INDEX, INDEX)], 1, 0, 0, None, False, False, None, None)),
        ("optim.adam_", adam(ones(3), X[:1], tensor(1.0), ones(3), ones(3))),
    ],
    "not laid out like its parameter": [
        ("optim.adam_", adam(ones(3, 3), M, tensor(1.0), ones(3, 3).T, ones(3, 3))),
        ("optim.adam_", adam(ones(3), X, ones(2), ones(3), ones(3))),
    ],
    "not floats of one dtype": [
        ("optim.clip_values_", sample([X, X.double()], 0.5, None)),
        ("optim.clip_values_", sample([INDEX], 1, None)),
    ],
    "order of the norm": [("optim.clip_norm_", sample([X], 1.0, 3.0, False, None))],
    "has gaps": [("rl.blend_", sample([ones(6)[::2]], [X], 0.5))],
    "shapes differ": [("rl.blend_", sample([X], [ones(2)], 0.5)), ("rl.td_targets", sample(X, M, X, gamma=0.5))],
    "differ in length": [("rl.blend_", sample([X], [X, X], 0.5))],
    "values are not floats": [
        ("rl.normalize_advantages", sample(INDEX)),
        ("rl.categorical_entropy", sample(INDEX)),
        ("rl.normal_entropy", sample(INDEX, 1.0)),
    ],
    "not in its usual form": [
        ("rl.update_moments_", moments(zeros(3))),
        ("rl.update_moments_", sample(zeros(3, dtype=F64), ones(3, dtype=F64), COUNT.int(), X, None)),
        ("rl.standardize", sample(X, X, X, 1e-8, 1.0)),
        ("rl.rank_", ranking(greatest=torch.float32)),
        ("rl.rank_", sample(ones(8), *ranking().args[1:])),
        *(("rl.track_episodes_", episodes(index)) for index in (2, 3, 4)),
        ("rl.draw_rows", sample([X], tensor(2).int(), 1, False, None)),
        ("rl.append_", sample([X], COUNT.int(), [1.0], None, True)),
        ("rl.append_ranked_", sample([X], COUNT, ones(8, dtype=F64), ones(()), [1.0], None)),
        *(
            ("rl.scale_rewards_", sample(*state, COUNT, X, MASK, None, None, 0.9, 1e-8, 1.0))
            for state in [
                (X, tensor(0, dtype=F64), tensor(1, dtype=F64)),
                (X.double(), zeros(1, dtype=F64), ones(1, dtype=F64)),
            ]
        ),
    ],
    "a leaf for each row": [
        ("rl.rank_", ranking(leaves=3)),
        ("rl.draw_ranked", sample([X], ones(4, dtype=F64), 1, 0.5, False, None)),
    ],
    "fields are not dense": [("rl.take_rows", sample([], INDEX, False)), ("rl.take_rows", sample([M.T], INDEX, False))],
}

NAN, LARGE = tensor([math.nan, 1, 1]), tensor([1e30, 0, 0])
# `remove_guards` sees a guard only while a plan is made, so the cases of two guards should differ in signature.
OF_VALUES = [
    ("floor_divide", sample(INDEX, INDEX)),
    ("gather", sample(X, 0, INDEX + 2)),
    ("setitem", sample(X, 3, 0)),
    ("setitem", sample(X, MASK, ones(3))),
    ("setitem", sample(X, slice(0, 3), ones(2))),
    ("functional.one_hot", sample(INDEX, 1)),
    ("to", sample(LARGE, torch.int32)),
    ("copy_", sample(X.int(), LARGE)),
    ("sum", sample(LARGE, dtype=torch.int32)),
    ("setitem", sample(M.int(), 0, LARGE)),
    ("setitem", sample(M.int(), slice(0, 1), LARGE)),
    ("functional.huber_loss", sample(X, X, delta=0.0)),
    ("multinomial", sample(tensor([2.0, -1]), 1)),
    ("multinomial", sample(zeros(3), 1)),
    ("addmm", sample(M, M, M, alpha=0)),
    ("var", sample(NAN)),
    ("index_add", sample(X, 0, INDEX + 2, ones(2))),
    ("index_copy", sample(X, 0, INDEX - 1, ones(2))),
    ("index_fill", sample(X, 0, INDEX - 1, 2.0)),
    ("index_put", sample(X, [INDEX + 2], ones(2), True)),
    ("aten.nll_loss_forward", sample(M[:2], INDEX + 2, None, 1, -100)),
    ("aten.nll_loss_backward", nll_backward(target=INDEX + 2)),
    ("aten.native_layer_norm", sample(NAN, [3], None, None, 1e-5)),
    ("aten.native_layer_norm", sample(torch.tensor([[1e20, 0, 0]] * 2), [3], None, None, 1e-5)),
    ("aten.native_layer_norm_backward", norm_backward(grad=M * math.inf)),
    (f"{FLASH}_backward", flash_backward(HEADS * math.inf)),
    ("aten._linalg_check_errors", sample(tensor(1).int(), "linalg.inv", is_matrix=True)),
    ("aten.linalg_lu_solve", sample(M, tensor([1, 2, 4]).int(), M)),
    (ATTENTION, sample(M, M, M, zeros(3, 3, dtype=torch.bool))),
    ("sort", sample(ones(600))),
    ("sort", sample(ones(20))),
    ("topk", sample(ones(20), 2)),
    ("optim.adam_", adam(beta=1.0)),
    ("optim.adam_", adam(ones(2), ones(2), tensor(-1.0), ones(2), ones(2))),
    ("optim.clip_norm_", sample([NAN], 1.0, 2.0, True, None)),
    ("rl.update_moments_", moments(zeros(3, dtype=F64), NAN)),
    ("rl.update_moments_", moments(tensor([math.inf], dtype=F64), X[:1])),
    ("rl.append_", sample([INDEX], COUNT, [0.5], None, True)),
    ("rl.take_rows", sample([X], INDEX + 2, False)),
    ("rl.rank_", ranking(priority=-1.0)),
    ("rl.rank_", ranking(leaves=2, filled=1)),
    ("rl.draw_ranked", sample([X], zeros(8, dtype=F64), 1, 0.5, False, None)),
    ("rl.td_targets", sample(X, X, MASK, gamma=1.5)),
    ("rl.normalize_advantages", sample(X, epsilon=0.0)),
    ("rl.normal_entropy", sample(NAN, X)),
    ("rl.normal_entropy", sample(X, -X)),
    ("rl.normal_log_prob", sample(X, X, NAN)),
    ("rl.tanh_normal_log_prob", sample(X, X, 2 * X)),
    ("rl.categorical_entropy", sample(NAN)),
    ("rl.categorical_log_prob", sample(X, tensor(3))),
    ("rl.categorical_log_prob", sample(X, tensor(0.5))),
    ("rl.epsilon_greedy", sample(NAN, 0.1)),
]
CASES = [(words, *case) for words, cases in OF_FORM.items() for case in cases]
CASES += [("a value is one that torch must handle", *case) for case in OF_VALUES]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("words", "name", "call"), CASES)
def test_the_reason_is_its_own_and_the_outcome_is_torchs(words, name, call):
    assert words in smallops.explain(FUNCTIONS[name], *call.args, **call.kwargs).reason
    check(FUNCTIONS[name], *call.args, **call.kwargs, route="torch")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("data", "dtype"), [([[], [np.ones(2)]], None), ([np.array([2**60 + 2**36 + 1])], torch.float32)]
)
def test_lists_of_arrays_that_are_ragged_or_cast(data, dtype):
    torch.tensor([np.ones(2)] * 2)  # torch warns once in a process, which would be a reason too
    assert "ragged, or the elements are cast" in smallops.explain(smallops.tensor, data, dtype=dtype).reason
    check(smallops.tensor, data, dtype=dtype, route="torch")


@pytest.mark.parametrize(
    ("words", "name", "call", "result"),
    [
        ("the mask has another", ATTENTION, sample(M, M, M, ones(2, 3)), M),
        ("not laid out as a recording's", "aten.nll_loss_backward", nll_backward(), ones(3, 2).T),
        ("not laid out as a recording's", "aten.nll_loss_backward", nll_backward(grad=ones(1, 1)), M[:2]),
        ("the source has others", "index_copy", sample(M, 0, INDEX, ones(6)), M),
        ("more dimensions than the elements", "index_put", sample(X, [INDEX], ones(1, 2), True), X),
    ],
)
def test_a_call_for_which_another_release_of_torch_might_give_such_a_result(words, name, call, result):
    function = OpFunction(dataclasses.replace(OPS[name], reference=lambda *_, **__: result.clone()))
    assert words in smallops.explain(function, *call.args, **call.kwargs).reason


def test_work_that_would_hold_the_gil_for_long():
    rewards = ones(10_000)
    assert "hold the GIL" in smallops.explain(smallops.rl.n_step_returns, *[rewards] * 3, gamma=0.9, n=10_000).reason


@pytest.mark.parametrize("bounds", [[3.0, 1, 2], [1, math.nan, 2]])
def test_bounds_that_are_out_of_order_are_bisected(bounds):
    check(smallops.searchsorted, tensor(bounds), torch.arange(5.0) + 0.5)
