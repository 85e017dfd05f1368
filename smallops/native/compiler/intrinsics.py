"""Teaches Numba the structs, pointers and primitives. All hand-built IR is here, in `lanes` and in `tiles`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.imputils import lower_constant
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, Signature, infer_global
from numba.extending import (
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    typeof_impl,
)

from smallops.native.compiler import primitives
from smallops.native.compiler.structs import WORD, Field, PointerTo, Struct, size_of

Emit = Callable[..., "ir.Value | None"]  # given an `Emitter` and the arguments of a call

BYTE, INT64 = ir.IntType(8), ir.IntType(64)
ADDRESS = BYTE.as_pointer()
_COMPARED_BYTES = 32


class AddressType(types.Type):
    """The Numba type of a struct or a pointer, both of which are one address."""

    def __init__(self, native: type[Struct] | PointerTo) -> None:
        self.native: Any = native
        super().__init__(f"{type(self).__name__}({native!r})")

    @property
    def key(self) -> object:
        return self.native


class StructType(AddressType):
    pass


class PointerType(AddressType):
    pass


register_model(StructType)(models.OpaqueModel)
register_model(PointerType)(models.OpaqueModel)


def numba_type(native: Any) -> types.Type:
    """Return the type in which native code holds a value.

    Every integer is an int64, since Numba would make a mix of signed and unsigned ones a float.
    """
    if native is None:
        return types.none
    if isinstance(native, tuple):
        return types.Tuple([numba_type(item) for item in native])
    if isinstance(native, np.dtype):
        return types.int64 if native.kind in "iu" else numba.from_dtype(native)
    return PointerType(native) if isinstance(native, PointerTo) else StructType(native)


class Emitter:
    """Emits the IR of one call."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder, signature: Signature | None = None) -> None:
        self.context, self.builder = context, builder
        self.types: Any = signature.args if signature else ()
        self.returns: Any = signature.return_type if signature else None

    def word(self, value: ir.Value, kind: types.Type) -> ir.Value:
        if isinstance(kind, AddressType):
            return self.builder.ptrtoint(value, INT64)
        return self.context.cast(self.builder, value, kind, types.int64)

    def offset(self, address: ir.Value, count: ir.Value, size: int = 1) -> ir.Value:
        return self.builder.gep(address, [self.builder.mul(count, INT64(size))])

    def as_pointer(self, address: ir.Value, to: ir.Type) -> ir.Value:
        return self.builder.bitcast(address, to.as_pointer())

    def stored_type(self, native: object) -> ir.Type:
        if isinstance(native, np.dtype):
            return self.context.get_data_type(numba.from_dtype(native))
        return ADDRESS

    def widen(self, stored: ir.Value, native: object) -> ir.Value:
        if not isinstance(native, np.dtype):
            return stored
        if native.kind == "b":
            return self.builder.icmp_unsigned("!=", stored, BYTE(0))
        return self.context.cast(self.builder, stored, numba.from_dtype(native), numba_type(native))

    def load(self, address: ir.Value, native: object, alias_class: str = "") -> ir.Value:
        stored = self.builder.load(self.as_pointer(address, self.stored_type(native)))
        if alias_class:
            self.classify(stored, alias_class)
        return self.widen(stored, native)

    def store(self, address: ir.Value, native: object, value: ir.Value, kind: types.Type) -> None:
        if isinstance(native, np.dtype):
            narrow = numba.from_dtype(native)
            value = self.context.cast(self.builder, value, kind, narrow)
            value = self.context.get_value_as_data(self.builder, narrow, value)
        self.classify(self.builder.store(value, self.as_pointer(address, value.type)), "stored")

    def classify(self, access: ir.Instruction, alias_class: str) -> None:
        """Tell LLVM that accesses of different classes never touch the same memory."""
        node = self.builder.module.add_metadata
        kind = node([alias_class, node(["smallops"]), INT64(0)])
        access.set_metadata("tbaa", node([kind, kind, INT64(0)]))

    def call(self, name: str, returns: ir.Type, arguments: list[ir.Value]) -> ir.Value:
        prototype = ir.FunctionType(returns, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, prototype, name), arguments)

    def words_at(self, address: ir.Value, struct: type[Struct]) -> ir.Value:
        return self.as_pointer(address, ir.VectorType(INT64, struct.nbytes // WORD))

    def items(self, values: ir.Value) -> list[ir.Value]:
        return list(cgutils.unpack_tuple(self.builder, values))

    def tuple(self, values: list[ir.Value]) -> ir.Value:
        return self.context.make_tuple(self.builder, self.returns, values)


def lowers(callee: object, result: Callable[..., types.Type | None], *accepted: type) -> Callable[[Emit], Emit]:
    """Register how a call is emitted. `result` maps the argument types to the result's."""

    class Template(AbstractTemplate):
        key = callee

        def generic(self, arguments: Sequence[types.Type], keywords: object) -> Signature | None:
            if not all(map(isinstance, arguments, accepted)):
                return None
            arguments = [types.unliteral(argument) for argument in arguments]
            returns = result(*arguments)
            return None if returns is None else returns(*arguments)

    def register(emit: Emit) -> Emit:
        def lower(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
        ) -> ir.Value:
            value = emit(Emitter(context, builder, signature), *arguments)
            return context.get_dummy_value() if signature.return_type == types.none else value

        infer_global(callee, types.Function(Template))
        lower_builtin(callee, *(accepted or [types.VarArg(types.Any)]))(lower)
        return emit

    return register


# Structs


@typeof_impl.register(Struct)
def _type_singleton(value: Struct, _: object) -> StructType:
    return StructType(type(value))


@lower_constant(StructType)
def _singleton(context: BaseContext, builder: ir.IRBuilder, kind: StructType, _: Struct) -> ir.Value:
    symbol = primitives.link_name(kind.native.__name__)
    return builder.module.globals.get(symbol) or ir.GlobalVariable(builder.module, BYTE, symbol)


@infer_getattr
class _Attributes(AttributeTemplate):
    key = AddressType

    def generic_resolve(self, kind: AddressType, name: str) -> types.Type | None:
        if name == "address":
            return types.int64
        field = kind.native.fields.get(name) if isinstance(kind, StructType) else None
        return field and numba_type(field.type)


@lower_getattr_generic(AddressType)
def _get_field(context: BaseContext, builder: ir.IRBuilder, kind: AddressType, struct: ir.Value, name: str) -> ir.Value:
    emit = Emitter(context, builder)
    if name == "address":
        return emit.word(struct, kind)
    field: Field = kind.native.fields[name]
    address = emit.offset(struct, INT64(field.offset))
    if field.trailing:
        return emit.offset(struct, emit.load(address, np.dtype(np.int64)))
    return address if field.inline else emit.load(address, field.type)


@lower_setattr_generic(StructType)
def _set_field(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value], name: str
) -> None:
    emit = Emitter(context, builder, signature)
    (struct, value), field = arguments, emit.types[0].native.fields[name]
    emit.store(emit.offset(struct, INT64(field.offset)), field.type, value, emit.types[1])


@lowers(bool, lambda _: types.boolean, AddressType)
@lowers(operator.truth, lambda _: types.boolean, AddressType)
def _is_set(emit: Emitter, address: ir.Value) -> ir.Value:
    return cgutils.is_not_null(emit.builder, address)


@lowers(operator.not_, lambda _: types.boolean, AddressType)
def _is_null(emit: Emitter, address: ir.Value) -> ir.Value:
    return cgutils.is_null(emit.builder, address)


@lowers(primitives.on_stack, lambda struct: StructType(struct.typing_key))
def _on_stack(emit: Emitter, _: ir.Value) -> ir.Value:
    memory = cgutils.alloca_once(emit.builder, INT64, emit.returns.native.nbytes // WORD)
    return emit.builder.bitcast(memory, ADDRESS)


@lowers(primitives.same_bytes, lambda *_: types.boolean)
def _same_bytes(emit: Emitter, struct: ir.Value, copy: ir.Value) -> ir.Value:
    # Whole vectors, of which the last may overlap the one before.
    size, builder = emit.types[0].native.nbytes, emit.builder
    vector = ir.VectorType(INT64, min(size, _COMPARED_BYTES) // WORD)
    differing, last = ir.Constant(vector, None), size - vector.count * WORD
    for start in (*range(0, last, _COMPARED_BYTES), last):
        sides = (
            builder.load(emit.as_pointer(emit.offset(each, INT64(start)), vector), align=WORD)
            for each in (struct, copy)
        )
        differing = builder.or_(differing, builder.xor(*sides))
    return builder.icmp_unsigned(
        "==", emit.call(f"llvm.vector.reduce.or.v{vector.count}i64", INT64, [differing]), INT64(0)
    )


@lowers(primitives.copy_bytes, lambda *_: types.none)
def _copy_bytes(emit: Emitter, struct: ir.Value, copy: ir.Value) -> None:
    source, target = (emit.words_at(side, emit.types[0].native) for side in (struct, copy))
    emit.builder.store(emit.builder.load(source, align=WORD), target, align=WORD)


# Pointers


@lowers(primitives.prefetch, lambda _: types.none)
def _prefetch(emit: Emitter, pointer: ir.Value) -> None:
    address, int32 = (
        emit.builder.inttoptr(emit.word(pointer, emit.types[0]), ir.IntType(8).as_pointer()),
        ir.IntType(32),
    )
    prototype = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
    function = cgutils.get_or_insert_function(emit.builder.module, prototype, "llvm.prefetch.p0")
    emit.builder.call(function, [address, int32(0), int32(3), int32(1)])  # to read, to keep close, as data


@lowers(operator.add, lambda pointer, _: pointer, PointerType, types.Integer)
@lowers(operator.iadd, lambda pointer, _: pointer, PointerType, types.Integer)
def _advance(emit: Emitter, pointer: ir.Value, count: ir.Value) -> ir.Value:
    return emit.offset(pointer, emit.word(count, emit.types[1]), size_of(emit.types[0].native.element))


@lowers(operator.getitem, lambda pointer, _: numba_type(pointer.native.element), PointerType, types.Integer)
def _get_element(emit: Emitter, pointer: ir.Value, index: ir.Value) -> ir.Value:
    element, address = emit.types[0].native.element, _advance(emit, pointer, index)
    return address if isinstance(element, type) else emit.load(address, element)


@lowers(operator.setitem, lambda *_: types.none, PointerType, types.Integer, types.Type)
def _set_element(emit: Emitter, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    emit.store(_advance(emit, pointer, index), emit.types[0].native.element, value, emit.types[2])


@lowers(primitives.advance_each, lambda pointers, _: pointers)
def _advance_each(emit: Emitter, pointers: ir.Value, counts: ir.Value) -> ir.Value:
    moved = []
    for position, (pointer, kind) in enumerate(zip(emit.items(pointers), emit.types[0], strict=True)):
        count = emit.load(emit.offset(counts, INT64(position), WORD), np.dtype(np.int64))
        moved.append(emit.offset(pointer, count, size_of(kind.native.element)))
    return emit.tuple(moved)


@lowers(primitives.load_each, lambda pointers, *_: numba_type(tuple(kind.native.element for kind in pointers)))
def _load_each(emit: Emitter, pointers: ir.Value, steps: ir.Value, index: ir.Value, firsts: ir.Value) -> ir.Value:
    values = []
    for position, (pointer, step) in enumerate(zip(emit.items(pointers), emit.items(steps), strict=True)):
        element = emit.types[0][position].native.element
        value = emit.load(emit.offset(pointer, emit.builder.mul(index, step), size_of(element)), element, "streamed")
        if emit.types[3] != types.none:
            moves = emit.builder.icmp_signed("!=", step, INT64(0))
            value = emit.builder.select(moves, value, emit.builder.extract_value(firsts, position))
        values.append(value)
    return emit.tuple(values)


# Numbers


@lowers(primitives.like, lambda model, _: model)
def _like(emit: Emitter, _: ir.Value, value: ir.Value) -> ir.Value:
    return emit.context.cast(emit.builder, value, emit.types[1], emit.returns)


@lowers(primitives.to_bits, lambda x: types.Integer.from_bitwidth(x.bitwidth), types.Float)
def _to_bits(emit: Emitter, value: ir.Value) -> ir.Value:
    return emit.builder.bitcast(value, ir.IntType(emit.returns.bitwidth))


@lowers(primitives.from_bits, lambda model, _: model, types.Float, types.Integer)
def _from_bits(emit: Emitter, model: ir.Value, bits: ir.Value) -> ir.Value:
    return emit.builder.bitcast(
        emit.builder.trunc(emit.word(bits, emit.types[1]), ir.IntType(emit.returns.bitwidth)), model.type
    )


@lowers(primitives.polynomial, lambda x, _: x, types.Float, types.UniTuple)
def _polynomial(emit: Emitter, x: ir.Value, coefficients: ir.Value) -> ir.Value:
    total, *lower = (
        emit.context.cast(emit.builder, term, emit.types[1].dtype, emit.returns)
        for term in reversed(emit.items(coefficients))
    )
    for term in lower:
        total = _float_function("llvm.fmuladd")(emit, total, x, term)
    return total


@lowers(primitives.add_in_any_order, lambda total, _: total)
def _add_in_any_order(emit: Emitter, total: ir.Value, term: ir.Value) -> ir.Value:
    term = _like(emit, total, term)
    if isinstance(emit.returns, types.Float):
        return emit.builder.fadd(total, term, flags=["reassoc"])
    return emit.builder.add(total, term)


# Calls


@lowers(primitives.call_address, lambda *_: types.int64)
def _call_address(emit: Emitter, *values: ir.Value) -> ir.Value:
    address, *words = map(emit.word, values, emit.types)
    prototype = ir.FunctionType(INT64, [INT64] * len(words))
    return emit.builder.call(emit.builder.inttoptr(address, prototype.as_pointer()), words)


@lowers(primitives.scalar_loops, lambda: types.none)
def _scalar_loops(emit: Emitter) -> None:
    attributes = emit.builder.function.attributes
    # A caller would inherit the first by inlining.
    for attribute in ("noimplicitfloat", "optsize", *["noinline"] * ("alwaysinline" not in attributes)):
        attributes.add(attribute)


@lowers(primitives.as_status, lambda _: types.int64)
def _as_status(emit: Emitter, value: ir.Value) -> ir.Value:
    return INT64(0) if emit.types[0] == types.none else emit.word(value, emit.types[0])


def teach(item: object) -> None:
    """Register a struct class, or a primitive of which there are many, before its first use."""
    if isinstance(item, type) and issubclass(item, Struct):
        lowers(item, lambda _: StructType(item), types.Integer)(_struct_at)
    elif isinstance(item, primitives.FloatFunction):
        lowers(item, lambda *kinds: kinds[0] if len(set(kinds)) == 1 else None)(_float_function(item.name))
    elif isinstance(item, primitives.External):
        lowers(item, lambda *_: numba_type(item.returns))(_external(item))
    elif isinstance(item, primitives.ArgumentReader):
        lowers(item, lambda *_: numba_type(item.parameters))(_argument_reader(item))


def _struct_at(emit: Emitter, address: ir.Value) -> ir.Value:
    return emit.builder.inttoptr(emit.word(address, emit.types[0]), ADDRESS)


def _float_function(name: str) -> Emit:
    def call(emit: Emitter, *values: ir.Value) -> ir.Value:
        bits = emit.returns.bitwidth
        suffix = f".f{bits}" if name.startswith("llvm.") else "f" * (bits == 32)
        return emit.call(name + suffix, values[0].type, list(values))

    return call


def _external(function: primitives.External) -> Emit:
    def call(emit: Emitter, *values: ir.Value) -> ir.Value:
        arguments = [
            value if isinstance(kind, types.Float) else emit.word(value, kind)
            for value, kind in zip(values, emit.types, strict=True)
        ]
        returns = ir.VoidType() if function.returns is None else emit.stored_type(function.returns)
        return emit.widen(emit.call(primitives.link_name(function.name), returns, arguments), function.returns)

    return call


def _argument_reader(reader: primitives.ArgumentReader) -> Emit:
    def read(emit: Emitter, arguments: ir.Value, slots: ir.Value) -> ir.Value:
        fields, word = emit.types[0].native.element.fields, np.dtype(np.int64)
        cursor = arguments

        def next_value(native: object) -> ir.Value:
            nonlocal cursor
            if isinstance(native, tuple):
                return emit.context.make_tuple(emit.builder, numba_type(native), [next_value(item) for item in native])
            base, offset = (
                emit.load(emit.offset(cursor, INT64(fields[name].offset)), word) for name in ("base", "offset")
            )
            cursor = emit.offset(cursor, INT64(size_of(emit.types[0].native.element)))
            value = emit.builder.add(emit.load(emit.offset(slots, base), word), offset)
            if isinstance(native, np.dtype):
                return emit.builder.bitcast(value, emit.stored_type(native))
            return emit.builder.inttoptr(value, ADDRESS)

        return next_value(reader.parameters)

    return read
