"""The places in which the state fuzzer keeps a number, each with many ways to read it and to change it.

In the templates, `@` stands for the place's own name and `$` for a value.
"""

from typing import NamedTuple

PRELUDE = """
import collections, contextlib, contextvars, copy, dataclasses, functools, io, itertools, operator, random
import threading, types, weakref
import numpy as np, torch
"""


class Place(NamedTuple):
    setup: str
    reads: list[str]  # expressions, of which the first is the plainest
    writes: list[str]  # statements
    upheavals: tuple[str, ...] = ()  # statements that remove, replace or shadow something on the way


def _attribute(setup, *upheavals, has_dict=True):
    reads = [
        *("@.k", "getattr(@, 'k', 7)", "getattr(@, 'K'.lower())", "[getattr(@, a, 7) for a in ('j', 'k')][1]"),
        *("(@.k if hasattr(@, 'k') else 7)", "operator.attrgetter('k')(@)", "next(map(getattr, [@], ['k']))"),
        *("type(@).__getattribute__(@, 'k')", "int('{0.k}'.format(@))", "int(f'{@.k}')", "by_pattern(@)"),
        *("max([@], key=operator.attrgetter('k')).k", "functools.reduce(getattr, ['k'], @)"),
        *("functools.partial(getattr, @)('k')", "getattr(*(a for a in (@, 'k')))"),
    ]
    writes = ["@.k = $", "setattr(@, 'k', $)", "type(@).__setattr__(@, 'k', $)", "list(map(setattr, [@], 'k', [$]))"]
    if has_dict:
        reads += ["vars(@).get('k', 7)", "@.__dict__['k']", "dict(vars(@))['k']", "('k' in dir(@))"]
    return Place(setup, reads, writes, ("del @.k", *upheavals))


def _instance(body, *upheavals, base="", init="@.k = 1"):
    setup = f"class C@({base}):\n    {body}\nclass D@(C@):\n    pass\n@ = D@()\n{init}"
    common = ("@ = D@()", "@.__dict__ = {'k': $}", "C@.k = $", "D@.k = property(lambda _: $)", "@.__class__ = C@")
    place = _attribute(setup, *common, *upheavals)
    return place._replace(
        reads=[*place.reads, "copy.copy(@).k", "weakref.ref(@)().k"],
        writes=[*place.writes, "vars(@)['k'] = $", "@.__dict__.update(k=$)"],
    )


def _mapping(make, *more):
    reads = [
        *("@['k']", "@.get('k', 7)", "('k' in @)", "len(@)", "sum(@.values())", "{**@}.get('k', 7)", "bool(@)"),
        *("(lambda k=7, **_: k)(**@)", "list(@.items())[0][1]", "operator.getitem(@, 'k')", "len(str(@))"),
        *("sum(map(@.get, @))", "(@ == {'k': 1, 'j': 2})", "types.MappingProxyType(@)['k']", "by_keys(@)"),
        *("operator.itemgetter('k')(@)", "int('%(k)d' % @)", "copy.deepcopy(@)['k']", "len(next(iter(@)) * 2)"),
    ]
    writes = ["@['k'] = $", "@.update(k=$)", "operator.setitem(@, 'k', $)", "@.__setitem__('k', $)"]
    upheavals = ("@.pop('k', 0)", "@.clear()", "@['i'] = $", "@['k'] = @.pop('k', $)", f"@ = {make}")
    return Place(f"@ = {make}", reads, writes, (*upheavals, *more))


def _sequence(make, *more):
    reads = [
        *("@[0]", "@[-1]", "len(@)", "sum(@)", "max(@)", "[*@][0]", "next(iter(@))", "(1 in @)", "sorted(@)[0]"),
        *(
            "sum(a * b for a, b in enumerate(@))",
            "next(reversed(@))",
            "(lambda a, *_: a)(*@)",
            "sum(itertools.chain(@))",
        ),
        *("sum(map(sum, (a for a in [@])))", "int(torch.Size(list(map(int, @))).numel())", "len(repr([@]))"),
    ]
    return Place(f"@ = {make}", reads, ["@[0] = $", "operator.setitem(@, 0, $)"], (f"@ = {make}", *more))


_GROWING = ("@.append($)", "@.reverse()", "@.extend([$])", "@.insert(0, $)", "@.pop()")

PLACES = {
    "global": Place(
        "@ = 1", ["@", "globals()['@']", "globals().get('@', 7)"], ["@ = $", "globals()['@'] = $"], ("del @",)
    ),
    "shadowed builtin": Place("", ["abs(-1)"], ["globals()['abs'] = lambda _, v=$: v"], ("globals().pop('abs', 0)",)),
    "closure": Place(
        "def make@(v=1):\n    def put(n):\n        nonlocal v\n        v = n\n"
        "    return (lambda: v), put\n@, put@ = make@()",
        ["@()", "@.__closure__[0].cell_contents", "@.__call__()"],
        ["put@($)", "@.__closure__[0].cell_contents = $"],
        ("@, put@ = make@($)",),
    ),
    "default": Place(
        "def @(a=1, *, b=0):\n    return a + b",
        ["@()", "@.__defaults__[0]"],
        ["@.__defaults__ = ($,)", "@.__kwdefaults__['b'] = $"],
        ("@.__code__ = (lambda a=1, *, b=0: a * 2).__code__",),
    ),
    "instance": _instance("pass"),
    "class attribute": _instance("k = 2", "del C@.k", "D@.k = $", init=""),
    "fallback": _instance(
        "def __getattr__(self, name):\n        return object.__getattribute__(self, 'j')", init="@.j = 3"
    ),
    "property": _instance("k = property(lambda s: s.j, lambda s, v: setattr(s, 'j', v))", "@.j = $"),
    "cached property": _instance("j = 2\n    k = functools.cached_property(lambda s: s.j)", "@.j = $", init=""),
    "torch module": _instance("pass", base="torch.nn.Module"),
    "slot": _attribute("class C@:\n    __slots__ = 'k', 'j'\n@ = C@()\n@.k = 1", "@ = C@()", has_dict=False),
    "class": _attribute(
        "class B@:\n    k = 1\nclass @(B@):\n    pass", "B@.k = $", "@.__bases__ = (type('E', (B@,), {'k': $}),)"
    ),
    "metaclass": _attribute("class M@(type):\n    k = 1\nclass @(metaclass=M@):\n    pass", "M@.k = $"),
    "module": _attribute("@ = types.ModuleType('m')\n@.k = 1", "@.__getattr__ = lambda _: $"),
    "namespace": _attribute("@ = types.SimpleNamespace(k=1)"),
    "function attribute": _attribute("@ = lambda: 0\n@.k = 1"),
    "tensor attribute": _attribute("@ = torch.ones(1)\n@.k = 1"),
    "thread's own": _attribute("@ = threading.local()\n@.k = 1"),
    "dict with attributes": _attribute(
        "class C@(dict):\n    __getattr__, __setattr__ = dict.get, dict.__setitem__\n@ = C@(k=1)", "@['k'] = $"
    ),
    "method": Place(
        "class B@:\n    def f(s): return 1\nclass C@(B@):\n    def f(s): return super().f() + 1\n@ = C@()",
        ["@.f()", "C@.f(@)", "operator.methodcaller('f')(@)", "super(C@, @).f()", "isinstance(@, B@)"],
        ["B@.f = lambda _, v=$: v", "@.f = lambda v=$: v"],
        ("del C@.f", "@.__class__ = B@"),
    ),
    "operators": Place(
        "class C@:\n    v = 1\n    __len__ = __index__ = __neg__ = __call__ = lambda s: s.v\n"
        "    __radd__ = __getitem__ = lambda s, _: s.v\n@ = C@()",
        [
            "len(@)",
            "bool(@)",
            "(not @)",
            "-@",
            "@()",
            "(1 + @)",
            "@[0]",
            "sum([@])",
            "len(range(@))",
            "sum(a for a in [@])",
        ],
        ["@.v = $", "C@.v = $"],
        tuple(
            f"C@.__{name}__ = lambda *_: {value}"
            for name, value in (("len", 9), ("bool", False), ("radd", 9), ("call", 9))
        ),
    ),
    "dict": _mapping("{'k': 1, 'j': 2}"),
    "ordered dict": _mapping("collections.OrderedDict(k=1, j=2)", "@.move_to_end('k')"),
    "default dict": _mapping("collections.defaultdict(int, k=1)"),
    "user dict": _mapping("collections.UserDict(k=1)"),
    "chain map": _mapping("collections.ChainMap({}, {'k': 1})", "@.maps[1]['k'] = $"),
    "list": _sequence("[1, 2]", *_GROWING, "@ += [$]", "@[:] = [$]", "@.sort()"),
    "deque": _sequence("collections.deque([1, 2], 3)", *_GROWING, "@.rotate()"),
    "bytearray": _sequence("bytearray([1, 2])", "@.reverse()"),
    "array": _sequence("np.array([1, 2])", "@ += 1", "@.fill($)", "np.add(@, 1, out=@)", "@[:1][0] = $"),
    "tensor": Place(
        "@ = torch.ones(2)",
        ["@.sum().item()", "int(@[0])", "bool(@[1] > 1)", "@.tolist()[0]", "len(@)", "float(@.numpy()[1])"],
        ["@ = torch.full((2,), $ * 1.0)", "@[0] = $", "@ = @ * 0 + $"],
        ("@ = torch.ones(3)", "@ += 1", "@ = torch.nn.Parameter(torch.ones(2), False)"),
    ),
    "tensors in a dict": Place(
        "@ = {'k': (torch.ones(1), torch.ones(1))}",
        ["@['k'][0].item()", "sum(a.item() for a in @['k'])", "(@['k'][0] is @['k'][1])", "len(@['k'])"],
        ["@['k'] = (torch.ones(1) * $, @['k'][0])", "@['k'] = (torch.ones(1) * $,) * 2"],
        ("@['k'] = @['k'][:1] * 3",),
    ),
    "log": Place("@ = [0]", ["@[-1]", "len(@)", "sum(@[-2:])"], ["@.append($)", "@ += [$, 1]"], ("del @[1:]",)),
    "set": Place(
        "@ = {1}", ["len(@)", "(2 in @)", "sum(@)", "len(@ | {3})"], ["@.add($)", "@.discard($)"], ("@.clear()",)
    ),
    "nested": Place(
        "@ = ({'a': [types.SimpleNamespace(k=[1])]},)",
        ["@[0]['a'][0].k[0]", "len(str(@))", "copy.deepcopy(@)[0]['a'][0].k[0]", "sum(sum(a.k) for a in @[0]['a'])"],
        ["@[0]['a'][0].k[0] = $", "@[0]['a'][0].k = [$]", "@[0]['a'] = [types.SimpleNamespace(k=[$])]"],
    ),
    "dataclass": Place(
        "@ = Record(1, [2])",
        [
            "@.k",
            "dataclasses.asdict(@)['k']",
            "dataclasses.replace(@).more[0]",
            "(@ == Record(1, [2]))",
            "len(repr(@))",
        ],
        ["@.k = $", "@.more[0] = $"],
    ),
    "partial": Place("@ = functools.partial(lambda k: k, k=1)", ["@()", "@.keywords['k']"], ["@.keywords['k'] = $"]),
    "cache": Place(
        "s@ = [1]\n@ = functools.lru_cache(2)(lambda a=0: s@[0] + a)",
        ["@()", "@(1)", "@(a=2)", "sum(map(@, [1]))", "@.__wrapped__()"],
        ["s@[0] = $", "s@[0] = $; @.cache_clear()"],
        ("@($)", "@(5); @(6)"),
    ),
    "context variable": Place("@ = contextvars.ContextVar('v', default=1)", ["@.get()", "@.get(7)"], ["@.set($)"]),
    "generator": Place(
        "@ = (a % 5 for a in itertools.count())",
        ["next(@)", "sum(itertools.islice(@, 1))", "@.send(None)"],
        ["next(@)"],
    ),
    "iterator": Place(
        "@ = itertools.cycle([1, 2, 3])", ["next(@)", "next(zip(@))[0]", "next(a for a in @)"], ["next(@)"]
    ),
    "random": Place("@ = random.Random(0)", ["@.randrange(5)", "int(@.random() * 5)"], ["@.seed($)"]),
    "file": Place("@ = io.StringIO()", ["@.tell()"], ["print($, file=@)", "@.write('a')"]),
}

# What the templates call.
HELPERS = """
@dataclasses.dataclass
class Record:
    k: int
    more: list

def by_pattern(holder):
    match holder:
        case object(k=value):
            return value
    return 7

def by_keys(mapping):
    match mapping:
        case {"k": value}:
            return value
    return 7

@contextlib.contextmanager
def block():
    yield
"""
