"""Fused code does what the same code does as written."""

import collections
import copy
import math
import pickle
import threading

import pytest
import torch
from torch import distributions, nn, tensor
from torch.nn import functional
from torch.testing import assert_close

import smallops
from smallops import rl
from tests.fusion.support import CLOSE, check, pair, recordings, replayed, settle
from tests.support import NATIVE_DRAWS, jit

Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture(autouse=True)
def _no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def in_place_on_views(x):
    y = x * 2
    y[0] += 1
    y[:, 1:3].sigmoid_()
    y.t()[0] = 5.0
    x.mul_(y)
    x[1].zero_()
    return y


def a_loop(x):
    total = torch.zeros(4)
    for place, row in enumerate(x):
        total = total * 0.5 + row * place
    return total


def constants(x):
    steps = tensor([1.0, 2, 3, 4])
    steps += x[0]
    return steps, x[[2, 0]], torch.arange(4) * x, x.new_ones(2), torch.where(x > 0, 1.0, -1.0)


PROGRAMS = {
    "operators": lambda x: (2 * x - x / 3) ** 2 @ x.T + (1 - x[:, :3]).abs().sqrt(),
    "reductions": lambda x: (x.sum(), x.mean(0), x.max(1), x.argmin(), x.std(1, keepdim=True), x.norm(), x.topk(2)),
    "casts": lambda x: (x.double() + x.long(), (x > 0).float(), x.to(torch.int32) % 3),
    "joins": lambda x: torch.cat([x, torch.stack(x.unbind()[::-1]), x.roll(1)], 1),
    "activations": lambda x: [f(x) for f in (functional.gelu, functional.silu, functional.elu, functional.relu6)],
    "losses": lambda x: [
        f(x, x.flip(0)) for f in (functional.mse_loss, functional.huber_loss, functional.smooth_l1_loss)
    ],
    "indexing": lambda x: (x[x.argmax(0) % 3], x.gather(1, x.argsort(1)), functional.one_hot(x.argmax(1), 4)),
    "in place on views": in_place_on_views,
    "a loop": a_loop,
    "constants": constants,
    "its argument": lambda x: (x, x.add_(1), x.detach(), x[1:, ::2], x.view(-1)),
    "views of one result": lambda x: ((y := x + 1), y.T, y[0], y, y[:1].expand(2, 4)),
    "a reshaped result": lambda x: ((x + 1).view(2, 6).T, (x + 2)[1], (x + 3)[:, 1], (x + 4).sum(1).squeeze()),
    "containers": lambda x: {
        "a": [x + 1, (None, 2.5, "text")],
        "b": Pair(x * 2, x.shape),
        3: collections.OrderedDict(c=-x),
    },
    "nothing": lambda x: None,
    "inference mode inside": torch.inference_mode()(lambda x: (functional.linear(x, x).softmax(1), x[0] * 2)),
    "foreach": lambda x: torch._foreach_lerp_([x[0], x[1]], torch._foreach_mul([x[2], x[2]], 2), 0.25) and None,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    check(PROGRAMS[name], random(3, 4))


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "foreach"])
def test_programs_in_inference_mode(name):
    with torch.inference_mode():
        check(PROGRAMS[name], random(3, 4))


def test_unknown_and_large_ops_are_torch_steps():
    def program(x, large):
        y = torch.linalg.solve(x @ x.T + torch.eye(3), x + 1).T.cosh()
        y[0] += 1
        return y.tanh(), (large * 2 + x[0, 0])[5:9] + 1, (x.half() * 2).float().neg(), x.cummax(0)

    ops = {"cosh", "mul", "add", "_to_copy", "cummax"}
    check(program, random(3, 4), random(1_100_000), in_torch=ops)


def with_statistics(module):
    module(random(4, 3, 5, 5) * 2 + 1)
    return module.eval()


@pytest.mark.parametrize(
    ("make", "shape", "in_torch"),
    [
        (lambda: nn.Conv1d(3, 4, 3, stride=2, padding=1), (2, 3, 9), ()),
        (lambda: nn.Conv2d(4, 6, (3, 2), padding=(2, 1), dilation=2, groups=2, bias=False), (1, 4, 7, 6), ()),
        (lambda: nn.Conv2d(2, 3, 1), (2, 5, 5), ()),
        (lambda: nn.ConvTranspose2d(2, 3, 2), (1, 2, 4, 4), ["convolution"]),
        (lambda: nn.Sequential(nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1, ceil_mode=True)), (2, 3, 13, 12), ()),
        (lambda: nn.Sequential(nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.AdaptiveAvgPool2d(1)), (3, 8, 7), ()),
        (lambda: nn.Sequential(nn.MaxPool1d(2), nn.AvgPool1d(2, 1, 1)), (2, 3, 9), ()),
        (lambda: with_statistics(nn.BatchNorm2d(3)), (2, 3, 4, 4), ()),
        (
            lambda: nn.Sequential(nn.LayerNorm(5), nn.LeakyReLU(inplace=True), nn.Softplus(), nn.LogSoftmax(0)),
            (2, 5),
            (),
        ),
        (lambda: nn.LSTMCell(5, 8), (2, 5), ()),
        (lambda: nn.GRUCell(5, 8), (1, 5), ()),
        (lambda: nn.GRU(5, 8, 2), (4, 2, 5), ()),
        (lambda: nn.Dropout(0.3), (40,), [] if NATIVE_DRAWS else ["bernoulli_"]),
    ],
)
def test_modules(make, shape, in_torch):
    check(make(), random(*shape), in_torch=in_torch)


@pytest.mark.parametrize("make", [lambda: nn.LSTM(4, 6), lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0).eval()])
def test_modules_that_are_partly_torchs(make):
    module, x = make(), random(3, 2, 4)
    fused = smallops.fuse(module, strict=True)
    settle(fused, x)
    with replayed():
        assert_close(fused(x + 1), module(x + 1), **CLOSE)


def test_batch_norm_in_training_updates_its_statistics_once_a_call():
    ours, theirs = pair(nn.BatchNorm1d(4))
    fused = smallops.fuse(ours, strict=True)
    smallops.explain(fused, random(3, 4))
    for scale in (1, 2, 3):
        assert_close(fused(random(3, 4) * scale), theirs(random(3, 4) * scale))
        assert_close(ours.state_dict(), theirs.state_dict())


def test_distributions_draw_what_they_would():
    def program(x):
        kinds = distributions.Categorical(logits=x), distributions.Normal(x, x.exp()), distributions.Normal(x, 0.5)
        return [(draw := kind.sample(), kind.log_prob(draw), kind.entropy()) for kind in kinds], torch.rand(2)

    check(program, random(3, 4))


def test_validation_raises_without_repeating_what_was_done():
    calls = torch.zeros(())

    @smallops.fuse(strict=True)
    def program(logits, action):
        kind = distributions.Categorical(logits=logits)
        calls.add_(1)
        return kind.log_prob(action)

    for _ in range(2):
        program(random(4), tensor(3))
    with pytest.raises(ValueError, match="logits"):
        program(torch.full((4,), math.nan), tensor(3))
    assert calls == 2
    with pytest.raises(ValueError, match="support"):
        program(random(4), tensor(4))
    assert calls == 3


def test_an_op_that_declines_is_left_to_torch_in_mid_plan():
    def program(x, index):
        x.add_(1)
        order = (x * 2).sort().indices
        return (x + 1)[index] + order

    fused = check(program, tensor([3.0, 1, 2]), tensor([0]))
    for _ in range(2):
        ours, theirs = pair(torch.ones(3))  # ties
        assert_close(fused(ours, tensor([1])), program(theirs, tensor([1])))
        with pytest.raises(IndexError):
            fused(ours, tensor([3]))
        assert ours.tolist() == [3, 3, 3]


def test_an_op_that_writes_and_declines_is_left_to_torch_in_mid_plan():
    fused, out = smallops.fuse(lambda x: torch.var(x.add_(1), 0, out=out), strict=True), torch.zeros(2)
    fused(random(3, 2))
    assert fused(tensor([[math.inf, 1], [0, 1], [0, 1]])) is out
    assert_close(out, tensor([math.nan, 0]), equal_nan=True)


def test_results_of_an_inner_inference_mode():
    def program(x, out):
        with torch.inference_mode():
            torch.var(x, 0, out=out)  # a write that torch counts only in the ops that this one calls
            y = x + 1
        return y, y[0]

    check(program, random(3, 4), random(4))


def test_smallops_own_functions_take_part():
    def make():
        statistics, buffer = rl.RunningMeanStd(4), rl.ReplayBuffer(8, {"x": ((4,), torch.float32)})
        inner, generator = smallops.fuse(lambda x: smallops.mul(x, 3)), torch.Generator().manual_seed(1)

        def program(x, gamma):
            statistics.update(x)
            buffer.add(statistics.normalize(x))
            advantages, _ = rl.gae(x, inner(x), buffer.sample(3)["x"], x > 1, gamma=gamma, lam=0.5)
            return rl.sample_categorical(advantages, generator=generator), statistics.mean.clone()

        return program

    fused, plain = smallops.fuse(make(), strict=True), make()
    with recordings() as made:
        for step in range(6):
            args = random(3, 4) + step, 0.9 - step / 10
            assert_close(observed(fused, *args), observed(plain, *args), **CLOSE)
    assert len(made) <= 5  # the outer function for its first number, and then each function twice
    with pytest.raises(ValueError, match="gamma"):
        fused(random(3, 4), 1.5)


def observed(function, *args):
    torch.manual_seed(0)
    return function(*args)


def test_nested_arguments_and_keywords():
    def program(batch, pair, *, scale=None, mode="sum", **more):
        total = batch["x"] + batch["ys"][1] * pair.second + sum(more.values())
        return getattr(total if scale is None else total * scale, mode)()

    x = random(3)
    fused = check(program, {"x": x, "ys": [x + 1, x + 2]}, Pair(None, 2), mode="mean", extra=x + 3)
    for kwargs in ({}, {"mode": "".join(["m", "ean"])}, {"scale": 2.0}, {"scale": x}, {"other": 2.0}, {"mode": "max"}):
        for batch in ({"x": x, "ys": [x, -x]}, {"ys": [x, x], "x": -x}, {"ys": (x, x * 2), "x": x}):
            args = batch, Pair(x, 3)
            assert_close(smallops.fuse(program)(*args, **kwargs), program(*args, **kwargs))
        for _ in range(2):
            assert_close(fused(*args, **kwargs), program(*args, **kwargs))
        with replayed():
            assert_close(fused(*args, **kwargs), program(*args, **kwargs))


def test_results_are_never_overwritten():
    fused = smallops.fuse(lambda x: (x + 1, (x * 2).view(-1)[1:]))
    results = [fused(torch.full((2, 2), float(n))) for n in range(50)]
    assert [(a[0, 0].item(), b[0].item()) for a, b in results] == [(n + 1, 2 * n) for n in range(50)]


class Scaler(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    @smallops.fuse(strict=True)
    def forward(self, x):
        return x * self.factor


def test_methods_pickling_and_attributes():
    assert [Scaler(factor)(torch.ones(1)).item() for factor in (2, 3)] == [2, 3]
    assert pickle.loads(pickle.dumps(Scaler.forward)) is Scaler.forward
    fused = smallops.fuse(nn.Linear(2, 2))
    expected = fused(torch.ones(2))
    for other in (pickle.loads(pickle.dumps(fused)), copy.deepcopy(fused)):
        assert other(torch.ones(2)).equal(expected)
        assert other.weight is not fused.weight
    assert torch.compile(fused, backend="eager", fullgraph=True)(torch.ones(2)).allclose(expected)
    assert jit().trace(lambda x: Scaler(2)(x), torch.ones(2))(torch.zeros(2)).tolist() == [0, 0]
    with pytest.raises(TypeError, match="function must be callable"):
        smallops.fuse(3)


def test_threads_share_a_recording():
    fused, wrong = smallops.fuse(lambda x: ((x + 1).cosh() * x + torch.rand(1) * 0).sum(0)), []

    def work(value):
        x = torch.full((50, 60), value)
        wrong.extend(value for _ in range(200) if not fused(x).allclose(((x + 1).cosh() * x).sum(0)))

    threads = [threading.Thread(target=work, args=(n / 4,)) for n in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


@pytest.mark.native
def test_explain_lists_the_steps_and_changes_nothing():
    counter, x = torch.zeros(()), torch.ones(3)
    fused = smallops.fuse(lambda x: (x.add_(counter.add_(1)).cosh(), rl.sample_normal(x, 1.0)))
    before = torch.get_rng_state()
    for _ in range(2):
        decision = smallops.explain(fused, x)
        assert (counter, x.tolist(), x._version, torch.get_rng_state().equal(before)) == (0, [1, 1, 1], 0, True)
    assert [step[:2] for step in decision.steps] == [
        ("add_", "numba"),
        ("add_", "numba"),
        ("cosh", "torch"),
        ("rl.sample_normal", "numba"),
    ]
    assert str(decision).splitlines()[1] == "  torch makes 1 x cosh: there is no kernel for it"
    assert "torch  cosh: there is no kernel" in str(decision)
    refused = smallops.explain(smallops.fuse(lambda x: x.zero_().unique()), x)
    assert (refused.route, x.tolist()) == ("torch", [1, 1, 1])
    assert "depends on values" in refused.reason


@pytest.mark.parametrize(
    ("program", "error"),
    [
        (torch.linalg.cholesky, torch.linalg.LinAlgError),
        (lambda x: torch.linalg.solve(x, torch.ones(2)), torch.linalg.LinAlgError),
        (lambda x: torch._assert_async(x.sum() > 0), RuntimeError),
    ],
)
def test_an_op_that_only_checks_is_replayed(program, error):
    fused = smallops.fuse(program, strict=True)
    settle(fused, torch.eye(2))
    with replayed():
        fused(torch.eye(2))
    with pytest.raises(error):
        fused(torch.zeros(2, 2))


def test_results_that_are_alike_are_still_two_objects():
    def program(x):
        y = x + 1
        return y, y, y.detach(), y[:], x[:], x.detach()

    fused, x = smallops.fuse(program, strict=True), torch.ones(2)
    for _ in range(3):
        first, again, *others = fused(x)
        assert first is again
        assert len({id(each) for each in (x, first, *others)}) == 6
        assert [each.data_ptr() for each in others] == [first.data_ptr()] * 2 + [x.data_ptr()] * 2


class Frozen(nn.Sequential):
    def train(self, mode=True):
        self.asked = mode
        return super().train(mode)


def test_a_fused_module_is_a_module():
    inner = Frozen(nn.Linear(2, 2), nn.Dropout(1.0))
    fused = smallops.fuse(inner, strict=True)
    parent, plain = nn.Sequential(fused, nn.Tanh()), nn.Sequential(inner, nn.Tanh())
    assert parent.state_dict().keys() == plain.state_dict().keys()
    assert list(map(id, parent.parameters())) == list(map(id, plain.parameters()))
    assert parent.eval() is parent
    assert (fused.training, inner.asked, inner[1].training) == (False, False, False)
    assert fused.double().requires_grad_(False) is fused
    parent.load_state_dict({"0.0.weight": torch.eye(2), "0.0.bias": torch.ones(2)})
    x = torch.ones(2).double()
    assert_close(settle(parent, x), (x + 1).tanh())
    with replayed():
        fused(x)
    assert_close(smallops.fuse(parent, strict=True)(x), plain(x))
    assert_close(copy.deepcopy(parent)(x), plain(x))
    assert_close(torch.compile(parent, backend="eager", fullgraph=True)(x), plain(x))
    assert_close(jit().trace(parent, x)(x * 2), plain(x * 2))


def test_setting_an_attribute_of_a_fused_module():
    fused = smallops.fuse(nn.LeakyReLU(0.25))
    assert fused(-torch.ones(1)) == -0.25
    fused.negative_slope = 0.5
    assert fused(-torch.ones(1)) == -0.5
    del fused.negative_slope
    assert not hasattr(fused.__wrapped__, "negative_slope")


@pytest.mark.parametrize(
    "program",
    [
        lambda x: torch._foreach_maximum([x], 0.5),
        lambda x: torch._foreach_minimum([x, -x], [0.5, 0]),
        lambda x: torch._foreach_maximum([x], [-x]),
        lambda x: torch._foreach_norm([x], 2, torch.float64),
    ],
)
def test_foreach_ops_whose_arguments_differ_from_the_single_ops(program):
    fused, x = smallops.fuse(program, strict=True), torch.linspace(-1, 1, 5)
    settle(fused, x)
    with replayed():
        assert_close(fused(x), program(x))


def test_a_foreach_op_with_a_tensor_of_numbers():
    check(lambda x, n: torch._foreach_addcmul([x], [x], [x], n), random(3), random(1), in_torch=["_foreach_addcmul"])


def test_a_multivariate_normal():
    def program(mean, covariance):
        policy = torch.distributions.MultivariateNormal(mean, covariance)
        return policy.log_prob(policy.sample())

    fused, args = smallops.fuse(program, strict=True), (random(2), torch.tensor([[2.0, 1.0], [1.0, 2.0]]))
    settle(fused, *args)
    with replayed():
        assert_close(observed(fused, *args), observed(program, *args), **CLOSE)
    for invalid in ([[2.0, 1.0], [0.0, 2.0]], [[1.0, 2.0], [2.0, 1.0]]):
        with pytest.raises(ValueError, match="PositiveDefinite"):
            fused(args[0], torch.tensor(invalid))
