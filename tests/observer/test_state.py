"""Wherever Python keeps a value, a fused function notices that it has changed, or else runs as written."""

import abc
import array
import collections
import contextvars
import copy
import ctypes
import dataclasses
import datetime
import enum
import functools
import logging
import multiprocessing
import operator
import re
import sys
import threading
import types
import typing
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import smallops
from tests.fusion.support import assert_follows, check, replayed, settle, warns_once

X = torch.ones(2)


class Plain:
    def __init__(self, k=2):
        self.k = k


def attribute_of(holder, read=lambda holder: holder.k):
    holder.k = 2
    return lambda: read(holder), lambda: setattr(holder, "k", 3)


def item_of(holder, key, view=None, values=(2, 3)):
    holder[key] = values[0]
    view = holder if view is None else view
    return lambda: view[key], lambda: operator.setitem(holder, key, values[1])


def value_of(holder):
    return lambda: holder.value, lambda: setattr(holder, "value", 3)


def part_of_a_function(name, value):
    def function(a=1, *, b=1):
        return a + b

    return function, lambda: setattr(function, name, value)


def new_override():
    class Base:
        def method(self):
            return 2

    class Derived(Base):
        pass

    item = Derived()
    return lambda: item.method(), lambda: setattr(Derived, "method", lambda _: 3)


def new_dict():
    holder = Plain()
    return lambda: holder.k, lambda: setattr(holder, "__dict__", {"k": 3})


def order():
    entries = collections.OrderedDict(a=2, b=3)
    return lambda: next(iter(entries.values())), lambda: entries.move_to_end("a")


def weakly():
    reference = weakref.ref(holder := Plain())
    return lambda: reference().k, lambda: setattr(holder, "k", 3)


def view_of_a_dict():
    values = (entries := {"k": 2}).values()
    return lambda: sum(values), lambda: entries.update(k=3)


def cached():
    holder = Plain()
    read = functools.cache(lambda: holder.k)
    return read, lambda: (setattr(holder, "k", 3), read.cache_clear())


def scheduler():
    optimizer = torch.optim.SGD([torch.ones(1)], lr=1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return lambda: schedule.get_last_lr()[0], lambda: (optimizer.step(), schedule.step())


def imported():
    def read():
        import smallops_test_settings

        return smallops_test_settings.k

    return read, attribute_of(sys.modules.setdefault("smallops_test_settings", types.ModuleType("settings")))[1]


def all_fields():
    holder = dataclasses.make_dataclass("Holder", ["field"], eq=False, repr=False)(2)
    return lambda: dataclasses.astuple(holder)[0], lambda: setattr(holder, "field", 3)


def computed_name(holder, ending="e"):
    holder.rate = 2
    return lambda: getattr(holder, "rat" + ending), lambda: setattr(holder, "rate", 3)


def shape_of_an_array():
    table = np.ones(4)
    return lambda: len(table), lambda: table.resize((2, 2))


def within(make):
    container = make([holder := Plain()])
    return lambda: sum(each.k for each in container), lambda: setattr(holder, "k", 3)


def context_variable():
    variable = contextvars.ContextVar("variable", default=2)
    return lambda: variable.get(), lambda: variable.set(3)


def event():
    flag = threading.Event()
    return lambda: flag.is_set(), flag.set


def message_of_an_exception():
    error = ValueError(2)
    return lambda: int(str(error)), lambda: setattr(error, "args", (3,))


def attribute_of_a_gradient():
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    return lambda: weight.grad.k, attribute_of(weight.grad)[1]


def later_callable():
    item = type("Late", (), {})()
    return lambda: 1 + callable(item), lambda: setattr(type(item), "__call__", id)


# Each maker returns a function that reads a number, and one that changes it.
WATCHED = {
    "attribute of a tensor": lambda: attribute_of(torch.ones(1)),
    "attribute of a function": lambda: attribute_of(lambda: None),
    "attribute of a module": lambda: attribute_of(types.ModuleType("settings")),
    "code": lambda: part_of_a_function("__code__", (lambda a=1, *, b=1: 3).__code__),
    "defaults": lambda: part_of_a_function("__defaults__", (2,)),
    "keyword defaults": lambda: part_of_a_function("__kwdefaults__", {"b": 2}),
    "new override": new_override,
    "new __dict__": new_dict,
    "order": order,
    "weak reference": weakly,
    "view of a dict": view_of_a_dict,
    "mapping proxy": lambda: item_of(entries := {}, "k", types.MappingProxyType(entries)),
    "UserDict": lambda: item_of(collections.UserDict(), "k"),
    "ChainMap": lambda: item_of(collections.ChainMap(), "k"),
    "list": lambda: item_of([0], 0),
    "deque": lambda: item_of(collections.deque([0]), 0),
    "bytearray": lambda: item_of(bytearray(1), 0),
    "array": lambda: item_of(array.array("d", [0]), 0),
    "shape of an array": shape_of_an_array,
    "within an array": lambda: within(np.array),
    "within a frozenset": lambda: within(frozenset),
    "ctypes": lambda: value_of(ctypes.c_double(2)),
    "thread's own": lambda: attribute_of(threading.local()),
    "context variable": context_variable,
    "event": event,
    "attribute of a gradient": attribute_of_a_gradient,
    "callable": later_callable,
    "attrgetter": lambda: attribute_of(Plain(), operator.attrgetter("k")),
    "cache": cached,
    "scheduler": scheduler,
    "import": imported,
    "all fields": all_fields,
    "computed name": lambda: computed_name(Plain()),
    "computed name in a module": lambda: computed_name(types.ModuleType("settings")),
    "computed name in a class": lambda: computed_name(type("Settings", (), {})),
    **{
        f"sign of a {kind.__name__} zero": functools.partial(item_of, [0], 0, values=(kind(0.0), kind(-0.0)))
        for kind in (float, np.float32, np.float64)
    },
}


@pytest.mark.parametrize("name", WATCHED)
def test_a_change_is_noticed(name):
    read, change = WATCHED[name]()
    fused = smallops.fuse(lambda x: x / read(), strict=True)
    fused(X)  # it may fill a cache
    before = settle(fused, X)
    with replayed():
        fused(X)
    change()
    assert fused(X).equal(X / read())
    assert not before.equal(X / read())


HIDDEN = {
    ("keeps-alive", "keep `view`"): lambda: item_of(rows := np.zeros(1, [("k", int)]), "k", rows[0]),
    ("keeps-alive", "would keep"): message_of_an_exception,
    ("compiled-call", "calls `holder.acquire`"): lambda: value_of(multiprocessing.Value("d", 2)),
    ("limit", "too large to watch"): lambda: item_of(np.zeros(10_000)[::-1], 0),
    ("compiled-call", "calls `eval`"): lambda: attribute_of(Plain(), lambda holder: eval("holder.k")),
}


@pytest.mark.parametrize("reason", HIDDEN)
def test_what_cannot_be_watched_runs_as_written(reason):
    read, change = HIDDEN[reason]()
    fused = smallops.fuse(lambda x: x / read())
    with warns_once(*reason):
        for _ in range(2):
            assert fused(X).equal(X / read())
        change()
        assert fused(X).equal(X / read())


def test_the_sign_of_a_zero_that_is_used_as_a_plain_value():
    fused = smallops.fuse(lambda x, n: x / float(n))
    assert [fused(X, n)[0] for n in (1.0, 0.0, -0.0)] == [1, np.inf, -np.inf]


def test_python_attributes_of_arguments_and_results():
    def tagged(tensor, k):
        tensor.k = k
        return tensor

    reads = smallops.fuse(lambda x: x * x.k)
    writes = smallops.fuse(lambda x: tagged(x + 1, 5))
    with warns_once("tensor-attribute", "`k` of an argument"):
        assert [reads(tagged(torch.ones(()), k)) for k in (1, 2, 3)] == [1, 2, 3]
    with warns_once("result", "has Python attributes"):
        assert [writes(X).k for _ in range(3)] == [5, 5, 5]


def test_what_cannot_change_is_no_obstacle():
    class Side(enum.Enum):
        LEFT = 1

    class Agent(abc.ABC, typing.Generic[typing.TypeVar("T")]):
        def __init__(self):
            self.steps = 0
            self.quiet = torch.no_grad()
            self.side = Side.LEFT
            self.constants = slice(1), re.compile("a"), datetime.timedelta(1), np.dtype(int), np.exp, torch.Size([1])
            self.more = torch.finfo(), torch.strided, torch.ops.aten.neg, logging.getLogger(), object(), list[int]
            self.pair = collections.namedtuple("Pair", "a b")(1, 2)
            self.first = operator.itemgetter(0)

        @abc.abstractmethod
        def act(self, x): ...

    class Greedy(Agent):
        @functools.cached_property
        def gain(self):
            return 2

        def act(self, x):
            with self.quiet:
                return self.more[2](x[self.first(self.constants)]) * self.side.value * self.pair.b * self.gain

    agent = Greedy()
    expected = agent.act(X)
    fused = smallops.fuse(agent.act, strict=True)
    settle(fused, X)
    agent.steps += 1
    with replayed():
        assert_close(fused(X), expected)


def test_getattr_with_a_plain_name_leads_nowhere_else():
    holder = types.SimpleNamespace(settings=Plain(), lock=threading.Lock())
    assert smallops.fuse(lambda x: x * getattr(holder.settings, "gain", 1.0), strict=True)(X).equal(X)


def test_a_subclass_of_a_layer_may_hold_what_it_does_not_use():
    net = type("Net", (torch.nn.Sequential,), {})(torch.nn.Tanh())
    net.sizes = iter([1])
    assert_close(smallops.fuse(net, strict=True)(X), X.tanh())


@torch.no_grad()
def test_the_objects_of_rl_libraries_can_be_watched():
    model = pytest.importorskip("stable_baselines3").DQN("MlpPolicy", "CartPole-v1", buffer_size=1)
    policy = model.policy
    space = model.observation_space
    check(lambda x: policy(x.view(-1, *space.shape)), torch.ones(4))


LAYER = torch.nn.Linear(2, 2)
PROXY = weakref.proxy(LAYER)


@pytest.mark.parametrize(
    ("code", "step"),
    [
        ("compiled-call", lambda x, _: x * datetime.datetime.now().microsecond),
        ("tensor-attribute", lambda x, _: setattr(x, "label", 1)),
        ("numpy", lambda _, array: torch.tensor(float(array.real.sum()))),
        ("numpy", lambda _, array: setattr(array, "shape", (1, 2))),
        ("hidden-state", lambda x, _: x * PROXY.in_features),
    ],
)
def test_attributes_that_a_recording_cannot_follow(code, step):
    with warns_once(code):
        smallops.fuse(step)(torch.ones(2), np.ones(2))


def test_an_attribute_that_is_added_to_what_is_copied():
    class Settings:
        pass

    settings = Settings()
    settings.first = 1
    copy.copy(settings)  # which fills a cache in the class
    assert_follows(lambda: len(settings.__reduce_ex__(4)[2].copy()), lambda: setattr(settings, "second", 2))


def test_the_shape_of_an_array_that_is_assigned():
    array = np.ones((2, 3))
    assert_follows(lambda: array.shape[0], lambda: setattr(array, "shape", (3, 2)))


def test_a_key_that_is_replaced_in_a_dict_that_is_looped_over():
    scales = {"a": 2}
    assert_follows(
        lambda: sum(len(key) * scale for key, scale in scales.items()), lambda: scales.update(abc=scales.pop("a"))
    )


def test_a_variable_that_comes_to_hold_another_type():
    holder = types.SimpleNamespace(scale=torch.ones(2))
    fused = smallops.fuse(lambda x: x + isinstance(holder.scale, torch.nn.Parameter) * holder.scale)
    with torch.no_grad():
        settle(fused, X)
        with replayed():
            fused(X)
        holder.scale = torch.nn.Parameter(torch.ones(2), requires_grad=False)
        assert_close(fused(X), X + 1)
