"""Whole programs that could tell that their methods are recorded."""

import array
import ctypes
import gc
import mmap
import struct
import threading
import warnings
import weakref
from multiprocessing import shared_memory

import pytest
import torch
from torch import distributions, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import smallops
from tests.patching.support import Agent, X, if_native, impatient, replayed, warm
from tests.support import NATIVE

CALLS = 300


@pytest.fixture(autouse=True)
def _accelerated():
    with smallops.accelerate():
        yield


def agent_with(forward, **attributes):
    class Custom(Agent):
        def forward(self, x):
            return forward(self, x)

    agent = Custom()
    vars(agent).update(attributes)
    return agent


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_an_encoder_gives_one_answer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    mask = torch.tensor([[False, False, True]])
    agent = agent_with(lambda _, x: encoder(x, src_key_padding_mask=mask).mean(1))
    x = torch.randn(1, 3, 4)
    first, *others = warm(lambda: agent(x), CALLS)
    assert_close(others, [first] * len(others))


def test_a_checkpoint_with_a_falling_temperature():
    def forward(self, x):
        return checkpoint(lambda h: (h / self.temperature).softmax(-1), self.body(x), use_reentrant=False)

    agent = agent_with(forward, temperature=1.0)
    for _ in range(CALLS):
        agent.temperature *= 0.999
        agent.zero_grad()
        agent(X)[0, 0].backward()
    expected = torch.autograd.grad((agent.body(X) / agent.temperature).softmax(-1)[0, 0], agent.body[0].weight)
    assert_close([agent.body[0].weight.grad], expected)


def shareable_list():
    items = shared_memory.ShareableList([1.0])
    items.shm.unlink()
    return lambda: items[0], lambda value: items.__setitem__(0, value)


def through_a_view(memory):
    view = memoryview(memory).cast("B")
    struct.pack_into("d", view, 0, 1.0)
    read_only = view.toreadonly()
    return lambda: struct.unpack_from("d", read_only)[0], lambda value: struct.pack_into("d", view, 0, value)


def c_double():
    number = ctypes.c_double(1.0)
    return lambda: number.value, lambda value: setattr(number, "value", value)


@pytest.mark.parametrize(
    "make",
    [
        shareable_list,
        lambda: through_a_view(bytearray(8)),
        lambda: through_a_view(array.array("d", [0])),
        lambda: through_a_view(mmap.mmap(-1, 8)),
        c_double,
    ],
)
def test_memory_that_changes(make):
    read, write = make()
    agent = agent_with(lambda self, x: self.body(x) * read())
    before = warm(lambda: agent(X), CALLS)[-1]
    write(5.0)
    assert_close(agent(X), 5 * before)


@torch.no_grad()
def test_four_threads_count_every_call():
    def forward(self, x):
        self.stats["steps"] += 1
        return self.body(x)

    agent = agent_with(forward, stats={"steps": 0})
    threads = [threading.Thread(target=warm, args=[lambda: agent(X), 2000]) for _ in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert agent.stats["steps"] == 8000
    assert bool(replayed(lambda: warm(lambda: agent(X), CALLS))) == NATIVE  # the method, or the layers within


def test_a_teacher_that_is_deleted():
    def forward(self, x):
        return self.body(x) + (0 if self.teacher() is None else self.teacher()(x))

    agent = agent_with(forward, teacher=weakref.ref(teacher := Agent()))
    warm(lambda: agent(X), CALLS)
    assert replayed(lambda: agent(X)) == if_native("Custom.forward")
    del teacher
    assert_close(agent(X), agent.body(X))


def test_an_error_keeps_the_effects_before_it():
    def forward(self, x):
        self.count += 1
        self.log.append(0)
        return distributions.Categorical(logits=self.body(nn.functional.dropout(x))).entropy()

    agent = agent_with(forward, count=0, log=[])
    warm(lambda: agent(X), CALLS - 1)
    assert replayed(lambda: agent(X)) == if_native("Custom.forward")
    with pytest.raises(ValueError, match="Expected parameter logits"):
        agent(X * torch.nan)
    assert (agent.count, len(agent.log)) == (CALLS + 1, CALLS + 1)


def test_a_warning_that_becomes_an_error():
    agent = agent_with(lambda self, x: self.body(torch.tensor(x)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warm(lambda: agent(X), CALLS)
        assert replayed(lambda: agent(X)) == if_native("Custom.forward")
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="copy construct"):
            agent(X)


def test_planning_a_single_op_leaves_no_garbage_for_the_collector():
    with impatient():
        for length in (1013, 1014):  # the first may load code
            target, source = torch.ones(3, length), torch.ones(length, 3).t()
            gc.collect()
            target.copy_(source)
            found = gc.collect()
    assert found == 0
