"""Teaches Numba the primitives on lanes. LLVM maps them to whatever vectors the CPU has."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.datamodel import DataModelManager
from numba.extending import models, register_model

from smallops.native.compiler import primitives, target
from smallops.native.compiler.intrinsics import INT64, Emitter, PointerType, lowers, numba_type

INT32 = ir.IntType(32)


class LanesType(types.Type):
    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.element, self.count = dtype, target.vectors().size // dtype.itemsize
        self.is_float = dtype.kind == "f"
        bits = 8 * dtype.itemsize
        scalar = (ir.FloatType() if bits == 32 else ir.DoubleType()) if self.is_float else ir.IntType(bits)
        self.vector = ir.VectorType(scalar, self.count)
        self.suffix = f"v{self.count}{'f' if self.is_float else 'i'}{bits}"
        super().__init__(f"Lanes({dtype})")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, kind: LanesType) -> None:
        super().__init__(manager, kind, kind.vector)


def _lanes_of(pointer: PointerType, *_: types.Type) -> LanesType:
    return LanesType(pointer.native.element)


def _splat(emit: Emitter, value: ir.Value, count: int) -> ir.Value:
    empty = ir.Constant(ir.VectorType(value.type, count), None)
    first = ir.Constant(ir.VectorType(INT32, count), None)
    return emit.builder.shuffle_vector(emit.builder.insert_element(empty, value, INT32(0)), empty, first)


def _mask(emit: Emitter, count: ir.Value, lanes: LanesType) -> ir.Value:
    positions = ir.Constant(ir.VectorType(INT32, lanes.count), list(range(lanes.count)))
    return emit.builder.icmp_signed("<", positions, _splat(emit, emit.builder.trunc(count, INT32), lanes.count))


def load(emit: Emitter, lanes: LanesType, pointer: ir.Value, count: ir.Value) -> ir.Value:
    arguments = [pointer, INT32(1), _mask(emit, count, lanes), ir.Constant(lanes.vector, None)]
    return emit.call(f"llvm.masked.load.{lanes.suffix}.p0", lanes.vector, arguments)


def store(emit: Emitter, lanes: LanesType, pointer: ir.Value, count: ir.Value, values: ir.Value) -> None:
    arguments = [values, pointer, INT32(1), _mask(emit, count, lanes)]
    emit.call(f"llvm.masked.store.{lanes.suffix}.p0", ir.VoidType(), arguments)


def broadcast(emit: Emitter, lanes: LanesType, pointer: ir.Value) -> ir.Value:
    return _splat(emit, emit.builder.load(emit.as_pointer(pointer, lanes.vector.element)), lanes.count)


def add_product(emit: Emitter, lanes: LanesType, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    if lanes.is_float:
        return emit.call(f"llvm.fmuladd.{lanes.suffix}", total.type, [a, b, total])
    return emit.builder.add(total, emit.builder.mul(a, b))


lowers(primitives.lane_count, lambda _: types.int64)(lambda emit, _: INT64(_lanes_of(emit.types[0]).count))
lowers(primitives.load_lanes, _lanes_of)(lambda emit, *values: load(emit, emit.returns, *values))
lowers(primitives.store_lanes, lambda *_: types.none)(lambda emit, *values: store(emit, emit.types[2], *values))
lowers(primitives.broadcast_lanes, _lanes_of)(lambda emit, pointer: broadcast(emit, emit.returns, pointer))
lowers(primitives.add_product, lambda total, *_: total)(lambda emit, *values: add_product(emit, emit.returns, *values))


@lowers(primitives.count_if_less, lambda counts, *_: counts)
def _count_if_less(emit: Emitter, counts: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    return emit.builder.add(counts, emit.builder.zext(emit.builder.icmp_signed("<", a, b), counts.type))


@lowers(primitives.sum_lanes, lambda lanes: numba_type(lanes.element))
def _sum_lanes(emit: Emitter, values: ir.Value) -> ir.Value:
    lanes = emit.types[0]
    return emit.widen(emit.builder.extract_element(_sums(emit, [values], lanes), INT32(0)), lanes.element)


@lowers(primitives.store_sums, lambda *_: types.none)
def _store_sums(emit: Emitter, pointer: ir.Value, count: ir.Value, several: ir.Value) -> None:
    builder, length = emit.builder, len(emit.types[2])
    sums = _sums(emit, [builder.extract_value(several, at) for at in range(length)], emit.types[2][0])
    with builder.if_else(builder.icmp_signed(">=", count, INT64(length)), likely=True) as (whole, part):
        with whole:
            builder.store(sums, emit.as_pointer(pointer, sums.type), align=1)
        with part:  # masked stores are slow on some CPUs
            first = emit.as_pointer(pointer, sums.type.element)
            for at in range(length - 1):
                with builder.if_then(builder.icmp_signed(">", count, INT64(at))):
                    builder.store(builder.extract_element(sums, INT32(at)), builder.gep(first, [INT64(at)]))


def _sums(emit: Emitter, vectors: list[ir.Value], lanes: LanesType) -> ir.Value:
    """Return a vector of the sums of 1, 2 or 4 others. They share each step, in which groups of lanes halve."""
    builder, group = emit.builder, lanes.count
    add = builder.fadd if lanes.is_float else builder.add

    def halves(a: ir.Value, b: ir.Value, length: int) -> ir.Value:
        low = [at for at in range(length) if at % group < group // 2]
        picks = (ir.Constant(ir.VectorType(INT32, len(low)), [at + by for at in low]) for by in (0, group // 2))
        return add(*(builder.shuffle_vector(a, b, pick) for pick in picks))

    while group > 1:
        count = vectors[0].type.count
        pairs = zip(vectors[::2], vectors[1::2], strict=False)
        vectors = [halves(a, b, 2 * count) for a, b in pairs] or [halves(vectors[0], vectors[0], count)]
        group //= 2
    return vectors[0]
