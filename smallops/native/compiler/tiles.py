"""Teaches Numba the primitives on tiles. Each is unrolled here, so that a tile stays in registers."""

from collections.abc import Callable, Iterator

from llvmlite import ir
from numba import types
from numba.core.datamodel import DataModelManager
from numba.extending import models, register_model

from smallops.native.compiler import lanes, primitives
from smallops.native.compiler.intrinsics import INT64, Emitter, lowers
from smallops.native.compiler.lanes import INT32, LanesType


class TileType(types.Type):
    def __init__(self, kind: LanesType, rows: int, vectors: int) -> None:
        self.lanes, self.rows, self.vectors = kind, rows, vectors
        self.array = ir.ArrayType(kind.vector, rows * vectors)
        super().__init__(f"Tile({kind.element}, {rows}, {vectors})")


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, kind: TileType) -> None:
        super().__init__(manager, kind, kind.array)


def teach(shape: primitives.ZeroTile) -> None:
    @lowers(shape, lambda pointer: TileType(LanesType(pointer.native.element), shape.rows, shape.vectors))
    def _zeros(emit: Emitter, _: ir.Value) -> ir.Value:
        return ir.Constant(emit.returns.array, None)


def _vectors(emit: Emitter, tile: ir.Value) -> list[ir.Value]:
    return [emit.builder.extract_value(tile, at) for at in range(tile.type.count)]


def _tile(emit: Emitter, vectors: list[ir.Value]) -> ir.Value:
    tile = ir.Constant(emit.returns.array, None)
    for at, vector in enumerate(vectors):
        tile = emit.builder.insert_value(tile, vector, at)
    return tile


def _rows(emit: Emitter, first: ir.Value, stride: ir.Value, count: ir.Value) -> Iterator[ir.Value]:
    """Yield the address of each of the tile's rows. Those beyond `count` repeat the last."""
    kind, last = emit.types[0], emit.builder.sub(count, INT64(1))
    for row in range(kind.rows):
        index = emit.call("llvm.smin.i64", INT64, [INT64(row), last]) if row else INT64(0)
        yield emit.offset(first, emit.builder.mul(index, stride), kind.lanes.element.itemsize)


def _places(
    emit: Emitter, first: ir.Value, stride: ir.Value, rows: ir.Value, columns: ir.Value
) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Yield the address of each of the tile's vectors, and how many of its lanes are within the columns."""
    kind = emit.types[0]
    for row in _rows(emit, first, stride, rows):
        for start in range(0, kind.vectors * kind.lanes.count, kind.lanes.count):
            yield emit.offset(row, INT64(start), kind.lanes.element.itemsize), emit.builder.sub(columns, INT64(start))


def _same(tile: TileType, *_: types.Type) -> TileType:
    return tile


@lowers(primitives.load_tile, _same)
def _load_tile(emit: Emitter, _: ir.Value, *place: ir.Value) -> ir.Value:
    return _tile(emit, [lanes.load(emit, emit.returns.lanes, *each) for each in _places(emit, *place)])


@lowers(primitives.store_tile, lambda *_: types.none)
def _store_tile(emit: Emitter, tile: ir.Value, *place: ir.Value) -> None:
    for each, vector in zip(_places(emit, *place), _vectors(emit, tile), strict=True):
        lanes.store(emit, emit.types[0].lanes, *each, vector)


@lowers(primitives.add_outer_product, _same)
def _add_outer_product(
    emit: Emitter, tile: ir.Value, column: ir.Value, stride: ir.Value, rows: ir.Value, row: ir.Value
) -> ir.Value:
    kind, sums = emit.returns.lanes, iter(_vectors(emit, tile))
    across = emit.as_pointer(row, kind.vector)
    right = [emit.builder.load(emit.builder.gep(across, [INT64(at)]), align=1) for at in range(emit.returns.vectors)]
    totals = []
    for address in _rows(emit, column, stride, rows):
        left = lanes.broadcast(emit, kind, address)
        totals += [lanes.add_product(emit, kind, next(sums), left, each) for each in right]
    return _tile(emit, totals)


def _by_vector(
    primitive: primitives.Primitive, combine: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]
) -> None:
    @lowers(primitive, _same)
    def _combined(emit: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
        pairs = zip(_vectors(emit, a), _vectors(emit, b), strict=True)
        return _tile(emit, [combine(emit.builder, *pair) for pair in pairs])


def _gated(builder: ir.IRBuilder, values: ir.Value, gate: ir.Value) -> ir.Value:
    zeros = ir.Constant(values.type, None)
    return builder.select(builder.fcmp_ordered("<=", gate, zeros), zeros, values)


_by_vector(primitives.add_tiles, ir.IRBuilder.fadd)
_by_vector(primitives.gate_tile, _gated)


@lowers(primitives.transpose_tile, _same)
def _transpose_tile(emit: Emitter, tile: ir.Value) -> ir.Value:
    """Each round swaps the corners of ever larger squares, which most CPUs do with one instruction for each row."""
    rows, count, span = _vectors(emit, tile), emit.returns.rows, 1
    while span < count:
        upper = [count + at - span if at & span else at for at in range(count)]
        lower = [count + at if at & span else at + span for at in range(count)]
        for row in (each for each in range(count) if not each & span):
            pair = rows[row], rows[row + span]
            rows[row], rows[row + span] = (
                emit.builder.shuffle_vector(*pair, ir.Constant(ir.VectorType(INT32, count), picks))
                for picks in (upper, lower)
            )
        span *= 2
    return _tile(emit, rows)
