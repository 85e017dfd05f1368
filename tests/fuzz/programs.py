"""Random programs, built line by line while torch runs them so that most lines are valid."""

import functools
import math
import random
from types import SimpleNamespace
from typing import NamedTuple

import torch

from smallops.ops import OPS
from smallops.ops.registry import EVERY_DTYPE
from tests.strategies import values

MARGIN = 16  # the canary elements on each side of an input
SHAPES = [(), (1,), (3,), (3,), (19,), (1, 3), (3, 3), (3, 3), (3, 19), (2, 3, 3)]
DTYPES = [*EVERY_DTYPE, torch.float32, torch.float32, torch.float32, torch.int64]
NUMBERS = ["2", "-3", "0.5", "0.1", "True", "0"]
MODES = [*[""] * 6, "with torch.no_grad(): ", "with torch.no_grad(): ", "with torch.inference_mode(): "]
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floor_divide": "//", "remainder": "%", "lt": "<"}

# The arguments of each op after the first. {y} fits the first, {n} is a number, {v} either, {d} a dimension,
# {m} a mask, {i} a few indices and {j} an index for each element. A zero's sign from min or max is not promised,
# so divisors lose theirs.
EXACT = {
    **dict.fromkeys(["neg", "abs", "sign", "floor", "round", "relu", "isnan", "logical_not", "clone", "argmax"], ""),
    **dict.fromkeys(["add", "sub", "mul", "mul", "eq", "lt", "ge", "bitwise_xor"], "{v}"),
    **dict.fromkeys(["maximum", "minimum", "logical_and"], "{y}"),
    **dict.fromkeys(["div", "floor_divide", "remainder"], "abs({v})"),
    **dict.fromkeys(["amax", "argmin", "any", "count_nonzero", "max"], "{d}"),
    "clamp": "{n}, {n}",
    "masked_fill": "{m}, {n}",
    "roll": "1, {d}",
    "sort": "dim={d}, stable=True",
    "to": "{t}",
    "index_select": "{d}, {i}",
    "gather": "{d}, {j}",
    "scatter": "{d}, {j}, {n}",
    "getitem": "{i}",
    "cat": "{d}",
    "stack": "{d}",
    "where": "{x}, {v}",
    "multinomial": "1",
    **dict.fromkeys(["tril", "triu", "diag", "rand_like", "randn_like"], ""),
    "flip": "[{d}]",
    "index_fill": "{d}, {i}, {n}",
}
WRITES = {
    **{f"{name}_": rest for name, rest in EXACT.items() if f"{name}_" in OPS},
    "uniform_": "",
    "copy_": "{y}",
    "fill_": "{n}",
    "zero_": "",
    "setitem": "{k}, {n}",
}
# Nothing is computed from these, since a last bit could then decide a comparison.
CLOSE = {
    **dict.fromkeys(["exp", "tanh", "sigmoid", "sqrt", "log", "sum", "mean"], ""),
    **dict.fromkeys(["sum", "var", "softmax", "log_softmax", "logsumexp", "cumsum"], "{d}"),
    "matmul": "{w}",
    "addcmul": "{y}, {y}",
    "index_add": "{d}, {i}, {y}",
    "scatter_reduce": "{d}, {j}, {y}, 'sum'",
}
VIEWS = ["{x}.transpose(0, -1)", "{x}[..., 1:]", "{x}[::2]", "{x}[0]", "{x}[None]", "{x}.detach()", "{x}.expand(3, -1)"]
CONSTANTS = ["torch.ones_like({x})", "{x}.new_full((3,), 1)", "torch.tensor([2.0, 0.0, -1.0])"]  # for `fuse` to fold

TORCH = SimpleNamespace(**{name: op.reference for name, op in OPS.items()})
_VALUES = {dtype: values(4096, dtype, 0, special=False) for dtype in EVERY_DTYPE}
for _dtype in (torch.float32, torch.float64):
    _VALUES[_dtype][5::31] = torch.tensor([0, math.nan, math.inf, -0.0, 1, -math.inf, 0]).repeat(20)[:132]
_VALUES["index"] = torch.randint(37, (4096,), generator=torch.Generator().manual_seed(0)) % 19 // 6  # a few are 3


class Input(NamedTuple):
    kind: object  # a key of `_VALUES`
    shape: tuple
    step: int
    start: int
    requires_grad: bool

    def make(self, shift=0):
        """Return the memory, and the tensor in the middle of it."""
        strides, extent = [], self.step
        for size in reversed(self.shape):
            strides, extent = [extent, *strides], extent * size
        start = (self.start + shift) % 2048
        memory = _VALUES[self.kind][start : start + extent + 2 * MARGIN].clone()
        tensor = memory.as_strided(self.shape, strides, MARGIN)
        return memory, tensor.detach().requires_grad_() if self.requires_grad else tensor


class Line(NamedTuple):
    function: str  # in terms of `f`, which is torch's functions or smallops'
    method: str  # the same with methods and operators
    target: str | None
    slack: float | None = None  # None if the values are exact


@functools.lru_cache(maxsize=1 << 16)
def compiled(text):
    return compile(text, "<program>", "exec")


def look(value):
    if isinstance(value, torch.Tensor):
        version = None if value.is_inference() else value._version
        return (type(value), value.dtype, value.shape, value.stride(), value.requires_grad, version), value.tolist()
    return (value,), None


class Run:
    """One execution, and all that can be seen of it."""

    def __init__(self, functions):
        self.names, self.memories, self.seen = {"f": functions, "torch": torch}, [], []

    def add(self, source, shift=0):
        memory, self.names[f"a{len(self.memories)}"] = source.make(shift)
        self.memories.append(memory)

    def step(self, text, line):
        try:
            exec(compiled(text), self.names)
        except Exception as error:
            self.seen.append((look(type(error)), None))
            return False
        self.seen.append((look(self.names.get(line.target)), line.slack))
        return True

    def finish(self, slacks):
        tensors = {name: each for name, each in self.names.items() if isinstance(each, torch.Tensor)}
        tensors |= {f"a{place} memory": each for place, each in enumerate(self.memories)}
        addresses = [
            each.data_ptr() - each.storage_offset() * each.itemsize for each in tensors.values() if each.numel()
        ]
        self.seen += [(look(tensors[name]), slacks.get(name.split()[0])) for name in sorted(tensors)]
        self.seen.append((look(len(set(addresses))), None))
        return self.seen


class Program:
    def __init__(self, seed):
        self.seed, self._random = seed, random.Random(seed)
        self.inputs, self.lines, self.failed, self.slacks = [], [], set(), {}
        self.default_dtype = torch.float64 if self._random.random() < 0.05 else torch.float32
        self._run, self._usable = Run(TORCH), []
        self.begin()
        for _ in range(2):
            self._usable.append(self._input(self._random.choice(DTYPES), self._random.choice(SHAPES)))
        for _ in range(self._random.randint(3, 9)):
            self._add_line()
        self.expected = self._run.finish(self.slacks)
        del self._run

    def begin(self):
        torch.default_generator.manual_seed(self.seed)
        if torch.get_default_dtype() != self.default_dtype:
            torch.set_default_dtype(self.default_dtype)

    def __str__(self):
        inputs = [f"a{place} = {each}" for place, each in enumerate(self.inputs)]
        return "\n".join([f"# seed {self.seed}", *inputs, *(line.function for line in self.lines)])

    def _input(self, kind, shape):
        chance = self._random.random()
        needs_grad = chance < 0.08 and kind in (torch.float32, torch.float64)
        self.inputs.append(
            Input(kind, tuple(shape), 2 if chance > 0.85 else 1, self._random.randrange(2048), needs_grad)
        )
        self._run.add(self.inputs[-1])
        return f"a{len(self.inputs) - 1}"

    def _add_line(self):
        choose, chance = self._random.choice, self._random.random()
        self._x, target = choose(self._usable[-3:]), f"v{len(self.lines)}"
        self._operands = [self._x]
        if chance < 0.12 and len(self._usable) > 1:
            self._usable.remove(self._x)
            line = Line(f"del {self._x}", f"del {self._x}", None)
        elif chance < 0.3:
            text = f"{target} = {choose(VIEWS if chance < 0.25 else CONSTANTS).format(x=self._x)}"
            line = Line(text, text, target)
        elif chance > 0.88 and (calls := [each for each in self.lines if each.target]):  # for `fuse` to merge
            *texts, old, slack = choose(calls)
            line = Line(*(text.replace(f"{old} = ", f"{target} = ") for text in texts), target, slack)
        else:
            line = self._call(WRITES if chance < 0.47 else CLOSE if chance < 0.62 else EXACT, target)
        self.lines.append(line)
        if not self._run.step(line.function, line):
            self.failed.add(len(self.lines) - 1)
        elif line.slack is not None:
            self.slacks[target] = line.slack
        elif isinstance(result := self._run.names.get(line.target), torch.Tensor) and 0 < result.numel() < 400:
            self._usable.append(target)

    def _call(self, table, target):
        name, x = self._random.choice(list(table)), self._x
        rest = table[name].format_map(self)
        if name == "argmin" and not self._run.names[x].dim():
            rest = ""  # given a dimension, torch reads a size that the tensor does not have
        first = f"[{x}, {self['y']}]" if name in ("cat", "stack") else self["m"] if name == "where" else x
        function, end = f"f.{name}({first}, {rest}", ")[0]" if name in ("max", "sort") else ")"
        slack = self._slack() if table is CLOSE else None
        if "out" in OPS[name].signature.parameters and end == ")" and self._random.random() < 0.25:
            method = function = f"{function}{', ' * bool(rest)}out={self._out(function + end, slack)}"
        elif name in OPERATORS and self._random.random() < 0.7:
            method = f"({x} {OPERATORS[name]} {rest}"
        elif name in ("getitem", "setitem"):
            index, _, value = rest.rpartition(", ")
            method = f"{x}[{index}] = {value}; {target} = (None" if index else f"({x}[{rest}]"
        else:
            method = f"{x}.{name}({rest}" if first == x and hasattr(torch.Tensor, name) else function
        mode = self._random.choice(MODES)
        method = method if name == "setitem" else f"{target} = {method}"
        return Line(f"{mode}{target} = {function}{end}", f"{mode}{method}{end}", target, slack)

    def _out(self, call, slack):
        """Return a tensor for a call's result, which for an exact op may overlap its operands."""
        state = torch.get_rng_state()
        try:
            result = eval(call, self._run.names)
        except Exception:
            return None
        finally:
            torch.set_rng_state(state)
        if slack is None and self._run.names[self._x].shape == result.shape and self._random.random() < 0.4:
            return self._x
        name = self._input(result.dtype, result.shape)
        if slack is not None:
            self.slacks[name] = slack
        return name

    def _slack(self):
        sizes = [
            self._run.names[name].detach().double().nan_to_num(0, 0, 0).abs().max().item() for name in self._operands
        ]
        return 2e-5 * max(10.0, *sizes) ** 2

    def __getitem__(self, placeholder):
        choose, x = self._random.choice, self._run.names[self._x]
        if placeholder == "v":
            placeholder = choose("yyn")
        if placeholder == "y":
            fitting = [name for name in self._usable if self._run.names[name].shape in (x.shape, x.shape[1:], ())]
            fresh = self._random.random() < 0.3
            name = self._input(choose([x.dtype, *DTYPES]), x.shape) if fresh else choose(fitting)
            self._operands.append(name)
            return name
        return {
            "x": lambda: self._x,
            "n": lambda: choose(NUMBERS),
            "d": lambda: choose([0, -1]),
            "t": lambda: choose(DTYPES),
            "m": lambda: self._input(torch.bool, x.shape),
            "i": lambda: self._input("index", (3,)),
            "j": lambda: self._input("index", x.shape),
            "k": lambda: self[choose("dim")],
            "w": lambda: self._input(x.dtype, (*x.shape[-1:], choose([1, 3, 19]))[: choose([1, 2, 2])]),
        }[placeholder]()
