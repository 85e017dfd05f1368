"""Finds everything that a native function is made of, for the cache key."""

import dis
import functools
import sys
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, NoneType

import numpy as np

from smallops.compiler.primitives import ArgumentReader, External, Primitive
from smallops.compiler.structs import PointerTo, Struct

# How many bits of an instruction's argument are flags, below the index of the name.
_FLAG_BITS = {"LOAD_GLOBAL": 1, "LOAD_ATTR": int(sys.version_info >= (3, 12)), "LOAD_METHOD": 0}
_CACHE = dis.opmap["CACHE"]
_BLANK = ("", "")
_SELF_DESCRIBING = (Primitive, int, float, type, NoneType, BuiltinFunctionType)


class Dependencies:
    """The functions, structs, primitives and constants that one function reaches.

    `description` changes whenever the code compiled from them could. It holds no address.
    """

    def __init__(self, *roots: object) -> None:
        self.items: dict[object, int] = {}  # a number for each function, struct, class and primitive
        self.description: list[str] = []
        for root in roots:
            self._visit(root)

    def _visit(self, item: object) -> None:
        if isinstance(item, FunctionType | Primitive | Struct | type):
            if item in self.items:
                self.description.append(f"item {self.items[item]}")
                return
            self.items[item] = len(self.items)
        description, parts = _take_apart(item)
        self.description.append(description)
        for part in parts:
            self._visit(part)


def _take_apart(item: object) -> tuple[str, list[object]]:
    if isinstance(item, FunctionType):
        return f"{describe_code(item.__code__)} {vars(item)}", list(_references(item))
    if isinstance(item, Struct):
        return "singleton", [type(item)]
    if isinstance(item, type) and issubclass(item, Struct):
        return f"{item.__name__} {item.fields}", [field.type for field in item.fields.values()]
    if isinstance(item, PointerTo):
        return "pointer", [item.element]
    if isinstance(item, External):
        return repr(item), [item.returns]
    if isinstance(item, ArgumentReader):
        return "reader", [item.parameters]
    if isinstance(item, tuple):
        return f"tuple of {len(item)}", list(item)
    if isinstance(item, np.dtype):
        return f"dtype {item.str}", []
    if isinstance(item, np.generic):
        return f"{item.dtype.str} {item.tobytes().hex()}", []
    if isinstance(item, _SELF_DESCRIBING):
        return repr(item), []
    raise TypeError(f"native code cannot refer to {item!r}")


def describe_code(code: CodeType) -> str:
    names = code.co_varnames, code.co_freevars, code.co_names
    return f"{code.co_argcount} {code.co_code.hex()} {names} {code.co_consts}"


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and every code object nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _references(function: FunctionType) -> Iterator[object]:
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    closure = dict(zip(function.__code__.co_freevars, cells, strict=True))
    module = None
    for kind, name in _loads(function.__code__):
        scope: Mapping[str, object] = {}
        if kind == "LOAD_GLOBAL":
            scope = function.__globals__
        elif kind == "LOAD_DEREF":
            scope = closure
        elif kind in ("LOAD_ATTR", "LOAD_METHOD") and module:
            scope = vars(module)
        item = scope.get(name) if scope else None
        module = item if isinstance(item, ModuleType) else None
        if item is not None and module is None:
            yield item


@functools.cache
def _loads(code: CodeType) -> list[tuple[str, str]]:
    """Return the instructions that load by name. One blank stands for any others in between.

    `dis` would take ten times as long, at the first use of every kernel.
    """
    found = [_BLANK]
    extension = 0
    for opcode, low_byte in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if opcode == _CACHE:
            continue
        argument = extension | low_byte
        kind = dis.opname[opcode]
        extension = argument << 8 if opcode == dis.EXTENDED_ARG else 0
        if kind == "LOAD_DEREF":
            found.append((kind, code._varname_from_oparg(argument)))  # type: ignore[attr-defined]
        elif kind in _FLAG_BITS:
            found.append((kind, code.co_names[argument >> _FLAG_BITS[kind]]))
        elif not extension and found[-1] is not _BLANK:
            found.append(_BLANK)
    return found
