"""A symbolic number is a real one wherever it goes, and each use of it is followed or else pins it."""

# ruff: noqa: B009, C416, C418, C420, PIE800, RUF005, UP030, UP031, UP032 - each way of writing is a case

import bisect
import collections
import copy
import dataclasses
import functools
import heapq
import itertools
import json
import math
import operator
import pickle
import random
import statistics
import struct
import threading
import types

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import smallops
from smallops import rl
from smallops.observer.tape import _copy_of
from tests.fusion.support import replayed

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("ignore:smallops")]

X = torch.linspace(1, 2, 8)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    value: int

    def __index__(self):
        return self.value

    def __len__(self):
        return self.value

    def __getitem__(self, index):
        return [self.value] * self.value if isinstance(index, slice) else ([self.value] * self.value)[index]

    def __mul__(self, other):
        return self.value * other

    @property
    def twice(self):
        return 2 * self.value


def assigning(n):
    array = np.zeros(2)
    array.flat = n
    return array[0]


def without_the_mode(n):
    with torch._C.DisableTorchFunction():
        return X * n


def matching(n):
    match n:
        case 3:
            return 1
        case int(other):
            return other


FOLLOWED = [
    lambda n: -n + 2 * n - n / 3 + n // 2 + n**2 + (n & 1) + (1 << n),
    lambda n: abs(-n) + round(n / 3) + pow(n, 2) + math.sqrt(n) + operator.mul(n, 2),
    lambda n: sum([n, 1.5]) + max([n, 0]) + min((n, 100)) + math.prod([n, 2]),
    lambda n: sum(n * each for each in range(3)),
    lambda n: sum([X, n]),
    lambda n: dict(zip("ab", (n, n + 1), strict=True))["b"],
    lambda n: ([n] + [n + 1])[1] + (*(n,), 0)[0] + dict({"a": n})["a"] + {**{"a": n}}["a"],
    lambda n: Pair(n, 1).first + Pair._make([1, n]).second + Box(n).twice + getattr(Box(n), "twice"),
    lambda n: Box(2) * n + next(each for each in [n]) + (lambda: n)(),
    lambda n: copy.deepcopy([n])[0] + copy.copy(Box(n)).value,
    lambda n: (n or 5) + (1 if n > 0 else 2) + isinstance(n, int) + (n == "auto"),
    lambda n: n - X + n / X + X.clamp(max=n) + smallops.mul(X, n),
    lambda n: np.float64(n) * X + np.exp(n),
    lambda n: torch.tensor(n) + torch.tensor([n, 1.0]).sum() + torch.tensor(n / 2) + X[n % 8],
    matching,
]
TIED = [
    lambda n: len(range(n)) + len([0] * n) + len("a" * n),
    lambda n: (0, 1, 4, 9, 16, 25, 36, 49, 64)[n],
    lambda n: len("abcdefghij"[:n]) + len(list(range(10))[n:]),
    lambda n: collections.deque(range(10))[n],
    lambda n: len({n, 3}),
    lambda n: len({n: 0, 3: 0}),
    lambda n: len({each for each in (n, 3)}),
    lambda n: len({*(each for each in (n, 3))}),
    lambda n: len({each: 0 for each in (n, 3)}),
    lambda n: len(dict(each for each in [(n, 0), (3, 0)])),
    lambda n: n in (3, 5),
    lambda n: 3 in [n],
    lambda n: 3 in (each for each in [n]),
    lambda n: n in {3: 0},
    lambda n: [n] == [3],
    lambda n: (n, 0) < (4, 0),
    lambda n: [3, 1].count(n),
    lambda n: int(f"{n}"),
    lambda n: int("%d" % n),
    lambda n: int("{0.value}".format(Box(n))),
    lambda n: int(str([n])[1]),
    lambda n: n.real,
    lambda n: functools.partial(operator.add, n)(1),
    lambda n: n.bit_length(),
    lambda n: next(enumerate("a", n))[0],
    lambda n: max(each for each in (n, 3)),
    lambda n: sorted([n, 3])[0],
    lambda n: len(list(filter(None, (each - 3 for each in [n])))),
    lambda n: list(itertools.accumulate(each for each in (n, n)))[1],
    lambda n: next(map(operator.neg, (each for each in [n]))),
    lambda n: functools.reduce(operator.add, [n, 1]),
    lambda n: len(list(itertools.repeat(0, n))),
    lambda n: bisect.bisect([1, 3, 5], n),
    lambda n: heapq.nsmallest(1, [n, 3])[0],
    lambda n: statistics.mean([n, 3]),
    lambda n: json.loads(json.dumps({"n": n}))["n"],
    lambda n: pickle.loads(pickle.dumps(n)),
    lambda n: struct.pack("i", n)[0],
    lambda n: random.Random(n).getrandbits(4),
    lambda n: random.Random(0).getrandbits(n),
    lambda n: list(range(10))[Box(n)],
    lambda n: len(Box(n)),
    lambda n: torch.tensor(Box(n)).sum(),
    lambda n: len(np.zeros(n)),
    lambda n: torch.Size([n]).numel(),
    lambda n: torch.broadcast_shapes((n,), (1,))[0],
    lambda n: torch.ones(n).sum(),
    lambda n: X[:n].sum(),
    lambda n: torch.Tensor([n]),
    lambda n: n is int("3"),
    assigning,
    without_the_mode,
]


def from_an_argument(use):
    return smallops.fuse(lambda x, n: x * use(n)), lambda fused, n: fused(X, n)


def from_an_attribute(use):
    holder = types.SimpleNamespace(n=0)
    return smallops.fuse(lambda x: x * use(holder.n)), lambda fused, n: setattr(holder, "n", n) or fused(X)


def from_a_tensor(use):
    return smallops.fuse(lambda x, n: x * use(n.item())), lambda fused, n: fused(X, torch.tensor(n))


@pytest.mark.parametrize("source", [from_an_argument, from_an_attribute, from_a_tensor])
@pytest.mark.parametrize("use", FOLLOWED)
def test_a_use_that_is_followed(use, source):
    fused, call = source(use)
    for n in (4, 5, 6, 7):
        assert_close(call(fused, n), X * use(n))
    with replayed():
        found = call(fused, 8)
    assert_close(found, X * use(8))


@pytest.mark.parametrize("use", TIED)
def test_any_other_use_ties_the_recording(use):
    fused, call = from_a_tensor(use)
    for n in (2, 2, 2, 3, 3, 3, 5, 2):
        assert_close(call(fused, n), X * use(n))


@pytest.mark.parametrize(
    "number", [0, 1, -5, 256, 257, -6, 1 << 70, 0.0, -0.0, math.inf, np.float32(2), np.int64(3), np.float64(1)]
)
def test_a_copy_is_equal_but_another_object(number):
    made = _copy_of(number)
    assert made is not number
    assert (type(made), repr(made), hash(made), bool(made)) == (type(number), repr(number), hash(number), bool(number))
    assert made + 1 == number + 1


def test_is_gives_what_it_does_in_python():
    zero, holder = 0, types.SimpleNamespace()

    def program(n, talks):
        holder.n = n - 1
        if talks:
            print(end="")
        return [n - 1], holder.n is zero

    fused = smallops.fuse(program)
    for n, talks in itertools.product((3, 2, 1, 1), (False, True)):
        [returned], is_zero = fused(n, talks)
        assert [returned is zero, holder.n is zero, is_zero] == [n == 1] * 3


def test_another_thread_finds_a_real_number():
    holder, seen = types.SimpleNamespace(epsilon=1.0), []

    def look():
        seen.append((type(holder.epsilon), X.clamp(max=holder.epsilon).max().item() == holder.epsilon))

    def program(x):
        x = x * holder.epsilon
        (thread := threading.Thread(target=look)).start()
        thread.join()
        return x

    fused = smallops.fuse(program)
    for holder.epsilon in (1.0, 0.5, 0.25):
        fused(X)
    assert seen == [(float, True)] * 3


def test_a_checkpoint_that_closes_over_a_changing_number():
    weight = torch.ones(8, requires_grad=True)

    def program(x, temperature):
        return checkpoint(lambda h: (h / temperature).softmax(-1), x * weight, use_reentrant=False)[0]

    fused = smallops.fuse(program)
    for temperature in (1.0, 0.9, 0.8, 0.7, 0.6):
        assert_close(*(torch.autograd.grad(each(X, temperature), weight) for each in (fused, program)))


@pytest.mark.parametrize("dtype", [None, torch.float64, torch.float16, torch.int64, torch.bool])
def test_a_tensor_of_a_number_that_outgrows_its_dtype(dtype):
    fused = smallops.fuse(lambda cap: torch.tensor(cap, dtype=dtype).double())
    for cap in (1.0, 2.0, 3.0, 4.0, 1e6, *[1e39, 1e40] * (dtype is not torch.int64)):
        assert fused(cap) == torch.tensor(cap, dtype=dtype).double()


@pytest.mark.filterwarnings("ignore:smallops")
@pytest.mark.parametrize("huge", [2**63, 10**40, 10**330])
@pytest.mark.parametrize("program", [torch.tensor, lambda count: (count * 1.5, float(count), count / 2, X + 1)[-1]])
def test_an_integer_that_overflows(program, huge):
    def outcome(function):
        for count in range(4):
            function(count)
        try:
            return function(huge).tolist()
        except (OverflowError, ValueError, RuntimeError) as error:
            return repr(error)

    assert outcome(smallops.fuse(program)) == outcome(program)


@pytest.mark.parametrize("bounds", [(np.float32(0.1), 0.1), (0.1, np.float32(0.1)), (np.float32(0), -0.0)])
def test_numbers_that_only_seem_equal(bounds):
    def program(first, second):
        return torch.where(X.double() > X[3], first, second).double(), X.double().clamp(first, second)

    fused = smallops.fuse(program)
    fused(*(type(each)(7 + index) for index, each in enumerate(bounds)))
    for _ in range(4):
        assert str([each.tolist() for each in fused(*bounds)]) == str([each.tolist() for each in program(*bounds)])


@pytest.mark.filterwarnings("ignore:smallops")
@pytest.mark.parametrize(
    ("program", "last"),
    [
        (lambda n: X * n**0.5 if (X * n).sum() > 0 else X, -1),
        (lambda n: X * n**0.5, -1),
        (lambda n: X * (10**n if n < 10 else 2), 10**10),
        (lambda n: X * (10**n if (X * n).sum() < 10**6 else 2), 10**10),
    ],
)
def test_arithmetic_on_a_path_that_is_not_taken(program, last):
    fused = smallops.fuse(program)
    for n in (1, 2, 3, 4, 5, last):
        assert_close(fused(n), program(n))


def test_a_routine_that_needs_grad_follows_its_numbers():
    values = torch.ones(8, requires_grad=True)

    def program(epsilon):
        return torch.autograd.grad((rl.normalize_advantages(values * X, epsilon=epsilon) * X).sum(), values)

    fused = smallops.fuse(program)
    for epsilon in (0.1, 0.2, 0.3, 0.4):
        assert_close(fused(epsilon), program(epsilon))
    with replayed():
        found = fused(0.9)
    assert_close(found, program(0.9))


@pytest.mark.filterwarnings("ignore:smallops")
@pytest.mark.parametrize(
    "select",
    [
        lambda step: itertools.compress([1.0, 10.0], (step % each for each in (100, 7))),
        lambda step: (1.0 for _ in itertools.filterfalse(None, (step % each for each in (100, 7)))),
    ],
)
def test_an_iterator_that_tests_a_changing_number(select):
    fused, steps = smallops.fuse(lambda x, step: x * sum(list(select(step)))), range(1, 9)
    assert [fused(torch.ones(1), step).item() for step in steps] == [sum(select(step)) for step in steps]
