"""The values of native code, and the LLVM instructions that convert, load and store them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from smallops.compiler.structs import PointerTo

# What an expression gives: a `Value`, a tuple of items, or a Python object that is known while compiling.
Item: TypeAlias = Any

BIT, BYTE, INT32, INT64 = map(ir.IntType, (1, 8, 32, 64))
ADDRESS = ir.PointerType()
BOOL, INT, FLOAT = map(np.dtype, (np.bool_, np.int64, np.float64))
_LITERALS = {bool: BOOL, int: INT, float: FLOAT}


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An LLVM value and its native type: a dtype, a struct class, a `PointerTo` or a `Vector`."""

    type: Any
    ir: Any


@dataclass(frozen=True)
class Vector:
    element: np.dtype[Any]
    count: int


def ir_type(kind: object) -> ir.Type:
    if isinstance(kind, Vector):
        return ir.VectorType(ir_type(kind.element), kind.count)
    if not isinstance(kind, np.dtype):
        return ADDRESS
    if kind.kind == "f":
        return ir.FloatType() if kind.itemsize == 4 else ir.DoubleType()
    return BIT if kind.kind == "b" else ir.IntType(8 * kind.itemsize)


def is_address(kind: object) -> bool:
    return isinstance(kind, type | PointerTo)


def as_value(item: Item) -> Value:
    """Return an item as a `Value`. A Python int or float becomes a 64-bit constant."""
    if type(item) is Value:
        return item
    if not (isinstance(item, np.generic) or type(item) in _LITERALS):
        raise TypeError(f"a number or an address is needed, not {item!r}")
    constant = item if isinstance(item, np.generic) else _LITERALS[type(item)].type(item)
    return Value(constant.dtype, ir_type(constant.dtype)(constant.item()))


def common_type(*items: Item) -> Any:
    """Return the type that items are promoted to. As with NumPy's arrays, a float32 and an int64 give a float64."""
    kinds = list(dict.fromkeys(as_value(each).type for each in items))
    if len(kinds) == 1:
        return kinds[0]
    if not all(isinstance(each, np.dtype) and each.kind != "u" for each in kinds):
        raise TypeError(f"there is no common type of {kinds}")
    return np.result_type(*kinds)


class Emitter:
    """Writes the body of one LLVM function."""

    def __init__(self, function: ir.Function) -> None:
        self.function = function
        self.module = function.module
        self.builder = ir.IRBuilder(function.append_basic_block())

    def cast(self, item: Item, to: Any, saturate: bool = True) -> Value:
        """Convert as C does. A float beyond an integer type saturates, with NaN as 0, or else is undefined as in C."""
        value = as_value(item)
        if isinstance(value.type, np.dtype) == isinstance(to, np.dtype) and value.type == to:
            return value
        if to is BOOL:
            return as_value(self.truth(value))
        if not (isinstance(value.type, np.dtype) and isinstance(to, np.dtype)):
            raise TypeError(f"{value.type} cannot be converted to {to}")
        kind = value.type.kind
        grows = to.itemsize > value.type.itemsize
        builder = self.builder
        if to.kind == "f":
            convert = builder.sitofp if kind == "i" else builder.uitofp
            convert = (builder.fpext if grows else builder.fptrunc) if kind == "f" else convert
        elif kind == "f" and saturate:
            name = f"llvm.fpto{'s' if to.kind == 'i' else 'u'}i.sat.i{8 * to.itemsize}.f{8 * value.type.itemsize}"
            return Value(to, self.call(name, ir_type(to), [value.ir]))
        elif kind == "f":
            convert = builder.fptosi if to.kind == "i" else builder.fptoui
        else:
            convert = (builder.sext if kind == "i" else builder.zext) if grows or kind == "b" else builder.trunc
        return Value(to, convert(value.ir, ir_type(to)))

    def truth(self, item: Item) -> Value | bool:
        if type(item) is not Value:
            return bool(item)
        if item.type is BOOL:
            return item
        is_float = isinstance(item.type, np.dtype) and item.type.kind == "f"
        compare = self.builder.fcmp_unordered if is_float else self.builder.icmp_unsigned
        return Value(BOOL, compare("!=", item.ir, item.ir.type(None)))

    def word(self, item: Item) -> ir.Value:
        """Return an integer, a bool or an address as 64 bits."""
        value = as_value(item)
        if is_address(value.type):
            return self.builder.ptrtoint(value.ir, INT64)
        if value.type.kind == "f":
            raise TypeError("an integer is needed, not a float")
        return self.cast(value, INT).ir

    def from_word(self, word: ir.Value, kind: Any) -> Value:
        if is_address(kind):
            return Value(kind, self.builder.inttoptr(word, ADDRESS))
        return self.cast(Value(INT, word), kind)

    def offset(self, address: ir.Value, count: Item, size: int = 1) -> ir.Value:
        return self.builder.gep(address, [self.word(count)], source_etype=ir.ArrayType(BYTE, size))

    def load(self, address: ir.Value, kind: Any, alias_class: str = "") -> Value:
        stored = self.builder.load(address, typ=BYTE if kind is BOOL else ir_type(kind))
        if alias_class:
            self._classify(stored, alias_class)
        return self.widened(Value(np.dtype(np.uint8), stored) if kind is BOOL else Value(kind, stored), kind)

    def widened(self, value: Value, kind: Any) -> Value:
        """Convert what memory or a C function gave to `kind`, or to int64 if that is any integer type."""
        return self.cast(value, INT if isinstance(kind, np.dtype) and kind.kind in "iu" else kind)

    def store(self, address: ir.Value, kind: Any, item: Item) -> None:
        """Store an item as `kind`. A float must fit an integer `kind`: saturating would slow down every such copy."""
        value = self.cast(item, kind, saturate=False).ir
        self._classify(self.builder.store(self.builder.zext(value, BYTE) if kind is BOOL else value, address), "stored")

    def _classify(self, access: ir.Instruction, alias_class: str) -> None:
        """Tell LLVM that accesses of different classes never touch the same memory."""
        node = self.module.add_metadata
        kind = node([alias_class, node(["smallops"]), INT64(0)])
        access.set_metadata("tbaa", node([kind, kind, INT64(0)]))

    def call(self, name: str, returns: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
        """Call one of LLVM's intrinsics, or a C function."""
        prototype = ir.FunctionType(returns, [argument.type for argument in arguments])
        return self.builder.call(self.module.globals.get(name) or ir.Function(self.module, prototype, name), arguments)

    def branch(self, condition: Value) -> tuple[ir.Block, ir.Block]:
        """End the current block with a branch. Return the new blocks for a true and for a false condition."""
        blocks = self.function.append_basic_block(), self.function.append_basic_block()
        self.builder.cbranch(condition.ir, *blocks)
        return blocks

    def choose(self, condition: Value | bool, then: Callable[[], Item], otherwise: Callable[[], Item]) -> Item:
        """Emit `then() if condition else otherwise()`, which evaluates only one side."""
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        ends = []
        items = []
        for block, emit in zip(self.branch(condition), (then, otherwise), strict=True):
            self.builder.position_at_end(block)
            items.append(emit())
            ends.append(self.builder.block)
        self.join(ends)
        return self.merged(ends, items)

    def join(self, ends: Sequence[ir.Block]) -> None:
        """End some blocks with a jump to a new one, and continue there."""
        self.builder.position_at_end(block := self.function.append_basic_block())
        for end in ends:
            ir.IRBuilder(end).branch(block)

    def merged(self, ends: Sequence[ir.Block], items: Sequence[Item]) -> Item:
        """Return the item of whichever block control came from. It must be called just after `join`."""
        if all(each is items[0] for each in items):
            return items[0]
        if all(type(each) is tuple for each in items):
            return tuple(self.merged(ends, parts) for parts in zip(*items, strict=True))
        phi = self.phi(common_type(*items))
        for end, item in zip(ends, items, strict=True):
            self.feed(phi, end, item)
        return phi

    def phi(self, kind: Any) -> Value:
        return Value(kind, self.builder.phi(ir_type(kind)))

    def feed(self, phi: Value, end: ir.Block, item: Item) -> None:
        with self.builder.goto_block(end):
            phi.ir.add_incoming(self.cast(item, phi.type).ir, end)
