"""Python's operators in native code, with Numba's types and results. `tests/fuzz/translator.py` compares the two.

Where Numba has no defined result, these do: integers wrap around at 64 bits, a shift takes its count modulo 64, and
integer division by zero gives zero.
"""

import ast
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from smallops.compiler.emitter import BOOL, FLOAT, INT, INT64, Emitter, Item, Value, as_value, common_type
from smallops.compiler.structs import PointerTo, size_of

_UNSIGNED = np.dtype(np.uint64)

# Each operator's function in Python, and its instructions for integers and for floats.
_BINARY: dict[type, tuple[Callable[[Any, Any], object], str, str]] = {
    ast.Add: (operator.add, "add", "fadd"),
    ast.Sub: (operator.sub, "sub", "fsub"),
    ast.Mult: (operator.mul, "mul", "fmul"),
    ast.Div: (operator.truediv, "", "fdiv"),
    ast.FloorDiv: (operator.floordiv, "", ""),
    ast.Mod: (operator.mod, "", ""),
    ast.Pow: (operator.pow, "", ""),
    ast.LShift: (operator.lshift, "shl", ""),
    ast.RShift: (operator.rshift, "ashr", ""),
    ast.BitAnd: (operator.and_, "and_", ""),
    ast.BitOr: (operator.or_, "or_", ""),
    ast.BitXor: (operator.xor, "xor", ""),
}
_COMPARISONS: dict[type, tuple[Callable[[Any, Any], bool], str]] = {
    ast.Eq: (operator.eq, "=="),
    ast.NotEq: (operator.ne, "!="),
    ast.Lt: (operator.lt, "<"),
    ast.LtE: (operator.le, "<="),
    ast.Gt: (operator.gt, ">"),
    ast.GtE: (operator.ge, ">="),
}


def binary(emit: Emitter, op: type, left: Item, right: Item) -> Item:
    in_python, on_integers, on_floats = _BINARY[op]
    if _are_literals(left, right):
        if op in (ast.LShift, ast.RShift) and not 0 <= right < 64:
            raise TypeError(f"constants cannot be shifted by {right}")
        if op is ast.Div and any(type(each) is int and float(each) != each for each in (left, right)):
            raise TypeError("constants that no float holds cannot be divided, since Numba may round them first")
        return _checked(in_python(left, right))
    if op in (ast.LShift, ast.RShift):  # LLVM leaves other counts undefined. A CPU's shift does this by itself.
        right = binary(emit, ast.BitAnd, right, 63)
    if op is ast.Add and isinstance(pointer := as_value(left).type, PointerTo):
        return Value(pointer, emit.offset(left.ir, right, size_of(pointer.element)))
    kind = common_type(left, right)
    if kind.kind != "f" and not (kind is BOOL and op in (ast.BitAnd, ast.BitOr, ast.BitXor)):
        kind = FLOAT if op is ast.Div else _UNSIGNED if kind.kind == "u" else INT
    a, b = emit.cast(left, kind), emit.cast(right, kind)
    if kind is INT and op in (ast.FloorDiv, ast.Mod):
        return divide(emit, a, b)[op is ast.Mod]
    instruction = on_floats if kind.kind == "f" else on_integers
    if kind is _UNSIGNED:
        instruction = "urem" if op is ast.Mod else ""
    if not instruction:
        raise TypeError(f"there is no {op.__name__} of {kind}")
    return Value(kind, getattr(emit.builder, instruction)(a.ir, b.ir))


def divide(emit: Emitter, dividend: Item, divisor: Item) -> tuple[Value, Value]:
    """Emit `divmod` of integers. A divisor of zero gives zeros."""
    builder = emit.builder
    a = emit.word(dividend)
    b = emit.word(divisor)
    zero = INT64(0)
    one = INT64(1)
    may_trap = builder.icmp_unsigned(
        "<=", builder.add(b, one), one
    )  # a divisor of 0 or -1 can make the CPU's division trap
    safe = builder.select(may_trap, one, b)
    quotient = builder.select(may_trap, builder.mul(a, b), builder.sdiv(a, safe))
    rest = builder.srem(a, safe)
    signs_differ = builder.icmp_signed("<", builder.xor(rest, b), zero)
    rounded_up = builder.and_(builder.icmp_signed("!=", rest, zero), signs_differ)
    return (
        Value(INT, builder.sub(quotient, builder.zext(rounded_up, INT64))),
        Value(INT, builder.add(rest, builder.select(rounded_up, b, zero))),
    )


def compare(emit: Emitter, op: type, left: Item, right: Item) -> Value | bool:
    in_python, symbol = _COMPARISONS[op]
    if _are_literals(left, right):  # Python would compare an int with a float exactly, where Numba rounds it
        return in_python(float(left), float(right)) if float in (type(left), type(right)) else in_python(left, right)
    kind = common_type(left, right)
    builder = emit.builder
    instruction = builder.icmp_signed if kind.kind == "i" else builder.icmp_unsigned
    if kind.kind == "f":
        instruction = builder.fcmp_unordered if op is ast.NotEq else builder.fcmp_ordered
    return Value(BOOL, instruction(symbol, emit.cast(left, kind).ir, emit.cast(right, kind).ir))


def negative(emit: Emitter, item: Item) -> Item:
    if type(item) is not Value:
        return _checked(-item)
    return Value(item.type, emit.builder.fneg(item.ir)) if item.type.kind == "f" else binary(emit, ast.Sub, 0, item)


def inverted(emit: Emitter, item: Item) -> Item:
    """Emit `~`. As in NumPy and Numba, that of a bool is its opposite."""
    if type(item) is bool:  # Python makes `~True` -2 before Numba sees it
        raise TypeError("`~` of a constant bool is ambiguous: use `not`")
    return binary(emit, ast.BitXor, item, True if as_value(item).type is BOOL else -1)


def extreme(emit: Emitter, op: type, first: Item, second: Item) -> Item:
    """Emit `min` or `max`. As in Python, the first wins a tie and any comparison with NaN."""
    kind = common_type(first, second)
    a, b = emit.cast(first, kind), emit.cast(second, kind)
    return Value(kind, emit.builder.select(as_value(compare(emit, op, b, a)).ir, b.ir, a.ir))


def absolute(emit: Emitter, item: Item) -> Item:
    value = as_value(item)
    if value.type is BOOL:
        raise TypeError("there is no `abs` of a bool, which in Numba is an int8")
    if value.type.kind == "f":
        return Value(value.type, emit.call(f"llvm.fabs.f{8 * value.type.itemsize}", value.ir.type, [value.ir]))
    return extreme(emit, ast.Gt, value, negative(emit, value))


def _checked(constant: Item) -> Item:
    if type(constant) is int and not -(2**63) <= constant < 2**63:
        raise OverflowError(f"arithmetic on constants gives {constant}, which is beyond int64")
    return constant


def _are_literals(left: Item, right: Item) -> bool:
    return type(left) in (bool, int, float) and type(right) in (bool, int, float)
