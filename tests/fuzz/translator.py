"""Compiles random scalar functions with our translator and with `numba.njit`, and compares them at edge values.

`python -m tests.fuzz.translator FIRST_SEED END_SEED`

Each function is also written as a model in plain Python. Our result must always be the model's, bit for bit, with any
NaN counting as the same. Numba's must be too, unless the call meets one of these cases, which Numba leaves undefined,
raises for or gets wrong. The model has our rule for each:

- An integer that overflows wraps around. That includes `-2**63 // -1`, for which Numba gives 0.
- A shift takes its count modulo 64.
- `//` and `%` by zero give zero, and `/` by zero gives an infinity or NaN.
- A float that is cast to an integer saturates, and NaN becomes zero.
- A `range` whose step is zero is empty. One whose bounds are 2**63 or more apart is Python's.

Two kinds of expression are never made, since their type in Numba depends on what it or Python optimises away: a choice
between two types by a condition that is known while compiling, and `(a and b) or c` with operands of several types.
"""

import collections
import ctypes
import itertools
import math
import operator
import platform
import random
import sys
import warnings
from typing import NamedTuple
from unittest import mock

import numba
import numpy as np

from smallops.compiler import code_cache
from smallops.compiler.structs import PointerTo
from smallops.compiler.target import CompilerUnavailableError

LEAST = -(2**63)
GREATEST = 2**63 - 1
CALLS = 200  # of each function
MAX_TURNS = 12  # of a loop that might not end soon

KINDS = ("bool", "int", "f32", "f64")
PARAMETERS = {"bool": "p", "int": "ab", "f32": "st", "f64": "xy"}  # never assigned to, so never known while compiling
VARIABLES = {"bool": "q", "int": "ij", "f32": "u", "f64": "z"}
CASTS = {"bool": ["bool", "np.bool_"], "int": ["int", "np.int64"], "f32": ["np.float32"], "f64": ["np.float64"]}

SMALL = [-7, -3, -2, -1, 0, 1, 2, 3, 5]
LARGE = [63, 64, 65, -64, 2**24 + 1, 2**31, 2**53 + 1, 2**62, -(2**62), LEAST, LEAST + 1, GREATEST - 2, GREATEST]
FINITE = [0.0, -0.0, 0.1, 0.5, 1.0, -1.5, 3.0, 1e-40, 5e-324, 2.0**24, 2.0**53, 2.0**63, -(2.0**63), 3e38, -1e308]
FLOATS = [*FINITE, math.inf, -math.inf, math.nan]

OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}

# The translator may refuse a function for these reasons, and no others.
REFUSALS = ("by zero", "`abs` of a bool", "`~` of a constant bool", "constants")

HEAD = "def function(p, a, b, s, t, x, y):"
START = ["q, i, j, u, z = p, a, b, s, x", "turns = 0"]
END = "return q, i, j, turns, u, z"
ENTRY = """
def entry(integers, singles, doubles):
    arguments = integers[0] != 0, integers[1], integers[2], singles[0], singles[1], doubles[0], doubles[1]
    integers[0], integers[1], integers[2], integers[3], doubles[0], doubles[1] = function(*arguments)
"""


class Model:
    """The operations of native code. It notes whether a call has met a case in which Numba cannot be asked."""

    def __init__(self):
        self.is_defined = True

    def wrap(self, number):
        self.is_defined &= LEAST <= number <= GREATEST
        return (number - LEAST) % 2**64 + LEAST

    def cast(self, kind, value):
        if kind == "int" and isinstance(value, np.floating):
            self.is_defined &= LEAST <= float(value) <= GREATEST
            return 0 if value != value else int(min(max(float(value), LEAST), GREATEST))
        if kind == "f32":
            return np.array(value).astype(np.float32)[()]  # `np.float32` would round a large integer twice
        return {"bool": bool, "int": int, "f64": np.float64}[kind](value)

    def binary(self, symbol, kind, a, b):
        a, b = self.cast(kind, a), self.cast(kind, b)
        if symbol in ("<<", ">>"):
            self.is_defined &= 0 <= b < 64
            return (OPERATORS[symbol](a, b % 64) - LEAST) % 2**64 + LEAST
        if symbol in ("/", "//", "%") and b == 0:
            self.is_defined = False
            if kind == "int":
                return 0
        result = OPERATORS[symbol](a, b)
        return self.wrap(result) if kind == "int" else result

    def compare(self, name, kind, a, b):
        return bool(getattr(operator, name)(self.cast(kind, a), self.cast(kind, b)))

    def range(self, start, stop, step=1):
        self.is_defined &= step != 0 and abs(stop - start) <= GREATEST
        return range(start, stop, step) if step else ()


class Code(NamedTuple):
    """One expression, as native code and as the model's. In the latter, `m` is a `Model`."""

    kind: str
    native: str
    model: str

    def cast(self, kind):
        return f"m.cast({kind!r}, {self.model})"


def promoted(*kinds):
    return "f64" if {"int", "f32"} <= set(kinds) else max(kinds, key=KINDS.index)


def formatted(kind, template, *parts):
    """Return an expression that is written alike in native code and in the model."""
    return Code(kind, template.format(*(p.native for p in parts)), template.format(*(p.model for p in parts)))


def literal(value):
    kind = {bool: "bool", int: "int", float: "f64"}[type(value)]
    return Code(kind, f"({value})", f"m.cast({kind!r}, {value})")


def binary(symbol, a, b):
    kind = promoted(a.kind, b.kind)
    if kind in ("bool", "int") and symbol not in ("&", "|", "^"):
        kind = "f64" if symbol == "/" else "int"
    return Code(kind, f"({a.native} {symbol} {b.native})", f"m.binary({symbol!r}, {kind!r}, {a.model}, {b.model})")


def compared(symbol, a, b):
    model = f"m.compare({COMPARISONS[symbol]!r}, {promoted(a.kind, b.kind)!r}, {a.model}, {b.model})"
    return Code("bool", f"({a.native} {symbol} {b.native})", model)


class Writer:
    """Writes one random function, and its model."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.names = (f"n{number}" for number in itertools.count())
        self.native = []
        self.model = []
        self.line(0, HEAD)
        for text in START:
            self.line(1, text)
        self.block(1, self.random.randint(4, 7), in_loop=False)
        self.line(1, END)

    # Expressions

    def expression(self, kinds=KINDS, depth=2):
        """Return an expression of one of the kinds."""
        forms = [self.arithmetic] * 3 + [self.of_integers] * 2 + [self.unary, self.extreme, self.cast]
        forms += [self.comparison, self.chain, self.conditional, self.short_circuit]
        while True:
            code = self.pick(forms)(depth - 1) if depth and self.random.random() < 0.85 else self.leaf()
            if code.kind in kinds:
                return code

    def leaf(self):
        if self.random.random() < 0.2:
            return literal(self.pick(self.pick([SMALL, SMALL, LARGE, FINITE, [False, True]])))
        return self.named(self.pick([PARAMETERS, VARIABLES]))

    def named(self, names):
        name = self.pick(names[kind := self.pick(KINDS)])
        return Code(kind, name, name)

    def pair(self, depth, kinds=KINDS):
        return self.expression(kinds, depth), self.expression(kinds, depth)

    def arithmetic(self, depth):
        return binary(self.pick("+-*/"), *self.pair(depth))

    def of_integers(self, depth):
        return binary(self.pick(["//", "%", "<<", ">>", "&", "|", "^"]), *self.pair(depth, ("bool", "int")))

    def unary(self, depth):
        symbol = self.pick(["-", "abs", "not ", "~"])
        a = self.expression(
            {"~": KINDS[:2], "abs": KINDS[1:] if self.random.random() < 0.95 else KINDS}.get(symbol, KINDS), depth
        )
        native = f"({symbol}({a.native}))"
        if symbol == "not " or (symbol, a.kind) == ("~", "bool"):
            return Code("bool", native, f"(not {a.model})")
        if a.kind in ("f32", "f64"):
            return Code(a.kind, native, f"({symbol}({a.model}))")
        return Code("int", native, f"m.wrap({symbol}({a.model}))")

    def extreme(self, depth):
        name = self.pick(["min", "max"])
        a, b = self.pair(depth)
        kind = promoted(a.kind, b.kind)
        return Code(kind, f"{name}({a.native}, {b.native})", f"{name}({a.cast(kind)}, {b.cast(kind)})")

    def cast(self, depth):
        a = self.expression(depth=depth)
        if a.kind == "int" and self.random.random() < 0.2:
            return Code("int", f"np.int64(np.int32({a.native}))", f"(({a.model} + 2**31) % 2**32 - 2**31)")
        kind = self.pick(KINDS)
        return Code(kind, f"{self.pick(CASTS[kind])}({a.native})", a.cast(kind))

    def comparison(self, depth):
        return compared(self.pick(list(COMPARISONS)), *self.pair(depth))

    def chain(self, depth):
        first, second = self.random.choices(list(COMPARISONS), k=2)
        a, b, c = (self.expression(depth=depth) for _ in range(3))
        model = f"({compared(first, a, b).model} and {compared(second, b, c).model})"
        return Code("bool", f"({a.native} {first} {b.native} {second} {c.native})", model)

    def run_time_test(self, depth):
        return compared(self.pick(list(COMPARISONS)), self.named(PARAMETERS), self.expression(depth=depth))

    def conditional(self, depth):
        a, b = self.pair(depth)
        test = self.expression(depth=depth) if a.kind == b.kind else self.run_time_test(depth)
        either = formatted(promoted(a.kind, b.kind), "({} if {} else {})", a, test, b)
        return either._replace(model=either.cast(either.kind))

    def short_circuit(self, depth):
        a, b = self.pair(depth)
        if a.kind != b.kind or " and " in a.native or " or " in a.native:
            a = self.named(PARAMETERS)
        either = formatted(promoted(a.kind, b.kind), self.pick(["({} and {})", "({} or {})"]), a, b)
        return either._replace(model=either.cast(either.kind))

    def condition(self):
        templates = ["{}", "{}", "{} and {}", "{} or {}", "({} and {}) or not {}", "not ({} or {}) and {}"]
        return formatted("bool", self.pick(templates), *(self.expression(depth=1) for _ in range(3)))

    # Statements

    def line(self, indent, template, *parts):
        code = formatted("", "    " * indent + template, *parts)
        self.native.append(code.native)
        self.model.append(code.model)

    def block(self, indent, count, in_loop):
        forms = [self.assignment] * 4 + [self.update, self.join]
        forms += [self.branch, self.for_loop, self.for_loop, self.while_loop] * (indent < 3)
        forms += [self.jump] * (indent > 1)
        for _ in range(count):
            self.pick(forms)(indent, in_loop)

    def assignment(self, indent, _):
        target = self.named(VARIABLES)
        self.line(indent, "{} = {}", target, self.expression([target.kind], self.pick([1, 2, 3])))

    def update(self, indent, _):
        target = self.named(VARIABLES)
        symbols = {"bool": "&|^", "int": [each for each in OPERATORS if each != "/"]}.get(target.kind, "+-*/")
        symbol = self.pick(symbols)
        value = self.expression([kind for kind in KINDS if promoted(kind, target.kind) == target.kind])
        update = Code("", f"{symbol}= {value.native}", f"= {binary(symbol, target, value).model}")
        self.line(indent, "{} {}", target, update)

    def join(self, indent, _):
        """Give a variable a different type in each branch, and use it so that its common type shows."""
        name = next(self.names)
        a, b = self.pair(1)
        kind = promoted(a.kind, b.kind)
        for head, value in (("if {}:", a), ("else:", b)):
            self.line(indent, head, self.run_time_test(1))
            self.line(indent + 1, name + " = {}", value._replace(model=value.cast(kind)))
        product = binary("*", Code(kind, name, name), Code("f32", "t", "t"))
        self.line(indent, "z = {}", Code("f64", f"np.float64({product.native})", product.cast("f64")))

    def branch(self, indent, in_loop):
        for head in self.pick([["if {}:"], ["if {}:", "else:"], ["if {}:", "elif {}:", "else:"]]):
            self.line(indent, head, self.condition())
            self.block(indent + 1, self.pick([1, 2]), in_loop)

    def jump(self, indent, in_loop):
        self.line(indent, "if {}:", self.condition())
        self.line(indent + 1, self.pick(["break", "continue", "break", "continue", END]) if in_loop else END)

    def while_loop(self, indent, _):
        self.line(indent, "while {}:", self.condition())
        self.limit_turns(indent + 1)
        self.block(indent + 1, self.pick([1, 2]), in_loop=True)

    def for_loop(self, indent, _):
        name = next(self.names)
        is_short = self.random.random() < 0.5
        bounds = self.short_bounds() if is_short else self.any_bounds()
        listed = formatted("", ", ".join(["{}"] * len(bounds)), *bounds)
        self.line(indent, f"for {name} in {{}}:", Code("", f"range({listed.native})", f"m.range({listed.model})"))
        if not is_short:
            self.limit_turns(indent + 1)
        self.line(indent + 1, f"j ^= {name}")
        self.block(indent + 1, self.pick([0, 1, 2]), in_loop=True)

    def short_bounds(self):
        """Return the bounds of a short range that ends close to zero, or to an end of int64."""
        middle = literal(self.pick([0, LEAST + 8, GREATEST - 8]))
        nearby = [
            binary("%", self.expression(["int"], 1), literal(modulus)) for modulus in self.pick([(9, -9), (-9, 9)])
        ]
        start, stop = (binary("+", middle, each) for each in nearby)
        return start, stop, self.pick([literal(self.pick(SMALL)), self.expression(["int"], 0)])

    def any_bounds(self):
        return [self.expression(["int"], self.pick([0, 0, 1])) for _ in range(self.pick([2, 3, 3]))]

    def limit_turns(self, indent):
        self.line(indent, "turns += 1")
        self.line(indent, f"if turns > {MAX_TURNS}:")
        self.line(indent + 1, "break")


def defined(source, **scope):
    exec(compile(source, "<fuzz>", "exec"), scope := {"__name__": __name__, "np": np, **scope})
    return scope


def translated(source):
    """Return a Python function that calls what our translator makes of the source. Nothing is cached on disk."""
    scope = defined(source := source + ENTRY)
    scope["function"].source = scope["entry"].source = source
    parameters = tuple(PointerTo(np.dtype(each)) for each in (np.int64, np.float32, np.float64))
    with mock.patch.object(code_cache, "write"):
        entry = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(code_cache.load(scope["entry"], parameters))

    def call(p, a, b, s, t, x, y):
        arrays = np.array([p, a, b, 0], np.int64), np.array([s, t], np.float32), np.array([x, y], np.float64)
        entry(*(each.ctypes.data for each in arrays))
        return *arrays[0], *arrays[2]

    return call


def random_arguments(pick):
    integers = pick([SMALL, SMALL + LARGE, LARGE])
    floats = pick([FINITE[2:7], FLOATS])
    singles = (np.float32(pick(floats)) for _ in range(2))
    return pick([False, True]), pick(integers), pick(integers), *singles, *(np.float64(pick(floats)) for _ in range(2))


# Adding 0.0 drops the sign of a zero. On Arm, LLVM may give either for `min(0.0, -0.0)`, as it does for Numba.
_ZERO = 0.0 if platform.machine() in ("aarch64", "arm64") else -0.0


def shown(results):
    return [*map(int, results[:4]), *(repr(float(each) + _ZERO) for each in results[4:])]


def run_one(seed):
    """Return how many calls were compared with each, or why the translator refused the function."""
    writer = Writer(seed)
    source = "\n".join(writer.native) + "\n"
    try:
        ours = translated(source)
    except CompilerUnavailableError as error:
        if reasons := [each for each in REFUSALS if each in str(error)]:
            return {f"refused: {reasons[0]}": 1}
        raise AssertionError(f"seed {seed}: {error}\n{source}") from error
    theirs = numba.njit(defined(source)["function"])
    modelled = defined("\n".join(writer.model), m=(model := Model()))["function"]
    counts = collections.Counter(functions=1)
    for _ in range(CALLS):
        arguments = random_arguments(writer.pick)
        model.is_defined = True
        results = {"model": shown(modelled(*arguments)), "ours": shown(ours(*arguments))}
        if model.is_defined:
            results["numba"] = shown(theirs(*arguments))
        assert all(each == results["model"] for each in results.values()), (
            f"seed {seed}: {arguments}\n{results}\n{source}"
        )
        counts["calls compared with numba" if model.is_defined else "calls compared with the model alone"] += 1
    return counts


def fuzz(seeds):
    counts = collections.Counter()
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for seed in seeds:
            counts.update(run_one(seed))
    return counts


if __name__ == "__main__":
    print(dict(fuzz(range(*map(int, sys.argv[1:3])))))
