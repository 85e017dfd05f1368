"""Fused nodes stand up to threads, long chains and a failed probe, and leak nothing."""

import gc
import pickle
import sys
import threading
import weakref

import pytest
import torch
from torch.autograd import grad
from torch.testing import assert_close

import smallops
from smallops.autograd import cpp, engine, gate
from smallops.native.abi import autograd_probe
from smallops.native.abi.autograd import FACTS
from smallops.native.abi.search import ProbeError, word_at
from smallops.native.runtime.autograd.graph_order import MAX_PORTS
from tests.autograd.support import Net, X, is_fused, plain, with_features
from tests.fusion.support import recorded, replayed, warns_once
from tests.patching.support import impatient, reasons


def test_threads_that_go_back_through_one_node_while_it_expands():
    net = Net(plain)
    fused, [expected] = recorded(net, X), grad(net(X).sum(), net.head.weight)
    wanted, found = [*net.trunk.parameters(), *net.head.parameters()], []

    def work(loss, makes_graph):
        found.extend(grad(loss, wanted, retain_graph=True, create_graph=makes_graph)[-2] for _ in range(10))

    for _ in range(10):
        loss = fused(X).sum()
        threads = [threading.Thread(target=work, args=(loss, each)) for each in (False, False, True)]
        [each.start() for each in threads], [each.join() for each in threads]
    assert_close(found, [expected] * 300)


@pytest.mark.parametrize("length", [50_000, 140_000])
def test_a_long_chain_of_nodes_can_be_differentiated_and_dropped(length):
    weight = torch.ones(2, requires_grad=True)
    fused, state = recorded(lambda state: state * weight, weight * 1), weight * 1
    for _ in range(length):
        state = fused(state)
    if length < 100_000:
        state.sum().backward(retain_graph=True)
        assert weight.grad.tolist() == [length + 1] * 2
    del state


@pytest.mark.native
def test_a_graph_too_large_for_the_survey():
    net, order = Net(plain), []
    total = recorded(net, X)(X)
    for _ in range(140_000):
        total = -total
    for name, each in net.named_parameters():
        each.register_hook(lambda _, name=name: order.append(name))
    total.sum().backward()
    net(X).sum().backward()
    assert order[:6] == order[6:]


@pytest.mark.native
def test_a_root_whose_node_has_too_many_results_for_the_survey():
    weight = torch.ones(1, requires_grad=True)
    cube = recorded(lambda: weight * weight * weight)()
    root = cube.expand(MAX_PORTS + 1).unbind()[0]
    grad(root, weight, create_graph=True)
    assert not cube.grad_fn.is_fused


def test_hooks_that_were_removed_or_unpickled_do_not_count():
    net = pickle.loads(pickle.dumps(Net(plain)))
    net.head.bias.register_hook(print).remove()
    net.head.bias.register_post_accumulate_grad_hook(print).remove()
    fused = recorded(net, X)
    with replayed():
        for _ in range(40):
            fused(X).sum().backward()


def test_a_hook_that_is_there_at_every_pass_sends_the_function_back_to_torch():
    net = Net(plain)
    net.head.bias.register_hook(lambda grad: grad)
    fused = recorded(net, X)
    with warns_once("hook", "keep needing torch's own nodes"):
        for _ in range(40):
            fused(X).sum().backward()
    assert not is_fused(fused(X))


@pytest.mark.native
def test_where_native_code_cannot_make_a_node_torch_does(agree, monkeypatch):
    def use(call, _, x):
        call(x)[0].sum().backward()
        grad(call(x)[0].square().sum(), x, create_graph=True)[0].sum().backward()

    cpp.load()
    monkeypatch.setattr(FACTS, "can_make_nodes", False, raising=False)
    agree(with_features, use, X.clone().requires_grad_())


@pytest.mark.native
@pytest.mark.parametrize("step", ["_probe_leaves", "_probe_python_nodes", "_probe_copy_slices", "symbol_address"])
def test_if_the_probe_fails_a_function_with_gradients_runs_as_written(step, monkeypatch):
    def fail(*_):
        raise ProbeError("it failed")

    gate.install()
    monkeypatch.setattr(autograd_probe, step, fail)
    monkeypatch.setattr(cpp, "_probed", cpp._probed.__wrapped__)
    net = Net(plain)
    for fused in map(smallops.fuse, (net, lambda x: net(x).sum().backward())):
        with warns_once("unsupported", "cannot read this torch's graphs"):
            [fused(X) for _ in range(4)]


@pytest.mark.native
def test_nodes_leak_nothing():
    net, x = Net(lambda net, x: (*plain(net, x).unbind(), net.trunk(x).T)), X.clone().requires_grad_()
    fused = recorded(net, x)

    def counts(calls, makes_graph):
        for _ in range(calls):
            grad(sum(each.sum() for each in fused(x)), x, create_graph=makes_graph, retain_graph=True)
        gc.collect()
        return [(each._use_count(), word_at(each.untyped_storage()._cdata + 8)) for each in (x, *net.parameters())]

    assert counts(200, False) == counts(200, False) == counts(2, True)


@pytest.mark.native
def test_ctrl_c_anywhere_in_a_pass_leaves_all_gradients_or_none():
    weights = [torch.ones(2, requires_grad=True) for _ in range(3)]

    def run(calls_left):
        """Return whether the pass ends before the interrupt, which comes as a real one does: when a call returns."""

        def interrupt(frame, event, _):
            nonlocal calls_left
            if event == "c_return" and frame.f_code.co_filename == engine.__file__:
                calls_left -= 1
                if not calls_left:
                    raise KeyboardInterrupt

        for each in weights:
            each.grad = None
        loss = (weights[0] * weights[1] * weights[2]).sum()
        try:
            sys.setprofile(interrupt)
            loss.backward()
        except KeyboardInterrupt:
            assert (torch.is_grad_enabled(), gc.isenabled()) == (True, True)
            return False
        finally:
            sys.setprofile(None)
        return True

    with impatient():
        for _ in range(4):
            run(-1)
        with smallops.profile() as profile:
            count = 1
            while not run(count):
                assert len({each.grad is None for each in weights}) == 1
                count += 1
    assert count > 10
    assert "it runs by plans" in reasons(profile, "backward")


@pytest.mark.native
def test_a_finalizer_of_a_saved_tensor_sees_what_it_would_in_torch():
    weight, seen = torch.ones(2, requires_grad=True), []

    def step():
        saved = torch.ones(2)
        weakref.finalize(saved, lambda: seen.append((gc.isenabled(), torch.is_grad_enabled())))
        loss = (weight * saved).sum()
        del saved
        loss.backward()

    step()
    with impatient(), smallops.profile() as profile:
        for _ in range(4):
            step()
    assert seen == [seen[0]] * 5
    assert "it runs by plans" in reasons(profile, "backward")
