"""A recording keeps alive nothing that the program has dropped, and does not go by addresses."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import gc
import operator
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import smallops
from smallops.system.interruptions import collector_paused
from tests.fusion.support import recorded, recordings, replayed, warns_once
from tests.patching import support as patching
from tests.support import NATIVE

pytestmark = pytest.mark.native

X = torch.ones(2)
PART = contextvars.ContextVar("part")
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(slots=True)
class Slotted:
    part: object


def closure(part):
    return lambda x: part(x)


def with_a_default(part):
    return lambda x, part=part: part(x)


def in_a_local(part):
    local = threading.local()
    local.part = part
    return local


def in_a_context(part):
    PART.set(part)
    return PART


def cached(part, maxsize=8):
    """Only the cache has it."""
    function = functools.lru_cache(maxsize)([part].pop)
    function()
    return function


def as_a_key_of_a_cache(part):
    function = functools.lru_cache(lambda _: 2)
    function(part)
    return part, function


def parametrized(layer):
    return nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())


# How a program may keep a layer, and then use it.
WAYS = [
    (lambda layer: layer, lambda kept, x: kept(x)),
    (lambda layer: layer.forward, lambda kept, x: kept(x)),
    (lambda layer: layer.weight, lambda kept, x: kept @ x),
    (lambda layer: layer.weight.detach().requires_grad_(), lambda kept, x: kept @ x),
    (lambda layer: layer.weight.detach().numpy(), lambda kept, x: torch.from_numpy(kept) @ x),
    (lambda layer: layer.weight.detach().numpy(), lambda kept, x: torch.from_numpy(kept @ x.numpy())),
    (lambda layer: [layer], lambda kept, x: kept[0](x)),
    (lambda layer: (1, (layer,)), lambda kept, x: kept[1][0](x)),
    (lambda layer: Pair(layer, 2), lambda kept, x: kept.first(x) * kept.second),
    (lambda layer: {"layer": layer}, lambda kept, x: sum(each(x) for each in kept.values())),
    (lambda layer: {layer.weight: 2}, lambda kept, x: sum(key @ x * value for key, value in kept.items())),
    (lambda layer: collections.OrderedDict(a=layer, b=layer), lambda kept, x: [each(x) for each in kept.values()][1]),
    (lambda layer: types.SimpleNamespace(part=layer), lambda kept, x: kept.part(x)),
    (lambda layer: np.array([layer]), lambda kept, x: kept[0](x)),
    (Slotted, lambda kept, x: kept.part(x)),
    (functools.partial, lambda kept, x: kept(x)),
    (closure, lambda kept, x: kept(x)),
    (with_a_default, lambda kept, x: kept(x)),
    (lambda layer: with_a_default(layer.weight.mv), lambda kept, x: kept(x)),
    (lambda layer: lambda x, *, weight=layer.weight: weight @ x, lambda kept, x: kept(x)),
    (lambda layer: functools.partial(torch.mv, layer.weight), lambda kept, x: kept(x)),
    (lambda layer: functools.partial(torch.mul, other=layer.weight.detach()), lambda kept, x: kept(x)),
    (lambda layer: in_a_local(layer.weight), lambda kept, x: kept.part @ x),
    (lambda layer: cached(layer.weight), lambda kept, x: kept() @ x),
    (lambda layer: cached(layer.weight, None), lambda kept, x: kept() @ x),
    (lambda layer: {"layer": layer}.values(), lambda kept, x: sum(each(x) for each in kept)),
    (lambda layer: types.MappingProxyType({"weight": layer.weight}), lambda kept, x: kept["weight"] @ x),
    (lambda layer: staticmethod(layer.forward), lambda kept, x: kept.__func__(x)),
    (as_a_key_of_a_cache, lambda kept, x: x * kept[1](kept[0])),
    (lambda layer: {layer: 2, "layer": layer}, lambda kept, x: x * kept[kept["layer"]]),
]

# A recording could not come to these without keeping them.
HIDDEN_WAYS = [
    (lambda layer: collections.deque([layer]), lambda kept, x: kept[0](x)),
    (lambda layer: {layer.weight}, lambda kept, x: sum(each @ x for each in kept)),
    (lambda layer: frozenset([layer.weight]), lambda kept, x: sum(each @ x for each in kept)),
    (lambda layer: layer.weight, lambda kept, x: x * (id(kept) > 0)),
    (lambda layer: layer.weight, lambda kept, x: {kept: x + 1}),
    (lambda layer: (layer, {}), lambda kept, x: kept[1].update({kept[0]: 1})),
]


def watched_layer():
    """Return a layer, and what tells whether its weights are still in memory."""
    memory = np.random.rand(2, 2).astype(np.float32)
    layer = nn.Linear(2, 2, bias=False)
    layer.weight = nn.Parameter(torch.from_numpy(memory))
    return layer, weakref.ref(memory)


@pytest.mark.parametrize(("keep", "use"), WAYS)
@pytest.mark.parametrize("calls", [1, 4])
def test_what_is_replaced_dies_at_once(keep, use, calls):
    holder = types.SimpleNamespace()
    fused = smallops.fuse(lambda x: use(holder.kept, x) + 1, strict=True)
    with collector_paused():
        for _ in range(2):
            layer, memory = watched_layer()
            holder.kept = keep(layer)
            del layer
            for index in range(calls):
                with replayed() if index == 3 else contextlib.nullcontext():
                    assert_close(fused(X), use(holder.kept, X) + 1)
            holder.kept = None
            assert memory() is None


@pytest.mark.parametrize(("keep", "use"), HIDDEN_WAYS)
def test_what_would_stay_alive_is_not_recorded(keep, use):
    layer, memory = watched_layer()
    holder, fused = types.SimpleNamespace(kept=keep(layer)), smallops.fuse(lambda x: use(holder.kept, x))
    with collector_paused(), warns_once("keeps-alive"):
        for _ in range(4):
            fused(X)
        layer = holder.kept = None
        assert memory() is None


@pytest.mark.parametrize(
    ("keep", "use", "drop"),
    [
        (in_a_context, lambda kept, x: kept.get() @ x, lambda kept: kept.set(None)),
        (in_a_local, lambda kept, x: kept.part @ x, lambda kept: vars(kept).clear()),
        (cached, lambda kept, x: kept() @ x, lambda kept: kept.cache_clear()),
        (with_a_default, lambda kept, x: kept.__defaults__[0] @ x, lambda kept: setattr(kept, "__defaults__", None)),
    ],
)
def test_what_a_lasting_holder_drops_dies_at_once(keep, use, drop):
    layer, memory = watched_layer()
    kept = keep(layer.weight)
    with collector_paused():
        fused = recorded(lambda x: use(kept, x), X)
        with replayed():
            assert_close(fused(X), layer(X))
        del layer
        drop(kept)
        assert memory() is None


def test_what_a_dict_gains_behind_its_view_dies():
    layer, memory = watched_layer()
    holder = types.SimpleNamespace(view=(parts := {}).values())
    fused = recorded(lambda x: x + len(holder.view), X)
    parts["weight"] = layer.weight
    del layer, parts, holder.view
    assert memory() is None
    assert fused


class Row(tuple):
    pass


def a_module():
    (module := types.ModuleType("made")).scale = 2
    return module


@pytest.mark.filterwarnings("ignore:smallops")
@pytest.mark.parametrize(
    ("make", "read", "store"),
    [
        (lambda: collections.deque([[2]]), lambda it: it[0][0], lambda it, layer: it[0].append(layer)),
        (lambda: collections.deque([{"k": 2}]), lambda it: it[0]["k"], lambda it, layer: it[0].update(layer=layer)),
        (lambda: Row([2]), lambda it: it[0], lambda it, layer: setattr(it, "layer", layer)),
        (a_module, lambda it: it.scale, lambda it, layer: setattr(it, "layer", layer)),
    ],
)
def test_what_an_object_gains_after_a_recording_dies_with_it(make, read, store):
    layer, memory = watched_layer()
    holder = types.SimpleNamespace(it=make())
    fused = smallops.fuse(lambda x: x * read(holder.it))
    assert all(fused(X).equal(X * 2) for _ in range(4))
    store(holder.it, layer)
    del layer, holder.it
    assert memory() is None


def test_what_a_slot_gains_behind_a_wrapper_dies():
    class Slotted:
        __slots__ = ("item",)

    layer, memory = watched_layer()
    holder = types.SimpleNamespace(wrapper=slice(slotted := Slotted()))
    fused = smallops.fuse(lambda x: x + (holder.wrapper is None))
    with warns_once("keeps-alive"):
        for _ in range(4):
            fused(X)
    slotted.item = layer
    del layer, slotted, holder.wrapper
    assert memory() is None


WRAPPERS = [ValueError, slice, iter, operator.itemgetter, lambda items: items.__len__]
WRAPPERS += [lambda items: slice(functools.partial(len, items)), lambda items: slice((items,)), enumerate]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_what_a_list_gains_behind_a_wrapper_dies(wrap):
    layer, memory = watched_layer()
    holder = types.SimpleNamespace(wrapper=wrap(items := []))
    fused = smallops.fuse(lambda x: x + (holder.wrapper is None))
    with warns_once("keeps-alive"):
        for _ in range(4):
            fused(X)
    items.append(layer)
    del layer, items, holder.wrapper
    assert memory() is None


def test_a_property_that_gains_a_setter():
    class Holder:
        factor = property(lambda self: 2)

    holder = Holder()

    def scale(x):
        with contextlib.suppress(AttributeError):
            holder.factor = 5
            return x * 7
        return x * holder.factor

    fused = recorded(scale, X)
    Holder.factor = Holder.factor.setter(lambda self, value: None)
    assert_close(fused(X), X * 7)


def test_a_parametrized_layer_dies():
    layer, memory = watched_layer()
    holder = types.SimpleNamespace(layer=parametrized(layer))
    fused = recorded(lambda x: holder.layer(x), X)
    with replayed():
        assert_close(fused(X), layer(X))
    layer = holder.layer = None
    gc.collect()  # its class refers to it
    gc.collect()
    assert memory() is None


def test_a_kernel_dies():
    holder = types.SimpleNamespace(kernel=smallops.kernel(lambda x: x * 2))
    fused = recorded(lambda x: holder.kernel(x), X)
    kernel = weakref.ref(holder.kernel)
    holder.kernel = torch.neg
    assert kernel() is None
    assert_close(fused(X), -X)


def test_an_argument_dies_though_the_call_differentiated_an_alias():
    fused = smallops.fuse(lambda x: torch.autograd.grad((x := x.detach().requires_grad_()).sum(), x), strict=True)
    for _ in range(4):
        memory = weakref.ref(array := np.ones(2))
        fused(torch.from_numpy(array))
        del array
        assert memory() is None


def test_a_partial_whose_state_is_set():
    scale = functools.partial(torch.mul, 2)
    fused = recorded(lambda x: scale(x), X)
    scale.__setstate__((torch.add, (2,), {}, None))
    assert_close(fused(X), X + 2)


def test_what_a_call_has_stored_returned_and_appended_to():
    def program(agent, x):
        agent.steps += 1
        agent.latest = agent.layer(x)
        agent.log.append(agent.layer)
        return agent.layer, agent.latest

    fused = smallops.fuse(program, strict=True)
    with collector_paused():
        agent = nn.Module()
        (layer, memory) = watched_layer()
        agent.steps = 0
        agent.layer = layer
        agent.log = []
        for index in range(6):
            with replayed() if index == 5 else contextlib.nullcontext():
                assert fused(agent, X)[0] is layer
        assert (agent.steps, agent.log) == (6, [layer] * 6)
        del agent, layer
        assert memory() is None


def test_a_training_step():
    def step(run):
        run.optimizer.zero_grad()
        run.layer(X).square().sum().backward()
        run.optimizer.step()

    fused = smallops.fuse(step, strict=True)
    (layer, memory) = watched_layer()
    torch.optim.Adam(nn.Linear(1, 1).parameters())  # the first in a process is kept by a traceback of torch's imports
    with collector_paused():
        run = nn.Module()
        run.layer = layer
        run.optimizer = torch.optim.Adam(layer.parameters())
        for index in range(5):
            with replayed() if index == 4 else contextlib.nullcontext():
                fused(run)
        del run, layer
        assert memory() is None


def test_a_teacher_behind_a_weak_reference():
    teacher = nn.Linear(2, 2)
    reference = weakref.ref(teacher)
    fused = recorded(lambda x: x + 1 if reference() is None else reference()(x), X)
    del teacher
    assert fused(X).tolist() == [2, 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda value: {"scale": value, "other": torch.nn.Parameter(X)},
        lambda value: collections.defaultdict(int, scale=value),
    ],
)
def test_another_container_with_the_same_contents_needs_no_recording(make):
    holder = types.SimpleNamespace(settings=make(2))
    fused = recorded(lambda x: x * holder.settings["scale"], X)
    with replayed():
        for _ in range(5):
            holder.settings = None  # so that the next may well get its address
            holder.settings = make(2)
            assert fused(X).tolist() == [2, 2]
    holder.settings = None
    holder.settings = make(3)
    assert fused(X).tolist() == [3, 3]


def test_a_parameter_that_is_replaced_needs_no_recording():
    layer = nn.Linear(2, 2)
    fused = recorded(lambda: layer.zero_grad() or layer(X).sum().backward())
    layer.weight = nn.Parameter(torch.ones(2, 2))
    layer.weight.grad = torch.zeros(2, 2)
    with replayed():
        fused()
    assert layer.weight.grad.tolist() == [[1, 1], [1, 1]]
    layer.weight = nn.Parameter(torch.ones(2, 2))
    layer.weight.grad = torch.zeros(2, 2)
    layer.weight.register_hook(lambda grad: 2 * grad)
    with pytest.warns(RuntimeWarning, match=r"\[hook\]"):
        fused()
    assert layer.weight.grad.tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize(
    ("make", "other"),
    [
        (lambda: [2], lambda: {0: 3}),
        (lambda: {0: 2}, lambda: collections.Counter({0: 3})),
        (lambda: (2, []), lambda: (3, [])),
        (lambda: (2, []), lambda: (3,)),
    ],
)
@pytest.mark.parametrize("in_a_cell", [False, True])
def test_a_container_of_another_kind(make, other, in_a_cell):
    kept, holder = make(), {"kept": make()}
    fused = recorded((lambda x: x * kept[0]) if in_a_cell else (lambda x: x * holder["kept"][0]), X)
    kept = holder["kept"] = None
    kept = other()
    holder["kept"] = other()
    assert fused(X).tolist() == [3, 3]


def test_containers_that_become_one_and_then_two():
    def program(x):
        holder.first["scale"] = 3
        return x * holder.second["scale"]

    holder = types.SimpleNamespace(first={"scale": 3}, second={"scale": 2})
    fused = recorded(program, X)
    holder.first = holder.second = {"scale": 2}
    assert [fused(X).sum() for _ in range(4)] == [6] * 4
    holder.first, holder.second = {"scale": 3}, {"scale": 3}
    holder.second = holder.first
    fused(X), fused(X), fused(X)
    holder.second = {"scale": 2}
    assert fused(X).sum() == 4


@pytest.mark.parametrize(
    ("keep", "use"),
    [
        (lambda weight: functools.partial(torch.mul, weight), lambda kept, _: kept(2)),
        (lambda weight: weight.mul, lambda kept, _: kept(2)),
        (lambda weight: lambda weight=weight: weight, lambda kept, _: kept()),
        (in_a_local, lambda kept, _: kept.part),
        (in_a_context, lambda kept, _: kept.get()),
        (cached, lambda kept, _: kept()),
        (lambda weight: {weight: 1}, lambda kept, weight: kept.get(weight, 5)),
        (lambda weight: (weight,), lambda kept, weight: kept[0] is weight),
    ],
)
@pytest.mark.parametrize("starts_apart", [False, True])
@pytest.mark.filterwarnings("ignore:smallops")
@torch.no_grad()
def test_a_parameter_that_is_also_reached_in_another_way(keep, use, starts_apart):
    def program():
        return holder.weight + use(holder.kept, holder.weight)

    weights = [nn.Parameter(X), nn.Parameter(3 * X)]
    holder = types.SimpleNamespace(weight=weights[starts_apart], kept=keep(weights[0]))
    fused = recorded(program)
    holder.weight = weights[not starts_apart]
    assert_close(fused(), program())


def test_a_defaultdict_with_another_factory():
    fused = smallops.fuse(lambda: holder.table["key"], strict=True)
    holder = types.SimpleNamespace()
    for factory in [int] * 4 + [str]:
        holder.table = collections.defaultdict(factory)
        assert fused() == factory()


def test_a_tensor_that_gains_a_history():
    holder = types.SimpleNamespace(weight=torch.ones(2, requires_grad=True))
    leaf = torch.ones(2, requires_grad=True)
    fused = recorded(lambda x: (x * holder.weight).tanh().exp().sum(), X)
    holder.weight = leaf * 2
    assert_close(*(torch.autograd.grad(each(X), leaf, retain_graph=True) for each in (fused, fused.__wrapped__)))


def test_an_address_that_the_program_uses():
    holder = types.SimpleNamespace(items=set())
    fused = recorded(lambda: id(holder.items))
    first = holder.items
    holder.items = set()
    assert fused() == id(holder.items) != id(first)


def test_parameters_can_still_be_swapped():
    layer = nn.Linear(2, 2)
    fused = recorded(torch.no_grad()(layer), X)
    torch.utils.swap_tensors(layer.bias, nn.Parameter(torch.zeros(2)))
    assert_close(fused(X), layer(X))


def test_an_agent_that_refers_to_itself():
    def run():
        class Local(patching.Agent):
            def act(self, x):
                return self.parents[0].body(x).tanh() * agent.scale

        agent = Local()
        agent.scale = 2
        agent.parents = (agent,)
        agent.body.register_forward_hook(lambda _, __, result: result * agent.scale)
        patching.warm(lambda: agent.act(patching.X))
        assert patching.replayed(lambda: agent.act(patching.X)) == {"Local.act"}
        return weakref.ref(agent)

    with patching.impatient():
        with recordings() as made:
            agent = run()
        gc.collect()
        assert agent() is None
    assert bool(made) == NATIVE


def keyed_by_a_layer(agent):
    results = {}
    agent.body[0].register_forward_hook(lambda layer, _, result: results.update({layer: result.detach()}))
    agent.body[0].owner = [agent]


def in_a_partial(agent):
    agent.body.register_forward_hook(functools.partial(lambda *args, owner: args[2] * owner.training, owner=agent))


def in_a_cache(agent):
    scale = functools.lru_cache(8)(types.MethodType(lambda _, size: torch.ones(size), agent))
    agent.body.register_forward_hook(lambda _, __, result: result * scale(3))


def in_a_deque(agent):
    agents = collections.deque([agent])
    agent.body.register_forward_hook(lambda _, __, result: result * agents[0].training)


@pytest.mark.parametrize("prepare", [keyed_by_a_layer, in_a_partial, in_a_cache, in_a_deque])
def test_accelerate_keeps_no_agent_alive(prepare):
    def run():
        prepare(agent := patching.Agent())
        patching.warm(lambda: agent(patching.X))
        return weakref.ref(agent)

    with patching.impatient():
        agent = run()
        gc.collect()
        assert agent() is None


def test_a_method_that_is_refused_leaves_no_cycle():
    with patching.impatient(), collector_paused():
        layer, memory = watched_layer()
        layer.register_forward_hook(lambda _, __, result: result.unique())
        for _ in range(200):
            layer(X)
        del layer
        assert memory() is None


def test_a_tensor_behind_a_weak_reference_dies():
    cache = weakref.WeakValueDictionary(scale=(scale := torch.full((1,), 3.0)))
    fused = recorded(lambda x: x * cache.get("scale", 7.0), X)
    del scale
    assert_close(fused(X), X * 7)


def test_the_weights_of_a_replaced_lstm_die():
    holder = types.SimpleNamespace(lstm=nn.LSTM(2, 2))
    fused = recorded(torch.no_grad()(lambda x: holder.lstm(x)[0]), X[None])
    weight = weakref.ref(holder.lstm.weight_ih_l0)
    holder.lstm = nn.LSTM(2, 2)
    assert weight() is None
    assert_close(fused(X[None]), holder.lstm(X[None])[0])


def test_a_finalizer_loses_no_update():
    class Counted:
        def __del__(self):
            holder.count += 100

    def step(x):
        holder.item = None
        holder.count += 1
        return x * 2

    holder = types.SimpleNamespace(count=0, item=None)
    fused = recorded(step, X)
    holder.item = Counted()
    with replayed():
        fused(X)
    assert holder.count == 105


def test_a_parameter_that_is_a_key_of_a_cache():
    layer = nn.Linear(2, 2)
    scale_of = functools.cache(lambda bias: float(bias.detach()[0]))
    scale_of(layer.bias)
    fused = recorded(lambda x: x * scale_of(layer.bias), X)
    layer.bias = nn.Parameter(torch.full((2,), 5.0))
    scale_of(layer.bias)
    assert_close(fused(X), X * 5)


def test_a_leaf_that_is_replaced_by_a_tensor_with_a_history():
    weights = [leaf := torch.ones(2, requires_grad=True)]

    def step(x):
        weights[0].grad = None
        (x * weights[0]).pow(2).sum().backward()

    fused = recorded(step, X)
    leaf.grad = None
    weights[0] = leaf * 3
    with recordings() as made:
        fused(X)
    assert len(made) == NATIVE  # so the old recording did not fit
    assert_close(leaf.grad, X * 18)


@pytest.mark.parametrize("accumulates", [False, True])
def test_an_argument_that_turns_out_to_be_a_parameter(accumulates):
    def step(x):
        x.grad = weight.grad = None
        loss = (x * weight).sum()
        return (loss.backward(), x.grad) if accumulates else torch.autograd.grad(loss, x)

    weight = nn.Parameter(torch.ones(2))
    fused = recorded(step, nn.Parameter(torch.ones(2)))
    assert_close(fused(weight)[-1], X * 2)


def test_an_object_that_has_died_is_named():
    holder = types.SimpleNamespace(layer=lambda x: x + 1)
    fused = recorded(lambda x: holder.layer(x), X)
    holder.layer = lambda x: x + 1
    with recordings() as made:
        fused(X)
    assert (len(made), "`holder.layer` has changed" in smallops.explain(fused, X).recordings) == (1, True)


def test_the_address_of_a_new_object():
    with warns_once("hidden-state", "`id`"):
        smallops.fuse(lambda x: {id(y := x + 1): y})(X)
