"""Compares the gradient of each of torch's ops, by way of smallops and in eager torch, at awkward values.

    python -m tests.fuzz.formulas SAMPLES_OF_EACH_OP [NAME ...]

The calls are torch's own OpInfo samples, filled with ties, zeros, infinities and NaN. Each goes through a fused node, a
backward pass within a fused function, and a backward plan. It prints the listed classes of node that it never met.
"""

import collections
import itertools
import math
import random
import sys
import warnings

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

import smallops
from smallops.autograd import cpp, formulas
from tests.patching.support import impatient

ROUND = [-1.0, -0.5, 0.0, 0.0, 0.5, 1.0, 1.0, 2.0]
EXTREME = [math.inf, -math.inf, math.nan]
# What replaces the inputs' values and the gradient's, and in what share of places.
FILLINGS = [((), (), 0), (ROUND, ROUND, 1), (ROUND, EXTREME, 0.4), (EXTREME, ROUND, 0.3), (ROUND + EXTREME,) * 2 + (1,)]
MAX_NUMEL = 400
# torch itself may crash or hang on such inputs.
ONLY_VALID = ("linalg.", "svd", "lu", "cholesky", "pinverse", "logdet", "matrix_exp", "triangular_solve", "qr", "pca")
ONLY_VALID += ("nn.functional.grid_sample", "grid_sampler", "nn.functional.fractional")

# The ops whose formulas ask about modes, and those whose gradients have kernels or decompositions of smallops' own.
_COMMON = """
max min median nanmedian amax clamp atan2 masked_fill gather index_select __getitem__ take trace cummax linalg.det
linalg.solve prod cumprod aminmax tanh sigmoid softmax log_softmax diagonal select narrow abs sqrt pow
"""
_FUNCTIONAL = """
binary_cross_entropy binary_cross_entropy_with_logits cross_entropy embedding hardtanh huber_loss layer_norm leaky_relu
linear mse_loss relu silu smooth_l1_loss softplus
"""
COMMON = [*_COMMON.split(), *(f"nn.functional.{name}" for name in _FUNCTIONAL.split())]
# The classes of node that those samples do not reach.
OTHERS = {
    "aliases": lambda x, y: (torch.ops.aten.alias(x), *y.unsafe_split_with_sizes([1, 3])),
    "dropout": lambda x, y: torch.native_dropout(x, 0.5, True)[0] * y,
    "draws": lambda x, y: (x * 1).normal_() * y + (x * 1).uniform_() + (y * 1).bernoulli_(0.5),
    "flash attention": lambda x, y: functional.scaled_dot_product_attention(*(t[None, None] for t in (x, y, x))),
    "rrelu": lambda x, y: functional.rrelu(x, training=True) * y,
    "gamma": lambda x, y: torch._standard_gamma(x.nan_to_num(1, 1, 1).abs() + 1) * y,
    "padding": lambda x, y: (functional.pad(x, (1, 2), "reflect"), functional.pad(y, (1, 2), "replicate")),
    "scatters": lambda x, y: torch.slice_scatter(x, y[:2], 0, 1, 3),
    "weight norm": lambda x, y: torch._weight_norm(x, y[:, :1].clone()),
    "a slope at a tie": lambda x, y: (x.max().sqrt(), y.min().sqrt(), x.median().sqrt(), y.nanmedian().sqrt()),
    "a write to a view": lambda x, y: (x * 1)[0].mul_(y[1]).tanh_() * 1,
}


def filled(tensor, values, share, chance):
    flat = [chance.choice(values) if values and chance.random() < share else each for each in tensor.flatten().tolist()]
    return torch.tensor(flat, dtype=tensor.dtype).view(tensor.shape)


def nodes_from(tensors):
    found = [each.grad_fn for each in tensors if each is not None and each.grad_fn]
    for node in found:  # it grows meanwhile
        found += (each for each, _ in cpp.edges_of(node) if each and each not in found)
    return {formulas.op_of(type(each)) for each in found} - {""}


class Case:
    """One sample of an op, as a function of the tensors that need grad."""

    def __init__(self, name, op, /, *args, **kwargs):
        self.name, self._op, self._given = name, op, (args, kwargs)
        self.tensors = [each for each in tree_leaves(self._given) if torch.is_tensor(each) and each.requires_grad]

    def forward(self, *tensors):
        rest = iter(tensors)
        args, kwargs = tree_map_only(torch.Tensor, lambda t: next(rest) if t.requires_grad else t, self._given)
        results = tree_leaves(self._op(*args, **kwargs))
        return [each * 1 for each in results if torch.is_tensor(each) and each.requires_grad]


def pulled_back(forward, tensors, gradients):
    """The loss has no kink, and passes each gradient on unchanged."""
    sum((result * gradient).sum() for result, gradient in zip(forward(*tensors), gradients, strict=True)).backward()
    return [each.grad for each in tensors]


def twice(forward, tensors, gradients, met=None):
    results = forward(*tensors)
    slopes = torch.autograd.grad(results, tensors, gradients, create_graph=True, allow_unused=True)
    if met is not None:
        met |= nodes_from(slopes)
    slopes = [each for each in slopes if each is not None and each.requires_grad]
    found = torch.autograd.grad([each.sum() for each in slopes], [*tensors, *gradients], allow_unused=True)
    # Many terms cancel, so rounding decides whether an infinity is multiplied by zero.
    return [None if each is None else each.nan_to_num(math.inf, math.inf, math.inf) for each in found]


def compare(case, seed):
    """Return the classes of node that were in plans, and raise `AssertionError` if any gives other gradients."""
    chance, calls = random.Random(seed), []
    with torch.no_grad():
        bases = [each.clone() for each in case.tensors]
    results = case.forward(*case.tensors)
    for of_inputs, of_gradients, share in FILLINGS[:1] * 2 + FILLINGS:
        inputs = [filled(each, () if case.name.startswith(ONLY_VALID) else of_inputs, share, chance) for each in bases]
        calls.append((inputs, [filled(torch.ones_like(each) / 2, of_gradients, share, chance) for each in results]))

    def outcomes(step):
        found = []
        for inputs, gradients in calls:
            torch.manual_seed(0)
            try:
                found.append(step(*([each.clone().requires_grad_() for each in its] for its in (inputs, gradients))))
            except (RuntimeError, ValueError, IndexError):
                found.append(None)
        return found

    def check(way, step, expected, name):
        with smallops.profile() as profile:
            found = outcomes(step)
        for call, ours, theirs in zip(calls, found, expected, strict=True):
            torch.testing.assert_close(
                ours, theirs, equal_nan=True, rtol=1e-6, atol=1e-7, msg=f"{case.name}, {way}, at {call}: {{}}".format
            )
        return any(
            each.endswith(name) and "plan" in reason and route == "numba" for each, route, reason in profile.calls
        )

    def plain(inputs, gradients, forward=case.forward):
        return pulled_back(forward, inputs, [each.detach() for each in gradients])

    def second(inputs, gradients):
        return twice(case.forward, inputs, gradients)

    expected, fused, met = outcomes(plain), smallops.fuse(case.forward), set()
    is_planned = check("fused", lambda *args: plain(*args, forward=fused), expected, ".backward")
    is_planned |= check("within a step", smallops.fuse(plain), expected, "fuse(plain)")
    with impatient(record=False):
        check("by backward plans", plain, expected, "backward")
    of_second = outcomes(lambda *args: twice(case.forward, *args, met))
    check("twice", lambda *args: twice(fused, *args), of_second, "")
    is_planned_twice = check("twice within a step", smallops.fuse(second), of_second, "fuse(second)")
    return (nodes_from(results) if is_planned else set()) | (met if is_planned_twice else set())


def cases(count, names=()):
    from torch.testing._internal.common_methods_invocations import op_db

    for name, formula in OTHERS.items():
        if not names or name in names:
            torch.manual_seed(0)
            yield Case(name, formula, *(torch.rand(4, 4, dtype=torch.float64).add(0.5).requires_grad_() for _ in "xy"))
    for info in op_db:
        if info.supports_autograd and torch.float64 in info.supported_backward_dtypes("cpu"):
            if names and info.name not in names:
                continue
            torch.manual_seed(0)
            samples = (
                Case(info.name, info.op, each.input, *each.args, **each.kwargs)
                for each in info.sample_inputs("cpu", torch.float64, requires_grad=True)
            )
            small = [
                each
                for each in itertools.islice(samples, 100)
                if each.tensors and all(t.layout is torch.strided and 1 < t.numel() <= MAX_NUMEL for t in each.tensors)
            ]
            yield from random.Random(info.name).sample(small, min(count, len(small)))


def fuzz(count, names=()):
    """Return how many samples of each class of node agreed with torch, and the failures."""
    counts, failures = collections.Counter(), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for seed, case in enumerate(cases(count, names)):
            try:
                results = case.forward(*case.tensors)
            except (RuntimeError, NotImplementedError):
                continue
            if results and all(each.dtype is torch.float64 and each.layout is torch.strided for each in results):
                try:
                    counts.update(compare(case, seed))
                except AssertionError as error:
                    failures.append(str(error))
    return counts, failures


if __name__ == "__main__":
    torch.set_num_threads(1)
    counts, failures = fuzz(int(sys.argv[1]), sys.argv[2:])
    print(*failures, sep="\n\n")
    print(f"{len(failures)} failures. Never met:", *sorted(formulas.RECORDABLE - counts.keys()))
