"""Backward passes under `accelerate`: by plans where that is safe, and otherwise torch's."""

import contextlib
import ctypes
import gc
import pickle
import re
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import smallops
from smallops.autograd import cpp, engine, formulas, gate
from smallops.autograd.segments import Segment
from smallops.autograd.wiring import Connections, Target, Wiring
from smallops.capture.dispatch_mode import DispatchMode
from smallops.native import startup
from smallops.native.abi import autograd_probe
from smallops.native.abi.search import ProbeError
from smallops.native.runtime.autograd import survey, walk
from smallops.native.runtime.autograd.node_hooks import leaf_has_hooks
from tests.fusion.support import replayed, warns_once
from tests.patching.support import impatient, reasons
from tests.support import run_python

pytestmark = pytest.mark.native

BY_PLANS = {"it runs by plans"}
INDEX = torch.tensor([2, 0, 2])

# Each takes two square matrices and 0 or 1. The two variants build graphs that differ in as little as possible.
FORMULAS = """
x.abs() + y.neg() * k - x.sub(y, alpha=k + 1) + (k - x) + torch.rsub(x, y)
torch.addcdiv(x, y, x * x + 1, value=k + 1) + torch.addcmul(x, y, y, value=k + 2)
torch.addmm(x[0], x, y, beta=k + 1, alpha=2) + torch.addmv(x[1], x, y[k], alpha=k + 1)
x[...].amax(k) + y.amin(k, True) + x.max(k)[0] + y.min(k)[0] + x.max() + y.min()
x.atan2(y) + x.tanh().div(2).atanh() + x.cos() + y.sin() + x.erf() + x.exp() + y.expm1()
torch.baddbmm(x, x[None], y[None], alpha=k + 1) + x[None].bmm(y[None]) + x.mm(y) + x.mv(y[k]) + x[0].dot(y[k])
F.binary_cross_entropy(x.sigmoid(), y.sigmoid().detach()) + F.binary_cross_entropy_with_logits(x, y.detach())
torch.cat([-x, -y], k) * torch.cat([y.detach(), x], k)
torch.cat([x[: k + 1], y[k + 1 :].detach()]) + torch.stack([x, y.detach(), y], k).sum(k)
x.clamp(-0.5, k / 2) + y.clamp_max(k) + x.clamp_min(k) + x.clamp(y - 1, y + k) + x.clone().cumsum(k)
x[k].diag_embed() + y.diagonal(k).sum() + x.flip(k) + y.tril(k) + x.triu(-k) + x[0].repeat(3, 1)
x / (y * y + 1) + x / (k + 2) + x.div(y, rounding_mode="floor") + 3 / (y * y + 1) + torch.div(k, y * y + 1)
F.elu(x, k + 1.0) + F.gelu(y, approximate=["none", "tanh"][k]) + F.hardtanh(x, -1, k) + F.leaky_relu(x, k / 2)
F.logsigmoid(x) + F.silu(y) + F.softplus(x, k + 1) + x.relu() + torch.ops.aten._safe_softmax(y, k)
F.embedding(INDEX, x, padding_idx=2 * k) + y.gather(k, INDEX.expand(3, 3)) + x.index_select(k, INDEX)
F.huber_loss(x, y, delta=k + 1.0) + F.smooth_l1_loss(x, y, beta=k + 1) + F.mse_loss(x, y, reduction=["sum", "mean"][k])
F.cross_entropy(x, INDEX, ignore_index=k) + y.log_softmax(k) + x.softmax(k) + y.logsumexp(k)
x.lerp(y, k / 2) + x.lerp(y, x) + x.norm(2, k) + (y * y + 1).log() + (x * x).log1p() + x.masked_fill(y > 0, k)
x.maximum(y) + x.minimum(y * k) + x.mean(k) + y.mean() + x.std(k) + y.var(1, correction=k) + x.where(y > k, y)
F.layer_norm(x, (3,), y[0], y[1] if k else None) + (x * x + 1).rsqrt() + (y * y + 1).sqrt()
x ** (k + 2) + (k + 2) ** y + (x * x + 1) ** y + x.permute(k, 1 - k) + y.t() + x.transpose(0, k)
x.T.reshape(9).view(3, 3) + y[:, k : k + 1].expand(3, 3) + x[k, None].squeeze(0) + y.double().float()
x.split(1, k)[2] + y.split([1, 2], k)[0] + x.unbind(k)[1] + y.unsafe_split(1, k)[0]
x.unsafe_split_with_sizes([1, 2], k)[0] + torch.ops.aten._reshape_alias(y, (3, 3), (3, 1)) + torch.ops.aten.alias(x)
(x * x if k else x * y) + (x[0] * x[k]) + (y.tanh() * y.tanh() if k else (z := y.tanh()) * z)
(x.detach() if k else x) * y + x.sum() * (y if k else y[0]) * (1 if k else 2.5)
""".strip().splitlines()


def gradients(formula, k, seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    x, y = (torch.randn(3, 3, generator=generator, dtype=dtype, requires_grad=True) for _ in range(2))
    result = -eval(formula, {**globals(), "x": x, "y": y, "k": k})  # so no `.grad` is a view of the given gradient
    result.backward(torch.randn(result.shape, generator=generator, dtype=result.dtype))
    return x.grad, y.grad


@pytest.mark.parametrize("formula", FORMULAS)
def test_plans_give_torchs_gradients(formula):
    calls = [(k, seed) for seed in range(3) for k in (0, 1)]
    expected = [gradients(formula, *each) for each in calls]
    with impatient():
        found = [gradients(formula, *each) for each in calls[:4]]
        with smallops.profile() as profile:
            found += [gradients(formula, *each) for each in calls[4:]]
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert reasons(profile, "backward") == BY_PLANS


def has_been_freed(node):
    try:
        return node._saved_result is None
    except RuntimeError:
        return True


def asked_for(formula, k, seed, names):
    """Return what `grad` gives for some of the leaves, how those lie in memory, and which nodes it has freed."""
    generator = torch.Generator().manual_seed(seed)
    leaves = {name: torch.randn(3, 3, generator=generator, requires_grad=True) for name in "xy"}
    results = eval(formula, {**globals(), **leaves, "k": k}), *(each.exp() for each in leaves.values())
    total = results[0] + (0 if seed % 2 else (results[1].T + results[2]).sum())
    given = torch.randn(total.shape, generator=generator)
    found = torch.autograd.grad(total, [leaves[each] for each in names], given, allow_unused=True)
    storages = [each.untyped_storage().data_ptr() for each in (given, *found) if each is not None]
    strides = [each.stride() for each in found if each is not None]
    is_freed = [has_been_freed(each.grad_fn) for each in results[1:]]
    assert all(each.grad is None for each in leaves.values())
    return found, strides, list(map(storages.index, storages)), is_freed


@pytest.mark.parametrize("formula", [*FORMULAS, "x + y", "x.T * y.sum()", "x.sum() + y.T.exp()", "x @ y.T"])
def test_plans_give_what_grad_would(formula):
    calls = [(0, seed, names) for seed in range(4) for names in ("xy", "y", "xx")]
    expected = [asked_for(formula, *each) for each in calls]
    with impatient(), smallops.profile() as profile:
        assert_close([asked_for(formula, *each) for each in calls], expected, rtol=1e-4, atol=1e-4)
    assert {route for name, route, _ in profile.calls if name == "backward"} == {"numba"}


@pytest.mark.parametrize("fuse", [lambda module: module, smallops.fuse])
def test_a_pass_with_inputs_leaves_the_rest_of_the_graph_alone(fuse):
    def history(fuse):
        torch.manual_seed(0)
        actor, critic, other = (fuse(nn.Sequential(nn.Linear(3, 3), nn.Tanh())) for _ in range(3))
        for _ in range(8):
            x = torch.randn(2, 3)
            aside = other(x).square().sum()
            (critic(x).mul(actor(x)).sum() + aside).backward(inputs=list(actor.parameters()))
            aside.backward()
            yield torch.autograd.grad(actor(x).square().sum(), list(actor.parameters()))
        assert all(each.grad is None for each in critic.parameters())
        yield [each.grad for each in (*actor.parameters(), *other.parameters())]

    expected = list(history(lambda module: module))
    with impatient(record=False), smallops.profile() as profile:
        assert_close(list(history(fuse)), expected)
    assert profile.calls["backward", "numba", *BY_PLANS] >= 18


def test_those_formulas_have_every_kind_of_node_that_is_planned():
    x = torch.ones(3, 3, requires_grad=True)
    pending = [eval(each, {**globals(), "x": x, "y": x, "k": k}).grad_fn for each in FORMULAS for k in (0, 1)]
    for node in pending:  # it grows meanwhile
        pending += (each for each, _ in node.next_functions if each)
    assert {re.sub(r"Backward\d", "", each.name()) for each in pending} >= formulas.SELF_DESCRIBING


def both_ways(step, expected_reasons=BY_PLANS, count=4):
    """Compare the outcomes of some calls, each of which is given its number and a new leaf."""

    def outcome(number):
        torch.manual_seed(number)
        leaf = torch.randn(3, 3, requires_grad=True)
        try:
            return step(leaf, number), leaf.grad
        except RuntimeError as error:
            errors.append(str(error)[:60])
            return None, leaf.grad

    errors = []
    expected = list(map(outcome, range(count)))
    with impatient():
        found = list(map(outcome, range(count - 1)))
        with smallops.profile() as profile:
            found.append(outcome(count - 1))
    assert_close(found, expected)
    assert errors[: len(errors) // 2] == errors[len(errors) // 2 :]
    assert len(seen := reasons(profile, "backward")) == len(expected_reasons)
    assert all(any(words in each for each in seen) for words in expected_reasons), seen
    return errors


def test_parts_of_a_concatenation_that_its_node_hides():
    def step(x, number):
        before = 1 + number % 2
        (torch.cat([torch.ones(before, 3), -x, torch.ones(3 - before, 3)]) * torch.arange(6)[:, None]).sum().backward()

    both_ways(step, ["some of its nodes"])


def test_nodes_without_plans_are_called():
    def step(x, _):
        y = x.cosh()[INDEX] * True
        y[0] = x[1].sort()[0]
        y.tanh().square().mean().exp().neg().abs().backward()

    both_ways(step, ["some of its nodes"])


def test_numbers_that_change_need_no_new_plan():
    both_ways(lambda x, number: (x * (number + 0.5) / (number + 1)).sum().backward())


def test_a_longer_episode_needs_no_new_plan():
    def step(x, number):
        state, total = torch.ones(1, 3), 0
        for _ in range(6 + 20 * number):
            state = (state @ x).tanh() / 2
            total = total + state.sum() * 0.9
        total.backward()

    both_ways(step)


def test_fused_nodes_join_the_plans():
    torch.manual_seed(0)
    cell = nn.GRUCell(3, 3)
    fused = smallops.fuse(lambda x, h: (cell(x, h), *(x * h).unbind()))

    def step(x, _):
        cell.zero_grad()
        state = torch.ones(3, 3)
        for _ in range(4):
            state, _, row, _ = fused(x, state)
        (state.sum() + row.square().sum()).backward()
        return [each.grad for each in cell.parameters()]

    both_ways(step)


def test_gradients_accumulate_in_place_and_are_each_their_own():
    def step(x, _):
        other, strided = torch.ones(3, 3, requires_grad=True), torch.ones(3, 3).T.requires_grad_()
        (x + other + strided).sum().backward()
        first = x.grad
        (x * 2).sum().backward()
        return other.grad, x.grad is first, strided.grad.stride(), first._base is None

    both_ways(step)


def test_saved_tensors_are_freed_unless_the_graph_is_retained():
    def step(x, _):
        factor = torch.full((3, 3), 2.0) + x.detach()
        loss, storage = (x * factor).sum(), weakref.ref(factor.untyped_storage())
        del factor
        loss.backward(retain_graph=True)
        assert storage() is not None
        loss.backward()
        gc.collect()
        assert storage() is None
        loss.backward()

    assert "second time" in both_ways(step, ["by plans", "has been freed"])[0]


def test_a_saved_tensor_that_has_been_written_to():
    def step(x, number):
        loss = (y := x.exp()).sum()
        if number == 3:
            y.detach().add_(1)
        loss.backward()

    assert "one of the variables" in both_ways(step, ["written to"])[0]


def test_a_saved_list_that_has_been_written_to():
    def step(x, number):
        loss = (x.tanh().square().sin()[index := INDEX.clone()]).sum().neg()
        index.add_(0) if number == 3 else None
        loss.backward()

    assert "one of the variables" in both_ways(step, ["written to"])[0]


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, grad: 2 * grad)


def accumulator(x):
    return torch.autograd.graph.get_gradient_edge(x).node


HOOKS = {
    "leaf": lambda x, y: x.register_hook(lambda grad: grad * 2),
    "after accumulating": lambda x, y: x.register_post_accumulate_grad_hook(lambda x: x.grad.mul_(2) is x or None),
    "intermediate": lambda x, y: y.register_hook(lambda grad: grad * 2),
    "retained": lambda x, y: y.retain_grad(),
    "before a node": lambda x, y: y.grad_fn.register_prehook(lambda grads: (grads[0] * 2,)),
    "after a node": lambda x, y: y.grad_fn.register_hook(lambda grads, _: (grads[0] * 2,)),
    "on a leaf's node": lambda x, y: accumulator(x).register_prehook(lambda grads: (grads[0] * 2,)),
    "saved": lambda x, y: y.grad_fn._raw_saved_result.register_hooks(torch.clone, lambda saved: saved * 2),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_that_comes_after_the_plan(hook):
    def step(x, number):
        loss = (y := x.exp()).square().sum()
        if number == 3:
            HOOKS[hook](x, y)
        loss.backward()
        return y.grad if y.retains_grad else None

    both_ways(step, ["hook"])


def sparse(x):
    F.embedding(INDEX, x, sparse=True).tanh().sum().backward()
    x.grad = x.grad.to_dense()


def resized(x):
    loss = (x + 1).sum()
    x.data = torch.ones(2)
    loss.backward()
    x.grad = None


def frozen(x):
    loss = (x + 1).sum()
    x.requires_grad_(False)
    loss.backward()


def within(context):
    def step(x):
        loss = x.exp().sum()
        with context():
            loss.backward()

    return step


UNUSUAL = {
    "checkpoint": (lambda x: checkpoint(torch.exp, x, use_reentrant=False).sum().backward(), "has hooks"),
    "half": (lambda x: x.half().float().sum().backward(), "float32 or float64"),
    "complex": (lambda x: (x * 1j).abs().sum().backward(), "float32 or float64"),
    "large": (lambda x: x.expand(1 << 16, 3, 3).sum().backward(), "too large"),
    "sparse": (sparse, ""),
    "a complex option": (lambda x: torch.ops.aten.leaky_relu(x, 0.5 + 0j).sum().backward(), "float32 or float64"),
    "resized": (resized, "float32 or float64"),
    "frozen": (frozen, "float32 or float64"),
    "an input that is not a leaf": (lambda x: (y := x * 2).sum().backward(inputs=[y]), "`inputs`"),
    "an unused input": (lambda x: torch.autograd.grad(x.exp().sum(), [x, torch.ones(1, requires_grad=True)]), ""),
    "an input without grad": (lambda x: torch.autograd.grad(x.exp().sum(), [x, torch.ones(1)]), "`inputs`"),
    "two roots": (lambda x: torch.autograd.backward([x.sum(), x.mean()]), "several"),
    "a leaf": (lambda x: x.backward(torch.ones(3, 3)), "float32 or float64"),
    "six dimensions": (lambda x: x.view(1, 1, 1, 1, 3, 3).exp().sum().backward(), "float32 or float64"),
    "a negated gradient": (lambda x: x.exp().backward(torch.ones(3, 3)._neg_view()), "float32 or float64"),
    "a wider gradient": (lambda x: x.exp().backward(torch.ones(3, 3).double()), "float32 or float64"),
    "autocast": (within(lambda: torch.autocast("cpu")), "autocast"),
    "inference mode": (within(torch.inference_mode), "mode"),
    "anomaly mode": (within(lambda: torch.autograd.set_detect_anomaly(True)), "anomaly"),
    "a profiler": (within(torch.autograd.profiler.profile), "profiler"),
}


@pytest.mark.parametrize("case", UNUSUAL)
def test_an_unusual_pass_is_torchs(case):
    step, words = UNUSUAL[case]
    both_ways(lambda x, _: step(x), [words])


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no `grad_dtype`")
def test_a_leaf_with_a_dtype_for_its_gradient():
    def step(x, number):
        x.grad_dtype = torch.float64 if number == 3 else torch.float32
        x.exp().sum().backward()

    both_ways(step, ["float32 or float64"])


@pytest.mark.parametrize(("option", "status"), [((1, 2.0, None), 0), (((1, 2), (3,)), survey.UNUSUAL)])
def test_a_key_takes_an_option_that_is_a_tuple_only_if_that_is_flat(option, status):
    smallops.neg(ONES)  # which starts native mode
    walk.WALK.key_length = 0
    put = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int64)(startup.load(walk._put_value))
    assert put(option, False) == status


def test_a_segment_whose_key_would_not_fit_is_torchs():
    run_python("""
        import torch, smallops
        from smallops.native.runtime.autograd import walk
        from tests.patching.support import impatient, reasons
        walk.MAX_KEY = 200  # before that code is compiled
        x = torch.ones(3, requires_grad=True)
        with impatient(), smallops.profile() as profile:
            x.exp().sin().cos().tanh().neg().abs().sum().backward()
        assert "too large" in reasons(profile, "backward").pop()
    """)


def test_threads_that_share_a_weight_lose_nothing():
    weight = torch.zeros(64, 64, requires_grad=True)

    def work(kind):
        for _ in range(300):
            kind(weight + 1).sum().backward()

    with impatient(), smallops.profile() as profile:
        work(torch.clone)
        threads = [threading.Thread(target=work, args=[each]) for each in (torch.clone, torch.clone, Doubled.apply)]
        [each.start() for each in threads], [each.join() for each in threads]
    assert weight.grad.eq(1500).all()
    assert "it runs by plans" in reasons(profile, "backward")


def test_a_pass_keeps_nothing_alive():
    with impatient(), smallops.profile() as profile:
        for _ in range(4):
            x = torch.ones(3, requires_grad=True)
            (x * x).sum().backward()
            leaf = weakref.ref(x)
            del x
            assert leaf() is None
    assert "it runs by plans" in reasons(profile, "backward")


def test_graphs_that_never_recur_are_seldom_read(monkeypatch):
    x, walks, attempt = torch.ones(3, requires_grad=True), [], engine.Engine._attempt
    monkeypatch.setattr(engine.Engine, "_attempt", lambda *args: walks.append(1) or attempt(*args))
    with smallops.accelerate():
        for size in range(2, 3000):
            x.expand(size, 3)[size // 2].sum().backward()
    assert 0 < len(walks) < 750


@pytest.mark.parametrize("step", ["_probe_edges", "_probe_hooks", "symbol_address"])
def test_if_the_probe_fails_every_pass_is_torchs(step, monkeypatch):
    def fail(*_):
        raise ProbeError("it failed")

    monkeypatch.setattr(autograd_probe, step, fail)
    monkeypatch.setattr(cpp, "_probed", cpp._probed.__wrapped__)
    monkeypatch.setattr(engine, "_native", engine._native.__wrapped__)
    both_ways(lambda x, _: x.exp().sum().backward(), ["cannot read"])


def test_checking_notices_a_wrong_gradient():
    program = """
        import torch, pytest
        from smallops.autograd import engine
        from tests.patching.support import impatient
        x, run = torch.ones(3, requires_grad=True), engine.Engine._run
        def spoiled(self, states, segments, gradients, may_plan):
            from_torch = run(self, states, segments, gradients, may_plan)
            gradients.update({port: each * 2 for port, each in gradients.items()})
            return from_torch
        with impatient():
            for _ in range(3):
                x.exp().sum().backward()
            engine.Engine._run = spoiled
            with pytest.raises(AssertionError, match="backward disagrees"):
                x.exp().sum().backward()
    """
    run_python(program, SMALLOPS_CHECK="1")


def test_a_function_that_wrote_to_a_view_runs_once_for_each_pass():
    class Counted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (ctx.mark_dirty(x), x.mul_(2))[1])
        backward = staticmethod(lambda _, grad: (calls.append(1), 2 * grad)[1])

    def step(x, _):
        calls.clear()
        rows = F.embedding(INDEX, x, sparse=True) * 1
        Counted.apply(rows[0])
        rows.tanh().sum().backward()
        x.grad = x.grad.to_dense()
        return len(calls)

    calls = []
    both_ways(step, ["wrote to a view"])


def test_a_checkpoint_whose_block_saves_only_a_list_runs_twice():
    def step(x, _):
        calls = []
        checkpoint(lambda x: calls.append(1) or x[INDEX], x * 1, use_reentrant=False).tanh().sum().backward()
        return len(calls)

    both_ways(step, ["has hooks"])


@pytest.mark.parametrize(
    "alias", [lambda grad: grad, lambda grad: grad.data, lambda grad: torch.from_numpy(grad.numpy())]
)
def test_a_saved_gradient_that_the_pass_adds_to(alias):
    def step(x, _):
        other, x.grad = torch.ones(3, 3, requires_grad=True), torch.ones(3, 3)
        ((other * alias(x.grad)).sum() + (x * 2).sum()).backward()
        return other.grad

    both_ways(step, ["shares memory with a `.grad`"])


def test_a_saved_tensor_that_shares_only_its_version_with_a_gradient():
    def step(x, _):
        x.grad = torch.zeros(3, 3)
        (saved := x.grad.detach()).data = torch.ones(3, 3)
        (x * saved).tanh().sum().backward()

    both_ways(step, ["shares memory"])


def test_a_sparse_gradient_from_before():
    def step(x, _):
        x.grad = torch.eye(3).to_sparse()
        x.tanh().sum().backward()

    both_ways(step, ["not a plain, dense"])


def test_a_gradient_that_is_given_and_that_the_pass_adds_to():
    def step(x, _):
        other, x.grad = torch.ones(3, 3, requires_grad=True), torch.ones(3, 3)
        (other.clone() + x).backward(x.grad)
        return other.grad

    both_ways(step, ["shares memory with a `.grad`"])


def test_a_model_that_was_unpickled_has_no_hooks():
    both_ways(lambda x, _: (x * pickle.loads(pickle.dumps(nn.Parameter(torch.ones(3))))).sum().backward())


@pytest.mark.parametrize("op", ["max", "min", "median"])
def test_an_infinite_gradient_goes_only_to_the_extreme(op):
    def step(x):
        getattr(x, op)().sqrt().backward()
        return x.grad

    last = {"max": [0.0, -1, -2], "min": [0.0, 1, 2], "median": [0.0, -1, 2]}[op]
    fused, inner = smallops.fuse(step), smallops.fuse(lambda x: getattr(x, op)().sqrt() * 1)
    with impatient():
        for call in (step, fused, lambda x: inner(x).backward() or x.grad):
            for values in [[4.0, 3, 5]] * 4 + [last]:
                x = torch.tensor(values, requires_grad=True)
                with smallops.profile() as profile:
                    found = call(x)
            assert call is step or any("one plan" in reason for _, _, reason in profile.calls)
            assert found.tolist() == [torch.inf, 0, 0]


def test_a_backward_pass_that_cannot_be_recorded_is_made_without_a_mode():
    def step(x):
        x.prod().backward()
        return x.grad

    values = [torch.inf, 2, 3]
    with warns_once("gradient", "ProdBackward"):
        found = smallops.fuse(step)(torch.tensor(values, requires_grad=True))
    assert_close(found, step(torch.tensor(values, requires_grad=True)), equal_nan=True)


def test_a_hook_on_the_node_of_an_argument_of_a_fused_step():
    fused = smallops.fuse(lambda x: (x * 2).sum().backward())
    for _ in range(4):
        fused(torch.ones(2, requires_grad=True))
    node = accumulator(x := torch.ones(2, requires_grad=True))
    node.register_prehook(lambda grads: (grads[0] * 10,))
    with warns_once("hook", "has a gradient hook"):
        fused(x)
    assert x.grad.tolist() == [20, 20]
    with replayed():
        fused(torch.ones(2, requires_grad=True))


def test_a_very_deep_graph_can_be_freed():
    def step(x, _):
        for _ in range(60_000):
            x = -x
        x.sum().backward()

    both_ways(step, ["too large"], count=2)


def test_an_argument_of_a_fused_step_that_was_sliced_without_grad():
    weight = torch.ones(2, requires_grad=True)
    fused = smallops.fuse(lambda x: (x * weight).sum().backward())
    for _ in range(4):
        fused(torch.ones(2, requires_grad=True))
    with torch.no_grad():
        view = torch.ones(4, requires_grad=True)[:2]
    with warns_once("gradient", "made without grad"):
        fused(view)
    assert view.grad is None


@pytest.mark.native
@pytest.mark.parametrize(
    "loss",
    [
        lambda x, weight: F.cross_entropy((x @ weight).tanh(), torch.arange(len(x)) % 3),
        lambda x, weight: (x @ weight).view(-1).exp().mean() + weight.sum(0).expand(len(x), 3).square().mean(),
    ],
)
def test_one_plan_serves_every_batch_size(loss):
    weight, sizes = torch.randn(4, 3, requires_grad=True), [*range(20, 60), 2, 3, 4, 12, 250]
    batches = [torch.randn(size, 4) / 4 for size in sizes]
    expected = [torch.autograd.grad(loss(x, weight), weight)[0] for x in batches]
    with impatient(record=False), pytest.MonkeyPatch.context() as patch:
        for name in ("_MIN_PATIENCE", "_MAX_PATIENCE"):  # or each size would get a plan of its own
            patch.setattr(engine, name, 3)
        gate.plan_passes(True)
        for index, x in enumerate(batches):
            weight.grad = None
            with smallops.profile() as profile:
                loss(x, weight).backward()
            assert_close(weight.grad, expected[index])
            assert index < 40 or reasons(profile, "backward") == {"it runs by plans"}


# Nodes that behave as none of torch's is known to


ONES = torch.ones(3)


def segment_of_one(saved_count=0):
    return Segment(Wiring([Connections([0], [Target(1, ONES.shape, ONES.dtype)], range(saved_count))], [0], [1]))


def swallowing_an_obstacle(gradient):
    result = gradient * 2
    with contextlib.suppress(Exception):
        result.mul_(INDEX)  # which is not among its saved tensors
    return result


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (lambda gradient: gradient * torch.rand(3), "has effects"),
        (lambda gradient: gradient * 2 if gradient.sum() > 0 else gradient, "depends on values"),
        (swallowing_an_obstacle, "cannot watch"),
    ],
)
def test_a_node_that_no_plan_can_stand_for(node, words):
    assert (segment := segment_of_one()).replay_or_plan([node], [ONES]) is None
    assert words in segment.plans[0].reason


def test_a_node_that_has_saved_what_a_plan_cannot_be_given():
    segment = segment_of_one(1)
    assert segment.replay_or_plan([lambda gradient: gradient * 2], [ONES, ONES.half()]) is None
    assert "dtype" in segment.plans[0].reason


def test_a_node_that_uses_memory_which_it_has_saved_twice():
    first, second, unpacked = (ONES.detach() for _ in range(3))
    segment = segment_of_one(2)
    assert segment.replay_or_plan([lambda gradient: gradient * unpacked], [torch.ones(3), first, second]) is None
    assert "one piece of memory twice" in segment.plans[0].reason


def test_a_node_that_does_arithmetic_of_its_own_on_a_saved_number():
    segment = segment_of_one(1)
    for number in (2.0, 3.0):
        results = segment.replay_or_plan([lambda gradient, number=number: gradient * number**2], [ONES, number])
        assert results is None or results[0].eq(number**2).all()
    assert segment.reason


def test_a_number_that_no_op_is_seen_to_take_ties_the_plan(monkeypatch):
    monkeypatch.setattr(DispatchMode, "_with_symbolic_numbers", lambda _, func, args, kwargs: (args, kwargs))
    both_ways(lambda x, number: (x.tanh() * (number + 2.5)).sum().backward(), ["some of its nodes"])


def test_a_gradient_that_is_a_zero_without_memory():
    both_ways(lambda x, _: x.tanh().sgn().sum().backward(), ["not plain and dense"])


def test_a_node_that_no_formula_has_made():
    both_ways(lambda x, _: (torch._C._functions.UndefinedGrad()(x.sin())[0] * x).sum().backward(), ["an extension"])


def test_a_sparse_gradient_for_another_node():
    def step(x, _):
        F.embedding(INDEX, x * 2, sparse=True).tanh().sum().backward()
        x.grad = x.grad.to_dense()

    both_ways(step, ["not a plain, dense"])


def test_a_tensor_that_autograd_has_never_met_has_no_hooks():
    startup.mode()
    cpp.load()
    assert startup.builtin(leaf_has_hooks, None)(torch.ones(1)) is False


def test_a_sparse_gradient_that_goes_nowhere():
    def step(x, _):
        with torch.no_grad():
            table = x[:]
        (F.embedding(INDEX, table, sparse=True).sum() + x.sin().sum()).backward()

    both_ways(step, [""])


@pytest.mark.parametrize("block", [smallops.accelerate, impatient])
@pytest.mark.parametrize("fuse", [lambda module: module, smallops.fuse])
def test_gradcheck_gets_the_same_bits_from_each_repeat_of_a_pass(fuse, block):
    torch.manual_seed(0)
    net = fuse(nn.Sequential(nn.Linear(9, 40), nn.Softmax(-1), nn.Linear(40, 3)).double())
    with block():
        for _ in range(20):
            x = torch.randn(2, 9, dtype=torch.float64, requires_grad=True)
            with smallops.profile() as profile:
                assert torch.autograd.gradcheck(lambda x: net(x).cosh().softmax(0), x, check_undefined_grad=False)
    assert "some of its nodes are torch's" in reasons(profile, "backward")
