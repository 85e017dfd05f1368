"""Whatever is asked of the gradients of a model that has long been replayed, the answer is torch's."""

import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import grad
from torch.nn import functional as F

from tests.autograd.support import Net, X, plain, with_features
from tests.fusion.support import recorded, replayed
from tests.support import run_python


def raises(function):
    try:
        function()
    except RuntimeError:
        return True
    return False


# Undefined gradients


class Dropping(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, grad: None)


def test_an_undefined_gradient_stays_undefined(agree):
    def use(call, net, x):
        first, second = call(x)
        (Dropping.apply(first).sum() + second.sum()).backward()
        return net.head.weight.grad is None

    assert agree(lambda net, x: (plain(net, x), net.other(x).tanh() * 2), use)


def test_an_unused_head_keeps_its_weights_under_ddp(tmp_path):
    program = f"""
        import smallops, torch
        from tests.autograd.support import Net, X, plain
        torch.distributed.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=0, world_size=1)
        net = Net(lambda net, x: (plain(net, x), net.other(x).tanh() * 2))
        before = net.other.weight.clone()
        with smallops.accelerate():
            model = torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
            optimizer = torch.optim.AdamW(net.parameters(), 0.01, weight_decay=0.1)
            for _ in range(300):
                optimizer.zero_grad()
                model(X)[0].square().mean().backward()
                optimizer.step()
        assert net.other.weight.grad is None and net.other.weight.equal(before)
    """
    run_python(program, GLOO_SOCKET_IFNAME="lo")


# Nothing is computed again


def test_a_batch_of_gradients_after_the_input_has_been_overwritten(agree):
    def use(call, net, obs):
        results = []
        for step in range(4):
            obs.numpy()[:] = step
            results.append(call(obs).sum())
        return grad(torch.stack(results), net.trunk[0].weight, torch.eye(4), is_grads_batched=True)

    agree(lambda net, obs: plain(net, obs.float()), use, X.double())


def test_a_second_derivative_after_a_write_to_what_was_only_read(agree):
    def use(call, net, x):
        result = call(x)
        net.mean.lerp_(x[0], 0.5)
        [slope] = grad(result.square().sum(), net.head.weight, create_graph=True)
        slope.square().sum().backward()

    agree(lambda net, x: plain(net, x - net.mean), use)


def test_a_jacobian_in_one_batch_keeps_the_dropout_mask(agree):
    def use(call, _, x):
        result, rows = call(x.requires_grad_()), torch.eye(12).view(12, 3, 4)
        by_vmap = torch.vmap(lambda row: grad(result, x, row, retain_graph=True)[0])(rows)
        return by_vmap, torch.autograd.functional.jacobian(call, x, vectorize=True)

    agree(lambda net, x: net.head(F.dropout(net.trunk(x))), use, X.clone().requires_grad_())


# One node in the place of several


def test_a_product_with_the_hessian_at_a_result(agree):
    def use(call, _, x):
        output, features = call(x)
        [slope] = grad(output.square().sum() + features.sum(), x, create_graph=True)
        return grad(slope.square().sum(), features)

    agree(with_features, use, X.clone().requires_grad_())


def test_a_second_derivative_through_writes_to_views(agree):
    def body(net, x):
        (first := net.other(x) + 0)[1].relu_()
        (second := (between := first * 2) + 0)[1].relu_()
        return second * second + first, between

    def use(call, net, x):
        [slope] = grad(call(x)[0].square().sum(), net.other.weight, create_graph=True)
        return grad(slope.square().sum(), net.other.weight)

    agree(body, use)


def test_a_hook_on_a_node_acts_on_the_last_op(agree):
    def use(call, _, x):
        (result := call(x)).grad_fn.register_hook(lambda grads, _: tuple(each.clamp(-0.1, 0.1) for each in grads))
        (result * 5).sum().backward()

    agree(plain, use)


def test_the_graph_behind_a_node_is_torchs(agree):
    def use(call, _, x):
        node = (_result := call(x)).grad_fn  # in older releases, a Python node needs a tensor to keep it
        names = [each.name() for each, _ in node.next_functions]
        assert names == ["torch::autograd::AccumulateGrad", "TanhBackward0", "TBackward0"]
        assert "_saved_mat1" in dir(node)
        return node._saved_mat1, node.next_functions[1][0]._saved_result, node(torch.ones(3, 4))

    agree(plain, use)


@pytest.mark.parametrize("accumulates", [False, True])
def test_a_pass_to_one_branch_frees_only_that(agree, accumulates):
    def use(call, net, x):
        loss = call(x).sum()
        ask = (lambda each: loss.backward(inputs=each)) if accumulates else (lambda each: grad(loss, each))
        return [ask([each]) for each in (net.head.weight, net.other.weight)], raises(lambda: ask([net.head.weight]))

    assert agree(lambda net, x: plain(net, x) + net.other(x), use)[1]


def test_views_of_one_result_can_be_written_to(agree):
    def body(net, x):
        result = plain(net, x)
        net.left, net.right = result[:, :2], result[:, 2:]
        return result

    def use(call, net, x):
        call(x)
        (net.left.clamp_(-0.1, 0.1) * net.right.clone()).sum().backward()

    agree(body, use)


def test_one_of_several_views_from_one_op_cannot_be_written_to(agree):
    assert agree(lambda net, x: plain(net, x).unbind(), lambda call, _, x: raises(lambda: call(x)[0].add_(1)))


@pytest.mark.parametrize("parts", [lambda table: (table, table[0]), lambda table: (table[:2], table[1:])])
def test_results_without_grad_stay_views_of_each_other(agree, parts):
    def use(call, net, x):
        _, first, second = call(x)
        second.add_(net.head.bias)
        first.sum().backward()

    agree(lambda net, x: (plain(net, x), *parts(x * 2)), use)


@pytest.mark.parametrize("part", [lambda table: table[1], lambda table: table[None], lambda table: table[:]])
def test_a_view_without_grad_that_is_given_some_has_a_views_node(agree, part):
    def use(call, net, x):
        view = call(x)[1].mul_(net.head.bias[0])
        view.sum().backward()
        return grad(view.sum(), view), view.sum().backward(inputs=[view]), view.grad

    agree(lambda net, x: (plain(net, x), part(x * 2)), lambda *args: use(*args)[::2])


@pytest.mark.parametrize("part", [lambda table: table.unbind()[1], torch.no_grad()(lambda table: table[1])])
@pytest.mark.parametrize("is_alone", [False, True])
def test_a_view_without_grad_forbids_the_writes_that_torchs_does(agree, part, is_alone):
    def body(net, x):
        return plain(net, x), part(table := x * 2), None if is_alone else table

    assert agree(body, lambda call, net, x: raises(lambda: call(x)[1].mul_(net.head.bias[0])))


def test_a_detached_slice_is_no_view(agree):
    agree(lambda net, x: (y := plain(net, x), y[:, -1].detach()), lambda call, _, x: call(x)[1].detach_())


@pytest.mark.filterwarnings("ignore:smallops.*made without grad")
def test_an_argument_that_was_sliced_without_grad(agree):
    def use(call, _, x):
        with torch.no_grad():
            view = x[:]
        x.grad = None
        for _ in range(3):
            call(view).sum().backward()
        return x.grad

    assert agree(plain, use, X.clone().requires_grad_()) is None


def test_a_weight_that_it_slices_without_grad(agree):
    def body(net, x):
        with torch.no_grad():
            row = net.other.weight[0]
        return plain(net, x) * row

    agree(body, lambda call, net, x: grad(call(x).square().sum(), net.head.bias, create_graph=True))


@pytest.mark.parametrize("are_early", [False, True])
def test_hooks_on_parameters_run_in_torchs_order(agree, are_early):
    def use(call, net, x):
        results = None if are_early else call(x)
        for each in net.parameters():
            each.register_hook(lambda grad: grad + torch.randn_like(grad))
        sum(each.sum() for each in results or call(x)).backward()

    def body(net, x):
        logits, value = plain(net, x), net.other(x)
        return logits.log_softmax(1), value.tanh()

    agree(body, use)


# What is saved


def test_a_write_by_numpy_to_a_saved_result(agree):
    def body(net, x):
        action = (mean := plain(net, x)).detach() * 9
        return (action * mean).sum(), action

    def use(call, _, x):
        loss, action = call(x)
        np.clip(action.numpy(), -0.1, 0.1, out=action.numpy())
        loss.backward()

    agree(body, use)


@pytest.mark.parametrize(
    ("shrink", "count"),
    [
        (lambda frame: frame[::10, ::10].mean(-1), 0),
        (lambda frame: frame[:3, :4, 0], 30),
        (lambda frame: frame[0].T, 30),
    ],
)
def test_an_input_lives_as_long_as_in_torch(agree, shrink, count):
    def use(call, _, frame):
        frames = [torch.from_numpy(frame.numpy().copy()) for _ in range(30)]
        results, references = list(map(call, frames)), list(map(weakref.ref, frames))
        del frames
        before = sum(each() is not None for each in references)
        torch.stack(results).sum().backward()
        return before, sum(each() is not None for each in references)

    given = torch.ones(30, 40, 2) if count == 0 else torch.ones(3, 4, 3)
    assert agree(lambda net, frame: plain(net, shrink(frame)), use, given) == (count, 0)


def test_a_state_that_is_detached_does_not_keep_its_graph(agree):
    def use(call, _, x):
        reference = weakref.ref(earlier := call(x))
        later = call(earlier)
        del earlier
        return reference() is None, later.sum().backward()

    assert agree(lambda net, x: plain(net, x.detach()), use, X.clone().requires_grad_())[0]


def test_a_write_to_an_argument_that_shares_a_version_with_a_saved_one():
    weight, buffer = torch.ones(2, requires_grad=True), torch.ones(4)
    fused = recorded(lambda x, y: (x * weight, y.add_(1))[0], torch.ones(2), torch.ones(2))
    for _ in range(4):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            fused(buffer[:2], buffer[2:]).sum().backward()
    with replayed():
        fused(torch.ones(2), torch.ones(2)).sum().backward()


def test_a_saved_weight_that_is_given_another_layout(agree):
    def use(call, net, x):
        loss = call(x).square().sum()
        net.head.weight.data = net.head.weight.data.T.contiguous().T
        loss.backward()

    agree(plain, use)


@pytest.mark.native
def test_no_plan_is_made_for_a_saved_weight_that_is_given_another_shape():
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    product = recorded(lambda x: x * weight, x)(x)
    weight.data = torch.full((1,), 2.0)
    assert grad(product.sum(), (x, weight), retain_graph=True)[0].tolist() == [2, 2, 2]
    assert not product.grad_fn.is_fused


def test_a_gradient_that_the_graph_has_saved(agree):
    def use(call, net, x):
        net.head.bias.grad = x[0]
        return raises(lambda: call(x).sum().backward())

    assert agree(plain, use)


def test_the_loss_of_a_whole_step_cannot_be_differentiated_again():
    net = Net(plain)
    step = recorded(lambda x: ((loss := net(x).sum()).backward(), loss)[1], X)
    with pytest.raises(RuntimeError, match="a second time"):
        step(X).backward()


# oneDNN's LSTM, whose node smallops has to stand in for


def recurrent(net, x):
    output, (_, cell) = net.lstm(x[:, None])
    return output, cell


LSTM_USES = {
    "a hook": lambda net, x, results: net.lstm.weight_hh_l0.register_hook(lambda grad: grad * 2),
    "a write to the input": lambda net, x, results: x.data.add_(1),
    "a write to the weights": lambda net, x, results: [each.data.add_(0.5) for each in net.lstm.parameters()],
    "a write and a hook": lambda net, x, results: (x.data.add_(1), results[0].register_hook(lambda grad: grad * 2)),
    "a second derivative": lambda net, x, results: (
        sum(grad(results[0].sum(), net.lstm.weight_ih_l0_reverse, create_graph=True)[0].square())
        .sum()
        .backward(retain_graph=True)
    ),
    "a batch": lambda net, x, results: x.data.add_(
        grad(results[1], net.lstm.weight_ih_l0, torch.ones(2, 2, 1, 3), True, is_grads_batched=True)[0].sum()
    ),
}


@pytest.mark.parametrize("name", LSTM_USES)
def test_an_lstm(agree, name):
    def use(call, net, x):
        LSTM_USES[name](net, x, results := call(x))
        (results[0].square().sum() + results[1].sum()).backward()

    agree(recurrent, use)


# Passes that begin elsewhere


def test_a_pass_that_is_given_to_the_engine_by_keywords(agree):
    def use(call, net, x):
        options = {"keep_graph": True, "create_graph": True, "allow_unreachable": False, "accumulate_grad": False}
        run = torch.autograd.Variable._execution_engine.run_backward
        [slope] = run(tensors=(call(x),), grad_tensors=(X,), inputs=(net.trunk[0].weight,), **options)
        slope.square().sum().backward()

    agree(plain, use)


def test_a_pass_from_an_edge_to_an_edge(agree):
    def use(call, _, x):
        output, features = results = call(x)
        edges = map(torch.autograd.graph.get_gradient_edge, results)
        return grad(*edges, torch.ones_like(output)), grad(features.sum(), x)

    agree(with_features, use, X.clone().requires_grad_())


def test_a_pass_that_cpp_begins(agree):
    with warnings.catch_warnings(action="ignore"):
        source = "def slope(y: Tensor, x: Tensor):\n  return torch.autograd.grad([y], [x], create_graph=True)[0]\n"
        unit = torch.jit.CompilationUnit(source)

    def use(call, _, x):
        output, features = call(x)
        return grad(unit.slope(output.square().sum(), x).square().sum(), [x, features])

    agree(with_features, use, X.clone().requires_grad_())


@pytest.mark.filterwarnings("ignore:smallops.*saved_tensors_hooks")
def test_a_pass_within_a_checkpoint(agree):
    def use(call, _, x):
        for is_reentrant in (False, True):
            torch.utils.checkpoint.checkpoint(torch.sin, call(x), use_reentrant=is_reentrant).sum().backward()
            torch.utils.checkpoint.checkpoint(call, call(x), use_reentrant=is_reentrant).sum().backward()

    agree(plain, use, X.clone().requires_grad_())


def test_compiled_autograd(agree):
    def use(call, _, x):
        loss = call(x).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()

    agree(plain, use)


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "node_creation_hook"), reason="this torch has no such hooks")
@pytest.mark.filterwarnings("ignore:smallops.*node_creation_hook")
def test_a_hook_that_hears_of_each_new_node(agree):
    def use(call, _, x):
        heard = []
        with torch.autograd.graph.node_creation_hook(heard.append):
            call(x)
        return len(heard)

    assert agree(plain, use) == 8
