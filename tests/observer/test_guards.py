"""Each case needs one guard of capture that nothing else makes up for. `tools.remove_guards` shows which lack one."""

import abc
import collections
import contextlib
import io
import operator
import os
import pickle
import sys
import threading
import time
import types

import numba
import numpy as np
import pytest
import torch
from torch import nn

import smallops
from smallops.observer import allowed, switches
from smallops.observer.call_instructions import CallInstructions
from tests.fusion.support import agree, assert_refused, captured, recorded, recordings, replayed, warns_once

pytestmark = pytest.mark.native

X = torch.arange(6.0)


def outcome(function, *args):
    try:
        return repr(function(*args))
    except (IndexError, KeyError, TypeError, RuntimeError) as error:
        return type(error)


def new_class(*bases, **members):
    return type("Kind", bases, members)


# Each of these gives a program, and a change after which that has another result.

CHANGES = []


def change(make):
    CHANGES.append(make)
    return make


def setting(holder, name, value):
    return lambda: setattr(holder, name, value)


@change
def the_names_of_an_objects_attributes():
    item = new_class()()
    return lambda: len(dir(item)), setting(item, "added", 1)


@change
def a_class_attribute_that_becomes_a_descriptor():
    owner = new_class(member=(kind := new_class())())
    return lambda: owner.member is None, setting(kind, "__get__", lambda *_: None)


@change
def an_inherited_attribute_that_becomes_a_descriptor():
    item = new_class(member=(kind := new_class())())()
    return lambda: item.member is None, setting(kind, "__get__", lambda *_: None)


@change
def a_descriptor_that_comes_before_the_objects_own_attribute():
    item = new_class(member=(kind := new_class(__get__=lambda *_: 2))())()
    item.member = 1
    return lambda: item.member, setting(kind, "__set__", print)


@change
def an_attribute_of_a_base():
    kind = new_class(base := new_class(scale=1))
    item = kind()
    return lambda: super(kind, item).scale, setting(base, "scale", 2)


@change
def a_fallback_for_attributes():
    def refuse(_, name):
        raise AttributeError(name)

    item = (kind := new_class(__getattribute__=refuse))()
    return lambda: getattr(item, "scale", 1), setting(kind, "__getattr__", lambda *_: 2)


@change
def an_operator():
    item = (kind := new_class())()
    return lambda: item == 1, setting(kind, "__eq__", lambda *_: True)


@change
def an_entry_that_is_deleted():
    table = {"weight": [1]}
    return lambda: table["weight"][0], table.clear


@change
def a_way_to_iterate():
    item = (kind := new_class(__iter__=lambda _: iter([1])))()
    return lambda: [*item], setting(kind, "__iter__", lambda _: iter([2]))


@change
def a_way_to_leave_a_block():
    def program():
        with item:
            return 1

    item = (kind := new_class(__enter__=lambda _: None, __exit__=lambda *_: None))()
    return program, setting(kind, "__exit__", None)


@change
def a_fallback_for_keys():
    def program():
        try:
            return table["key"]
        except KeyError:
            return 1

    table = (kind := new_class(dict))()
    return program, setting(kind, "__missing__", lambda *_: 2)


@change
def a_registration():
    abstract = new_class(abc.ABC)
    item = new_class()()
    return lambda: isinstance(item, abstract), lambda: abstract.register(type(item))


@change
def a_view_of_an_array():
    array = np.ones((2, 2))
    return lambda: float(array.T[0, 0]), lambda: array.fill(2)


@change
def an_array_from_a_pickle():
    array = pickle.loads(pickle.dumps(np.ones(2)))
    return lambda: torch.from_numpy(array) + 1, lambda: array.fill(2)


@change
def a_list_for_a_legacy_constructor():
    items = [1.0]
    return lambda: torch.Tensor(items), lambda: items.append(2.0)


@change
def an_empty_list_for_a_tensor():
    items = []
    return lambda: torch.tensor(items), lambda: items.append(2.0)


@change
def the_class_of_a_tuple_of_tensors():
    first, second = (collections.namedtuple("State", fields) for fields in ("hidden cell", "cell hidden"))
    holder = types.SimpleNamespace(state=first(X, -X))
    return lambda: holder.state.hidden + 1, setting(holder, "state", second(X, -X))


@change
def a_length_by_its_method():
    items = [1]
    return lambda: items.__len__(), lambda: items.append(2)


@change
def the_last_item_of_a_list():
    def program():
        items[-1] = 5
        return items[0]

    items = [0, 0]
    return program, items.pop


@change
def attributes_that_compiled_code_formats():
    item = new_class()()
    item.scale = 1
    return lambda: next(map("{0.scale}".format, [item])), setting(item, "scale", 2)


@change
def a_function_that_only_a_library_calls():
    def body():
        return X * holder.scale

    holder = types.SimpleNamespace(scale=1, body=torch.no_grad()(body))
    return lambda: holder.body(), setting(holder, "scale", 2)


def behind_unobserved_code(function):
    """The observer skips these wrappers, and looks into the closure of the outer one only."""
    wrap = torch.overrides.wrap_torch_function(tuple)
    return wrap(wrap(function))


@change
def a_function_that_only_unobserved_code_calls():
    holder = types.SimpleNamespace(scale=1)
    holder.body = behind_unobserved_code(lambda: X * holder.scale)
    return lambda: holder.body(), setting(holder, "scale", 2)


@change
def a_hook_that_is_taken_from_a_later_module():
    net = nn.Sequential(nn.Tanh(), nn.Tanh())
    return lambda: net(X), net[1].register_forward_hook(lambda _, __, result: result * 2).remove


@change
def a_hook_on_a_module_that_only_unobserved_code_calls():
    module = new_class(nn.Module, forward=torch.no_grad()(lambda _: X + 1))()
    holder = types.SimpleNamespace(module=module, call=behind_unobserved_code(module))
    return lambda: (holder.module is None, holder.call()), lambda: module.register_forward_hook(lambda *_: X)


@pytest.mark.filterwarnings("ignore:smallops")
@pytest.mark.parametrize("make", CHANGES)
def test_a_change(make):
    program, alter = make()
    before = outcome(fused := recorded(program))
    alter()
    assert before != outcome(fused) == outcome(program)


@pytest.mark.parametrize("add", [lambda weight, _: weight + 1, lambda weight, n: weight + n])
def test_an_operator_of_parameters(add, monkeypatch):
    weight = nn.Parameter(X, requires_grad=False)
    fused = smallops.fuse(lambda n: add(weight, n))
    for n in range(5):
        fused(n)
    monkeypatch.setattr(nn.Parameter, "__add__", lambda *_: 0)
    assert fused(5) == 0


# Numbers that change


DOUBLE = numba.njit(lambda n: 2 * n)


def within_bounds(n):
    try:
        return X[8 - n]
    except IndexError:
        return None


class Threshold:
    value = 0

    def __eq__(self, other):
        return other == self.value

    __hash__ = None


@pytest.mark.filterwarnings("ignore:smallops")
@pytest.mark.parametrize(
    "program",
    [
        lambda n: isinstance(2 ** (3 - n), int),
        lambda n: (n.__class__, (2 ** (3 - n)).__class__),
        lambda n: bytes(np.float64(n).data),
        lambda n: bytes(np.generic.data.__get__(np.float64(n))),
        lambda n: bytes(object.__getattribute__(np.float64(n), "data")),
        lambda n: len({n: 0, 4: 0}),
        lambda n: X.clamp(max(n, 2) * 1.0, max(n, 2) * 2.0 - 2),
        lambda n: X[n % 2 : 6 : 1 + n // 4],
        lambda n: (n == X, n == X),
        lambda n: smallops.cumsum(X.view(2, 3), n % 2),
        lambda n: torch.tensor([1.0, 2.0], dtype=torch.float64) * n,
        lambda n: torch._C._nn._parse_to(n * 1.0 if n < 4 else n * 1j)[1],
        lambda n: (DOUBLE(n), n + 1),
        lambda n: X[n % 2 : n % 2 + 2 * (step := 1 + n // 4) : step] + 1,
        lambda n: torch._C._infer_size(torch.Size([n]), torch.Size([1])),
        lambda n: smallops.rl.n_step_returns(X, X, X > 9, gamma=0.5, n=n + 1),
        within_bounds,
    ],
)
@pytest.mark.parametrize("numbers", [(0, 1, 2, 2, 2, 3, 4, 5), (1, 2, 2, 2, 3)], ids=["two runs differ", "they agree"])
def test_a_number(program, numbers):
    fused = smallops.fuse(program)
    for n in numbers:
        assert outcome(fused, n) == outcome(program, n)


@pytest.mark.parametrize("compare", [lambda n, other: n == other, lambda n, other: other == n])
def test_a_number_beside_an_object(compare):
    other = Threshold()
    fused = smallops.fuse(lambda n: compare(n, other), strict=True)
    assert [fused(n) for n in range(1, 6)] == [False] * 5
    with replayed():
        assert not fused(6)
    other.value = 7
    assert fused(7)


def test_a_number_that_compiled_code_is_lent_and_that_no_later_instruction_looks_for(monkeypatch):
    monkeypatch.setattr(CallInstructions, "look", lambda self, handler, *args: handler(self, *args))
    fused = smallops.fuse(lambda n: DOUBLE(n))
    assert [fused(n) for n in (1, 2, 2, 2, 3)] == [2, 4, 4, 4, 6]


class Absorbing:
    __array_ufunc__ = None
    __add__ = __radd__ = lambda *_: 1.0


@pytest.mark.parametrize("add", [lambda array, other: array + other, lambda array, other: other + array])
def test_an_array_beside_an_object_is_not_arithmetic(add):
    other = Absorbing()
    with warns_once("numpy", "a NumPy array that changes"):
        smallops.fuse(lambda array: add(array, other))(np.ones(2))


def test_arithmetic_on_constants_is_not_replayed():
    scale = 3.0
    assert not captured(lambda x: x * (scale * 2), X).arithmetic.operations


def test_a_query_that_takes_a_number(monkeypatch):
    monkeypatch.setattr(allowed, "_QUERIES", {os.strerror})
    fused = smallops.fuse(lambda n: os.strerror(n))
    for n in (1, 2, 2, 2, 3):
        assert fused(n) == os.strerror(n)


# What is replayed


@pytest.mark.parametrize("function", [torch.from_numpy, numba.njit(lambda array: array[0] * 2)])
def test_what_map_calls_is_observed(function):
    arrays = [np.ones(2)]
    agree(lambda: lambda x: x + next(map(function, arrays)), lambda: [[X[:2]]] * 4)


def test_more_tensors_than_there_are_variables():
    holder = types.SimpleNamespace(**{f"x{index}": torch.ones(1) for index in range(1100)})
    agree(lambda: lambda: len([getattr(holder, f"x{index}") for index in range(1100)]), lambda: [()] * 4)


def test_an_argument_that_comes_to_have_a_gradient():
    fused = smallops.fuse(lambda weight: (weight * 2).sum().backward(), strict=True)
    for _ in range(4):
        fused(weight := nn.Parameter(X))
    fused(weight)
    assert weight.grad.tolist() == [4] * 6


def test_an_argument_whose_gradient_is_read_and_that_comes_to_be_no_leaf():
    fused = recorded(lambda x: x.grad is None, X.clone().requires_grad_())
    with pytest.warns(UserWarning, match="not a leaf"), recordings() as made:
        assert fused(WEIGHT * 1)
    assert made


def test_an_argument_that_is_differentiated_and_that_comes_to_be_no_leaf():
    def program(x):
        with torch._C.DisableTorchFunction():  # so that the recording does not hear that it builds a graph
            loss = (x * 2).sum()
        with torch.no_grad():
            return torch.autograd.grad(loss, x)

    fused = recorded(program, X.clone().requires_grad_())
    with warns_once("outer-graph"):
        fused(WEIGHT * 1)


def test_two_lists_that_become_one():
    def program(first, second):
        first.append(1)
        return len(second)

    fused = smallops.fuse(program, strict=True)
    assert [fused([], []) for _ in range(4)] == [0] * 4
    assert fused(items := [], items) == 1


def test_a_write_to_an_argument_that_comes_to_share_a_version():
    def program(saved, written):
        product = WEIGHT[:3] * saved
        written.add_(1)
        return product

    fused = recorded(program, torch.ones(3), torch.ones(3))
    memory = torch.ones(6)
    with recordings() as made, pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fused(memory[:3], memory[3:]).sum().backward()
    assert made


# What runs as written


def with_a_view_of(leaf):
    return lambda: leaf.detach().requires_grad_().view(-1)


def without_the_function_mode():
    with torch._C.DisableTorchFunction():
        return X.tolist()


def swallowing(function):
    def program():
        with contextlib.suppress(RuntimeError, TypeError):
            function()

    return program


def writing_to_a_constant_array():
    torch.from_numpy(array := np.ones(6, np.float32)).add_(X)
    array[:] = 1


def writing_beside_another_tensor():
    other = torch.from_numpy((product := X * 2).numpy())
    product.add_(1)
    return other + 1


def with_two_counters():
    data = (product := X * 2).data
    return product, data, data.detach()


def with_a_view_of_a_weight_that_it_freezes():
    view = FROZEN.requires_grad_()[:3]
    FROZEN.requires_grad_(False)
    return view


def going_back_to(state):
    return lambda: (torch.get_rng_state(), torch.set_rng_state(state))


WEIGHT = nn.Parameter(X.clone())
FROZEN = nn.Parameter(X.clone(), requires_grad=False)
LOCK = threading.Lock()
COUNTER = (each for each in range(100))
TABLE = {}
PAIR = [nn.Tanh(), nn.Tanh()]
NESTED = types.SimpleNamespace(inner=types.SimpleNamespace(scale=1))
PRINTING = numba.njit(lambda: print())
REFUSED = [
    ("compiled-call", "has compiled code call", lambda: operator.call(time.time)),
    ("compiled-call", "has compiled code call `type`", lambda: operator.call(type, X)),
    ("compiled-call", "which Numba compiled", lambda: PRINTING()),
    ("hidden-state", "makes a `StringIO`", lambda: io.StringIO().getvalue()),
    ("hidden-state", "a lock", lambda: f"{LOCK}"),
    ("hidden-state", "the iterator", lambda: COUNTER.send(None)),
    ("hidden-state", "which exception", lambda: sys.exc_info()[0]),
    ("hidden-state", "`str.format` look up", lambda: "{0.inner.scale}".format(NESTED)),  # noqa: UP030, UP032
    ("hidden-state", "`str.format` look up", lambda: "{0[0].inner}".format([NESTED])),  # noqa: UP030, UP032
    ("state-change", "TABLE", lambda: TABLE.__setitem__(object(), 1)),
    ("state-change", "PAIR", lambda: PAIR.insert(0, PAIR.pop())),
    ("raw-values", "`.tolist`", without_the_function_mode),
    ("generator", "sets the state", swallowing(lambda: torch.set_rng_state(None))),
    ("numpy", "NumPy write", lambda: np.cumsum(X.numpy(), 0, None, np.ones(6, np.float32))),
    ("numpy", "a subclass", lambda: torch.tensor(np.ma.ones(2))),
    ("numpy", "uses `.numpy`", lambda: X.half().numpy()),
    ("numpy", "uses `.numpy`", swallowing(lambda: WEIGHT.numpy())),
    ("numpy", "whose memory is a NumPy array's", writing_to_a_constant_array),
    ("numpy", "whose memory is a NumPy array's", writing_beside_another_tensor),
    ("result", "has a key", lambda: {object(): 1}),
    ("result", "only some of its other results", with_two_counters),
    ("result", "a view of a tensor that did not", with_a_view_of(X)),
    ("result", "a view of a tensor that did not", with_a_view_of(WEIGHT)),
    ("result", "a view of a tensor that did not", with_a_view_of_a_weight_that_it_freezes),
]


@pytest.mark.parametrize(("code", "words", "program"), REFUSED)
def test_an_obstacle(code, words, program):
    assert_refused(code, words, program)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_result_that_needs_grad_where_the_caller_wants_none(mode):
    def program():
        with torch.inference_mode(False), torch.enable_grad():
            return WEIGHT * 2

    with mode(), torch.set_grad_enabled(mode is torch.inference_mode):
        assert_refused("result", "another grad mode", program)


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_generator_that_is_set_to_where_it_is(is_copied):
    state = torch.get_rng_state()
    program = (lambda: torch.set_rng_state(state.clone())) if is_copied else going_back_to(state)
    assert_refused("generator", "sets the state", program)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_function_that_seeds():
    seed = torch.jit.CompilationUnit("def seed():\n    torch.manual_seed(1)\n    return 1\n").seed
    assert_refused("compiled-call", "prints, saves or seeds", lambda: seed())


@pytest.mark.parametrize(("query", "args"), [(time.gmtime, (0,)), (os.access, (bytearray(b"."), os.R_OK))])
def test_a_query_that_no_guard_could_repeat(query, args, monkeypatch):
    monkeypatch.setattr(allowed, "_QUERIES", {query})
    assert_refused("compiled-call", "whose answer it cannot watch", swallowing(lambda: query(*args)))


@pytest.mark.parametrize("builds", [False, True])
def test_anomaly_mode(builds):
    with torch.autograd.set_detect_anomaly(True):
        assert_refused("mode", "anomaly mode", lambda: (WEIGHT * 2).sum().backward() if builds else WEIGHT * 2)


def test_a_step_that_is_for_torch():
    optimizer = smallops.optim.SGD([nn.Parameter(X.clone())], 0.1, differentiable=True)
    assert_refused("hook", "capturable, differentiable or scaled", lambda: optimizer.step())


def test_a_hook_that_hears_of_each_new_node(monkeypatch):
    def has_no_hooks():
        return not hooks

    hooks = []
    monkeypatch.setattr(switches, "_node_creation_query", lambda: has_no_hooks)  # as newer releases of torch have it
    fused = recorded(lambda: WEIGHT * 2)
    hooks.append(print)
    with warns_once("mode", "node_creation_hook"):
        fused()


def test_ops_that_are_made_out_of_sight_of_the_dispatch_mode(monkeypatch):
    def program():
        mode = torch._C._pop_torch_dispatch_stack(None)
        total.add_(1)
        torch._C._push_on_torch_dispatch_stack(mode)

    total = torch.zeros(1)
    monkeypatch.setattr(
        allowed, "_COVERED", {*allowed._COVERED, "_pop_torch_dispatch_stack", "_push_on_torch_dispatch_stack"}
    )
    with warns_once("mode", "enters a torch mode"):
        smallops.fuse(program)()
