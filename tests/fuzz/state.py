"""Compares `fuse` with plain Python on random functions that read and write Python state.

    python -m tests.fuzz.state FIRST_SEED COUNT

A program is run in two copies of its world, with the same random changes between calls. The results, the errors and
the state must agree, whether `fuse` has warned or not.
"""

import collections
import functools
import random
import re
import sys
import textwrap
import warnings

import torch

import smallops
from tests.fusion.support import recordings
from tests.fuzz.places import HELPERS, PLACES, PRELUDE

CALLS = 12

# Ways to evaluate an expression from somewhere else.
_DETOURS = (
    *("{}", "{}", "{}", "(lambda: {})()", "[{} for _ in 'a'][0]", "sum({} for _ in 'a')"),
    *(
        "functools.partial(lambda _: {})(0)",
        "next(map(lambda _: {}, 'a'))",
        "type('T', (), dict(p=property(lambda _: {})))().p",
    ),
)

# Ops that fail when the index is 2, after writes and draws.
_FAILURES = (
    "x = x + total[index]",
    "x = x + total.add_(torch.randint(3, (2,)))[index]",
    "total[1:].add_(1)\ntotal[index] = x",
    "try:\n    x = x + total.add_(1)[index]\nexcept IndexError:\n    k -= 1\nfinally:\n    total.mul_(2)",
    "total.add_(torch.randint(3, (2,)))\ntorch.distributions.Normal(x, 1.0 - index)",
)


class Program:
    def __init__(self, seed):
        self._random = random.Random(seed)
        kinds = self._random.sample(sorted(PLACES), self._random.randint(1, 3))
        self._places = {f"p{index}": PLACES[kind] for index, kind in enumerate(kinds)}
        self._writes = self._random.random() < 0.35
        names = ", ".join(self._places)
        body = [self._statement() for _ in range(self._random.randint(1, 3))]
        fails = self._random.random() < 0.3
        if fails:
            body = [*body, self._random.choice(_FAILURES), self._statement()]
        self.source = "\n".join(
            [
                *(self._fill(place.setup, name) for name, place in self._places.items()),
                "total = torch.zeros(2, dtype=torch.float64)",
                f"def function(x, n, index):\n    global {names}\n    k = 0\n{_indent(*body)}\n    return x + k",
            ]
        )
        self.looks = [self._fill(place.reads[0], name) for name, place in self._places.items()]
        self.looks += "total", "total._version", "torch.rand(1)"
        self.changes = [self._change() if self._random.random() < 0.25 else "" for _ in range(CALLS)]
        varies = self._random.random() < 0.3
        self.numbers = [self._random.randint(1, 3) if varies else 1 for _ in range(CALLS)]
        self.indices = [2 * (fails and self._random.random() < 0.25) for _ in range(CALLS)]

    def _fill(self, template, name, value=""):
        return template.replace("@", name).replace("$", value)

    def _pick(self):
        return self._random.choice(list(self._places.items()))

    def _value(self):
        return str(self._random.randint(0, 4))

    def _read(self, name=None):
        name = name or self._pick()[0]
        return self._random.choice(_DETOURS).format(self._fill(self._random.choice(self._places[name].reads), name))

    def _write(self, name, value):
        return self._fill(self._random.choice(self._places[name].writes), name, value)

    def _change(self):
        name, place = self._pick()
        return self._fill(self._random.choice([*place.writes, *place.upheavals]), name, self._value())

    def _statement(self, depth=0):
        name, place = self._pick()
        forms = ["read"] * 4 + ["op", "number"] + ["branch", "block", "loop", "catch"] * (depth < 2)
        inner = functools.partial(self._statement, depth + 1)
        match self._random.choice(forms + ["write", "restore", "restore", "change"] * self._writes):
            case "read":
                return f"k = k * 3 + {self._read()}"
            case "op":
                return f"x = x * int({self._read()})"
            case "number":
                return self._random.choice(["k += n", "k += n > 1", "k += type(n) is int", "k += {n: 1}[n]"])
            case "branch":
                return f"if {self._read()} > 1:\n{_indent(inner())}\nelse:\n{_indent(inner())}"
            case "block":
                return f"with block():\n{_indent(inner())}"
            case "loop":
                return f"for _ in range({self._read()} % 3):\n{_indent(inner())}"
            case "catch":
                return f"try:\n    k += {self._read()}\nexcept (AttributeError, LookupError, NameError):\n    k -= 1"
            case "write":
                counted = f"({self._fill(place.reads[0], name)} + 1)"
                return self._write(
                    name, self._random.choice([self._value(), "n", "k % 4", "int(x.item()) % 4", counted])
                )
            case "restore":
                old = f"old{depth}"
                steps = [self._write(name, self._value()), inner(), self._write(name, old)]
                return "\n".join([f"{old} = {self._fill(place.reads[0], name)}", *steps])
            case _:
                return self._change()

    def calls(self):
        return zip(self.changes, self.numbers, self.indices, strict=True)

    def __str__(self):
        return "\n".join([self.source, *(f"# {change}; n = {n}; index = {index}" for change, n, index in self.calls())])


def _indent(*statements):
    return textwrap.indent("\n".join(statements), "    ")


@functools.cache
def _common():
    exec(PRELUDE + HELPERS, namespace := {"__name__": "world"})
    return namespace


def _outcome(function, *args):
    try:
        result = function(*args)
    except Exception as error:
        return type(error), re.sub("0x[0-9a-f]+", "", str(error))
    return (
        type(result),
        result.tolist() if isinstance(result, torch.Tensor) else re.sub("0x[0-9a-f]+", "", repr(result)),
    )


def run(program, wrap):
    """Return what each call gave, and what the places held after it."""
    exec(program.source, world := dict(_common()))
    function, history = wrap(world["function"]), []
    torch.manual_seed(0)
    for change, n, index in program.calls():
        _outcome(exec, change, world)
        history.append(_outcome(function, torch.ones(1, dtype=torch.float64), n, torch.tensor([index])))
    return history + [_outcome(eval, look, world) for look in program.looks]


def fuzz(seeds):
    """Return counts of the programs and of their calls, by how they went."""
    counts = collections.Counter()
    for seed in seeds:
        program, replays = Program(seed), []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            actual = run(program, functools.partial(_fused, replays))
            expected = run(program, lambda function: function)
        assert actual == expected, f"seed {seed}\n{program}\n{actual}\n{expected}"
        counts.update(
            {"programs": 1, "programs replayed": any(replays), "calls": CALLS, "calls replayed": sum(replays)}
        )
        counts["programs that warned"] += any("smallops" in str(each.message) for each in caught)
    return counts


def _fused(replays, function):
    """Fuse a function, and note of each call whether it is a replay."""
    fused = smallops.fuse(function)
    fused.__smallops__.budget.account.credit = 1 << 20  # so that it goes on recording

    def call(*args):
        with recordings() as made, smallops.profile() as profile:
            result = fused(*args)
        replays.append(not made and profile.routes["numba"] > 0)
        return result

    return call


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(dict(fuzz(range(first, first + count))))
