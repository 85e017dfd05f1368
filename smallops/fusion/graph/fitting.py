"""Given what three runs made at three sizes, works out what a run would make at a fourth.

All must be alike but for numbers, and each number must lie on a line. A layout may also lie on a parabola, as the
strides of a square do. Three points do not prove that, so whoever uses a layout has to check it.
"""

import dataclasses
import functools
import math
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from smallops.dispatch.trees import rebuilt
from smallops.fusion.graph.arithmetic import is_equal
from smallops.fusion.graph.ir import Container, Layout, Node, Output, Root, Symbol, Variable, View
from smallops.fusion.graph.references import Reference

_BY_VALUE = (
    str,
    bytes,
    bool,
    complex,
    range,
    frozenset,
    np.generic,
    torch.device,
    torch._C._autograd.CreationMeta,
    types.MethodType,
    types.BuiltinMethodType,
    types.MethodWrapperType,
)
# These may differ in any way.
_FREE = {
    (Symbol, "example"),
    (Output, "identity"),
    (Output, "view_of"),
    (Node, "left_to_torch"),
}
_CURVED = {(View, "start"), (Variable, "form")}


class MisfitError(Exception):
    """The runs differ in some other way, or the size is not one that they tell of."""


class Size(NamedTuple):
    value: int
    made: dict[int, object]  # so that what was one object stays one


Maker = Callable[[Size], Any]


class Fit:
    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._known: dict[int, tuple[tuple[Any, ...], Maker | None]] = {}

    def maker(self, values: Sequence[Any], may_curve: bool = False) -> Maker:
        last = values[-1]
        return self.varying(values, may_curve) or (lambda _: last)

    def varying(self, values: Sequence[Any], may_curve: bool = False) -> Maker | None:
        """Return None if the last of the values will do at any size."""
        a, b, c = values
        if a is c and b is c:
            return None
        kind = type(c)
        if type(a) is not kind or type(b) is not kind:
            raise MisfitError
        if kind is int:
            return self._integer(values, may_curve)
        if kind is float:
            return self._real(values)
        if kind is Layout:
            return self._layout(values)
        if issubclass(kind, Root | Container):
            return self._unique(values)
        if dataclasses.is_dataclass(kind) or kind is Variable:
            return self._record(values)
        if issubclass(kind, tuple | list | dict):
            if len({tuple(each) if isinstance(each, dict) else len(each) for each in values}) > 1:
                raise MisfitError
            parts = [list(each.values()) if isinstance(each, dict) else each for each in values]
            return self._built(functools.partial(rebuilt, c), list(zip(*parts, strict=True)), may_curve)
        if kind in (slice, functools.partial, types.FunctionType):
            return self._built(functools.partial(_put_together, c), list(zip(*map(_taken_apart, values), strict=True)))
        if not (_is_alike(a, c) and _is_alike(b, c)):
            raise MisfitError
        return None

    def _built(self, build: Callable[[list[Any]], object], parts: list[Any], may_curve: bool = False) -> Maker | None:
        return _builder(build, [each[-1] for each in parts], [self.varying(each, may_curve) for each in parts])

    def _record(self, values: Sequence[Any]) -> Maker | None:
        kind = type(values[-1])
        names = kind._fields if kind is Variable else [each.name for each in dataclasses.fields(kind) if each.init]
        parts = {name: [getattr(each, name) for each in values] for name in names}
        if kind is Node and len(set(map(bool, parts["left_to_torch"]))) > 1:
            raise MisfitError
        makers = [
            None if (kind, name) in _FREE else self.varying(parts[name], (kind, name) in _CURVED) for name in names
        ]
        build = _checked_view if kind is View else kind
        return _builder(lambda items: build(*items), [each[-1] for each in parts.values()], makers)

    def _unique(self, values: Sequence[Any]) -> Maker | None:
        key = id(values[-1])
        if key not in self._known:
            if any(id(each) in self._known for each in values):
                raise MisfitError
            make = self._record(values)
            once = make and (lambda size: size.made.get(key) or size.made.setdefault(key, make(size)))
            self._known |= dict.fromkeys(map(id, values), (tuple(values), once))
        if any(map(operator.is_not, values, self._known[key][0])):
            raise MisfitError
        return self._known[key][1]

    def _layout(self, layouts: Sequence[Layout]) -> Maker | None:
        if layouts[0] == layouts[1] == layouts[2]:
            return None
        if len({(each.dtype, len(each.shape)) for each in layouts}) > 1:
            raise MisfitError
        dims = list(zip(*(each.shape for each in layouts), strict=True))
        changing = [place for place, dim in enumerate(dims) if len(set(dim)) > 1]
        if sum(1 + bool(self._bend(dims[place])) for place in changing) > 2:
            raise MisfitError
        shape, strides = (self.maker([each[field] for each in layouts], may_curve=True) for field in (1, 2))
        dtype, key = layouts[-1].dtype, hash(tuple(layouts))

        def make(size: Size) -> object:
            if (layout := size.made.get(key)) is None:
                layout = size.made[key] = Layout(dtype, shape(size), strides(size))
                # torch treats a size of one differently: it broadcasts, and has any stride.
                if any(layout.shape[place] < 2 for place in changing) or any(each < 0 for each in layout.strides):
                    raise MisfitError
            return layout

        if any(dim < 2 for place in changing for dim in dims[place]):
            raise MisfitError
        return make

    def _bend(self, values: Sequence[float]) -> float:
        (x, y, z), (a, b, c) = self._sizes, values
        return (c - a) * (y - x) - (b - a) * (z - x)

    def _integer(self, values: Sequence[int], may_curve: bool) -> Maker | None:
        (x, y, z), (a, b, c), bend = self._sizes, values, self._bend(values)
        if a == b == c:
            return None
        if bend and not may_curve:
            raise MisfitError
        spread = (z - x) * (z - y)

        def make(size: Size) -> int:
            rise, rest = divmod((size.value - x) * ((b - a) * spread + bend * (size.value - y)), (y - x) * spread)
            if rest:
                raise MisfitError
            return int(a + rise)

        return make

    def _real(self, values: Sequence[float]) -> Maker | None:
        """The gradient of a mean has the reciprocal of a size."""
        x, y, z = self._sizes
        if all(is_equal(each, values[-1]) for each in values):
            return None
        for change in (float, lambda value: 1 / value if value else math.nan):
            a, b, c = map(change, values)
            if math.isclose(a + (b - a) * (z - x) / (y - x), c, rel_tol=1e-14) and a != b:
                return functools.partial(
                    lambda change, a, b, size: change(a + (b - a) * (size.value - x) / (y - x)), change, a, b
                )
        raise MisfitError


def _builder(build: Callable[[list[Any]], object], last: list[object], makers: list[Maker | None]) -> Maker | None:
    changing = [(place, make) for place, make in enumerate(makers) if make]

    def make_whole(size: Size) -> object:
        items = last.copy()
        for place, make in changing:
            items[place] = make(size)
        return build(items)

    return make_whole if changing else None


def _checked_view(root: Root, layout: Layout, start: int, requires_grad: bool) -> View:
    if start < 0 or start + layout.extent > root.layout.extent:
        raise MisfitError
    return View(root, layout, start, requires_grad)


def _taken_apart(value: Any) -> tuple[object, ...]:
    if type(value) is slice:
        return value.start, value.stop, value.step
    if type(value) is functools.partial:
        return value.func, value.args, value.keywords
    return value.__code__, value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]


def _put_together(model: Any, parts: list[Any]) -> object:
    if type(model) is slice:
        return slice(*parts)
    if type(model) is functools.partial:
        return functools.partial(parts[0], *parts[1], **parts[2])
    return types.FunctionType(
        parts[0], model.__globals__, model.__name__, parts[1], tuple(map(types.CellType, parts[2]))
    )


def _is_alike(a: Any, b: Any) -> bool:
    if type(a) is torch.Tensor:  # a constant
        return bool(a.dtype is b.dtype and repr(a.tolist()) == repr(b.tolist()))
    if type(a) is Reference:
        return a.get() is b.get()
    if type(a) is operator.itemgetter:
        return repr(a) == repr(b)
    return a is b or (isinstance(a, _BY_VALUE) and bool(is_equal(a, b)))
