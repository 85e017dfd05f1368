"""What fields, elements, builtins and the primitives on single values mean in native code."""

import ast
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir

from smallops.compiler import operators, primitives
from smallops.compiler.emitter import (
    ADDRESS,
    BOOL,
    BYTE,
    FLOAT,
    INT,
    INT32,
    INT64,
    Emitter,
    Item,
    Value,
    as_value,
    ir_type,
)
from smallops.compiler.structs import WORD, PointerTo, Struct, size_of

F = TypeVar("F", bound=Callable[..., Item])
Accessors = tuple[Callable[[], Item], Callable[[Item], None]]  # they emit a read and a write of one location

_COMPARED_BYTES = 32

# The function that emits a call, by the callee or the callee's class. It takes an `Emitter` and the call's arguments.
# `float` is left out, since Numba's does not widen a float32. Use `np.float64`.
_MEANINGS: dict[object, Callable[..., Item]] = {
    bool: Emitter.truth,
    int: lambda emit, item: emit.cast(item, INT),
    abs: operators.absolute,
    divmod: operators.divide,
    min: lambda emit, a, b: operators.extreme(emit, ast.Lt, a, b),
    max: lambda emit, a, b: operators.extreme(emit, ast.Gt, a, b),
}


def meaning_of(callee: object) -> Callable[[F], F]:
    def register(function: F) -> F:
        _MEANINGS[callee] = function
        return function

    return register


def call(emit: Emitter, callee: object, arguments: tuple[Item, ...]) -> Item:
    if callee in _MEANINGS:
        return _MEANINGS[callee](emit, *arguments)
    if type(callee) in _MEANINGS:
        return _MEANINGS[type(callee)](emit, callee, *arguments)
    if isinstance(callee, type) and issubclass(callee, Struct):
        return emit.from_word(emit.word(*arguments), callee)
    if isinstance(callee, type) and issubclass(callee, np.generic):
        [number] = arguments
        return emit.cast(number, np.dtype(callee))
    raise TypeError(f"native code cannot call {callee!r}")


# Structs


def singleton(emit: Emitter, struct: Struct) -> Value:
    symbol = primitives.link_name(type(struct).__name__)
    variable = emit.module.globals.get(symbol) or ir.GlobalVariable(emit.module, BYTE, symbol)
    variable.type = ADDRESS
    return Value(type(struct), variable)


def field(emit: Emitter, struct: Value, name: str) -> Accessors:
    if name == "address":
        return lambda: Value(INT, emit.word(struct)), read_only
    found = struct.type.fields[name]
    address = emit.offset(struct.ir, found.offset)
    if found.trailing:
        return lambda: Value(found.type, emit.offset(struct.ir, emit.load(address, INT))), read_only
    if found.inline:
        return lambda: Value(found.type, address), read_only
    return functools.partial(emit.load, address, found.type), functools.partial(emit.store, address, found.type)


def read_only(_: Item) -> None:
    raise TypeError("this cannot be assigned to")


@meaning_of(primitives.on_stack)
def _on_stack(emit: Emitter, struct: type[Struct]) -> Value:
    with emit.builder.goto_entry_block():  # or each turn of a loop would take more
        memory = emit.builder.alloca(INT64, struct.nbytes // WORD)
    memory.type = ADDRESS
    return Value(struct, memory)


@meaning_of(primitives.same_bytes)
def _same_bytes(emit: Emitter, struct: Value, copy: Value) -> Value:
    # Whole vectors, of which the last may overlap the one before.
    size = struct.type.nbytes
    builder = emit.builder
    vector = ir.VectorType(INT64, min(size, _COMPARED_BYTES) // WORD)
    differing = vector(None)
    last = size - vector.count * WORD
    for start in (*range(0, last, _COMPARED_BYTES), last):
        sides = (builder.load(emit.offset(each.ir, start), typ=vector, align=WORD) for each in (struct, copy))
        differing = builder.or_(differing, builder.xor(*sides))
    any_bits = emit.call(f"llvm.vector.reduce.or.v{vector.count}i64", INT64, [differing])
    return Value(BOOL, builder.icmp_unsigned("==", any_bits, INT64(0)))


@meaning_of(primitives.copy_bytes)
def _copy_bytes(emit: Emitter, struct: Value, copy: Value) -> None:
    words = emit.builder.load(struct.ir, typ=ir.VectorType(INT64, struct.type.nbytes // WORD), align=WORD)
    emit.builder.store(words, copy.ir, align=WORD)


# Pointers


def element(emit: Emitter, pointer: Value, index: Item, alias_class: str = "") -> Accessors:
    kind = pointer.type.element
    address = emit.offset(pointer.ir, index, size_of(kind))
    if isinstance(kind, type):  # an array of structs, rather than of their addresses
        return lambda: Value(kind, address), read_only
    return functools.partial(emit.load, address, kind, alias_class), functools.partial(emit.store, address, kind)


@meaning_of(primitives.add_atomically)
def _add_atomically(emit: Emitter, address: Value, amount: int) -> Value:
    builder = emit.builder
    before = builder.atomic_rmw("add", builder.inttoptr(address.ir, ir.PointerType()), INT32(amount), "acq_rel")
    return Value(address.type, builder.zext(before, INT64))


@meaning_of(primitives.prefetch)
def _prefetch(emit: Emitter, pointer: Value) -> None:
    emit.call("llvm.prefetch.p0", ir.VoidType(), [pointer.ir, INT32(0), INT32(3), INT32(1)])  # read, keep close, data


@meaning_of(primitives.advance_each)
def _advance_each(emit: Emitter, pointers: tuple[Value, ...], counts: Value) -> tuple[Value, ...]:
    amounts = (element(emit, counts, index)[0]() for index in range(len(pointers)))
    return tuple(operators.binary(emit, ast.Add, *pair) for pair in zip(pointers, amounts, strict=True))


@meaning_of(primitives.load_each)
def _load_each(
    emit: Emitter, pointers: tuple[Value, ...], steps: tuple[int, ...], index: Item, firsts: tuple[Value, ...] | None
) -> tuple[Value, ...]:
    return tuple(
        firsts[at] if firsts and not step else element(emit, pointer, index if step else 0, "streamed")[0]()
        for at, (pointer, step) in enumerate(zip(pointers, steps, strict=True))
    )


# Numbers


@meaning_of(primitives.like)
def _like(emit: Emitter, model: Item, number: Item) -> Value:
    kind = as_value(model).type
    return emit.from_word(emit.word(number), kind) if isinstance(kind, PointerTo) else emit.cast(number, kind)


@meaning_of(primitives.shift_or_zero)
def _shift_or_zero(emit: Emitter, number: Item, count: Item) -> Value:
    # With AVX2 this is one instruction. Written with `<<`, which masks its count, it would be three.
    fits = emit.builder.icmp_unsigned("<", emit.word(count), INT64(64))
    return Value(INT, emit.builder.select(fits, emit.builder.shl(emit.word(number), emit.word(count)), INT64(0)))


@meaning_of(primitives.to_bits)
def _to_bits(emit: Emitter, number: Item) -> Value:
    kind = _bits_of(number)
    return Value(kind, emit.builder.bitcast(as_value(number).ir, ir_type(kind)))


@meaning_of(primitives.from_bits)
def _from_bits(emit: Emitter, model: Item, bits: Item) -> Value:
    kind = as_value(model).type
    narrowed = emit.from_word(emit.word(bits), _bits_of(model))
    return Value(kind, emit.builder.bitcast(narrowed.ir, ir_type(kind)))


def _bits_of(number: Item) -> np.dtype[Any]:
    return np.dtype(f"i{_float_type(number).itemsize}")


def _float_type(*numbers: Item) -> np.dtype[Any]:
    kinds = {as_value(each).type for each in numbers}
    if len(kinds) > 1 or (kind := kinds.pop()).kind != "f":
        raise TypeError("the arguments must be floats of one type")
    return kind


@meaning_of(primitives.FloatFunction)
def _float_function(emit: Emitter, function: primitives.FloatFunction, *numbers: Item) -> Value:
    kind = _float_type(*numbers)
    suffix = f".f{8 * kind.itemsize}" if function.name.startswith("llvm.") else "f" * (kind.itemsize == 4)
    return Value(kind, emit.call(function.name + suffix, ir_type(kind), [as_value(each).ir for each in numbers]))


@meaning_of(primitives.polynomial)
def _polynomial(emit: Emitter, x: Value, coefficients: tuple[float, ...]) -> Value:
    total, *lower = (emit.cast(term, x.type) for term in reversed(coefficients))
    for term in lower:
        total = _float_function(emit, primitives.FloatFunction("llvm.fmuladd"), total, x, term)
    return total


@meaning_of(primitives.add_in_any_order)
def _add_in_any_order(emit: Emitter, total: Item, term: Item) -> Value:
    kind = as_value(total).type
    operands = as_value(total).ir, emit.cast(term, kind).ir
    if kind.kind == "f":
        return Value(kind, emit.builder.fadd(*operands, flags=["reassoc"]))
    return Value(kind, emit.builder.add(*operands))


# Calls


@meaning_of(primitives.call_address)
def _call_address(emit: Emitter, *items: Item) -> Value:
    address, *words = map(emit.word, items)
    prototype = ir.FunctionType(INT64, [INT64] * len(words))
    return Value(INT, emit.builder.call(emit.builder.inttoptr(address, prototype.as_pointer()), words))


@meaning_of(primitives.External)
def _external(emit: Emitter, function: primitives.External, *items: Item) -> Value | None:
    kind = function.returns
    arguments = [each.ir if each.type is FLOAT else emit.word(each) for each in map(as_value, items)]
    stored = np.dtype(np.uint8) if kind is BOOL else kind
    returns = ir.VoidType() if kind is None else ir_type(stored)
    if function.returns_in_place:
        arguments[0] = emit.builder.inttoptr(arguments[0], BYTE.as_pointer())
    result = emit.call(primitives.link_name(function.name), returns, arguments)
    if function.returns_in_place:  # Arm has a register of its own for that address
        result.callee.args[0].add_attribute("sret")
    return None if kind is None else emit.widened(Value(stored, result), kind)


@meaning_of(primitives.ArgumentReader)
def _read_arguments(emit: Emitter, reader: primitives.ArgumentReader, arguments: Value, slots: Value) -> Item:
    count = 0

    def next_item(kind: Any) -> Item:
        nonlocal count
        if isinstance(kind, tuple):
            return tuple(map(next_item, kind))
        argument = element(emit, arguments, count)[0]()
        count += 1
        base, offset = (field(emit, argument, name)[0]() for name in ("base", "offset"))
        word = emit.builder.add(emit.load(emit.offset(slots.ir, base), INT).ir, offset.ir)
        return Value(kind, emit.builder.bitcast(word, ir_type(kind))) if kind is FLOAT else emit.from_word(word, kind)

    return next_item(reader.parameters)
