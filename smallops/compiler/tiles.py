"""What the primitives on tiles mean. A tile is a tuple of rows, each a tuple of lanes, so it stays in registers."""

import ast
from collections.abc import Callable, Iterator

from llvmlite import ir

from smallops.compiler import lanes, primitives
from smallops.compiler.emitter import Emitter, Item, Value, ir_type
from smallops.compiler.intrinsics import meaning_of
from smallops.compiler.operators import binary, extreme

Tile = tuple[tuple[Value, ...], ...]


@meaning_of(primitives.ZeroTile)
def _zeros(emit: Emitter, shape: primitives.ZeroTile, pointer: Value) -> Tile:
    kind = lanes.vector_of(pointer)
    return ((Value(kind, ir_type(kind)(None)),) * shape.vectors,) * shape.rows


def _rows(emit: Emitter, tile: Tile, first: Value, stride: Item, count: Item) -> Iterator[Value]:
    """Yield a pointer to each of the tile's rows. Those beyond `count` repeat the last."""
    yield first
    last = binary(emit, ast.Sub, count, 1)
    for row in range(1, len(tile)):
        yield binary(emit, ast.Add, first, binary(emit, ast.Mult, extreme(emit, ast.Lt, row, last), stride))


def _across(emit: Emitter, tile: Tile, row: Value, columns: Item) -> Iterator[tuple[Value, Item]]:
    """Yield a pointer to each of a row's vectors, and how many of its lanes are within the columns."""
    count = tile[0][0].type.count
    for start in range(0, len(tile[0]) * count, count):
        yield binary(emit, ast.Add, row, start), binary(emit, ast.Sub, columns, start)


@meaning_of(primitives.load_tile)
def _load_tile(emit: Emitter, tile: Tile, first: Value, stride: Item, rows: Item, columns: Item) -> Tile:
    return tuple(
        tuple(lanes.load(emit, *each) for each in _across(emit, tile, row, columns))
        for row in _rows(emit, tile, first, stride, rows)
    )


@meaning_of(primitives.store_tile)
def _store_tile(emit: Emitter, tile: Tile, first: Value, stride: Item, rows: Item, columns: Item) -> None:
    for row, vectors in zip(_rows(emit, tile, first, stride, rows), tile, strict=True):
        for (pointer, count), vector in zip(_across(emit, tile, row, columns), vectors, strict=True):
            lanes.store(emit, pointer, count, vector)


@meaning_of(primitives.add_outer_product)
def _add_outer_product(emit: Emitter, tile: Tile, column: Value, stride: Item, rows: Item, row: Value) -> Tile:
    right = [lanes.load(emit, *each) for each in _across(emit, tile, row, len(tile[0]) * tile[0][0].type.count)]
    lefts = (lanes.broadcast(emit, each) for each in _rows(emit, tile, column, stride, rows))
    return tuple(
        tuple(lanes.add_product(emit, total, left, each) for total, each in zip(totals, right, strict=True))
        for left, totals in zip(lefts, tile, strict=True)
    )


def _by_vector(combine: Callable[[ir.Value, ir.Value], ir.Value], first: Tile, second: Tile) -> Tile:
    return tuple(
        tuple(Value(a.type, combine(a.ir, b.ir)) for a, b in zip(*rows, strict=True))
        for rows in zip(first, second, strict=True)
    )


@meaning_of(primitives.add_tiles)
def _add_tiles(emit: Emitter, a: Tile, b: Tile) -> Tile:
    return _by_vector(emit.builder.fadd, a, b)


@meaning_of(primitives.gate_tile)
def _gate_tile(emit: Emitter, tile: Tile, gate: Tile) -> Tile:
    builder = emit.builder
    zeros = tile[0][0].ir.type(None)
    return _by_vector(lambda a, b: builder.select(builder.fcmp_ordered("<=", b, zeros), zeros, a), tile, gate)


@meaning_of(primitives.tanh_gate_tile)
def _tanh_gate_tile(emit: Emitter, tile: Tile, gate: Tile) -> Tile:
    kind = tile[0][0].type
    ones = Value(kind, ir_type(kind)([1.0] * kind.count))

    def through(grad: ir.Value, y: ir.Value) -> ir.Value:
        slope = lanes.add_product(emit, ones, Value(kind, emit.builder.fneg(y)), Value(kind, y))
        return emit.builder.fmul(grad, slope.ir)

    return _by_vector(through, tile, gate)


@meaning_of(primitives.transpose_tile)
def _transpose_tile(emit: Emitter, tile: Tile) -> Tile:
    """Transpose by swapping the corners of ever larger squares. On most CPUs a round takes one instruction a row."""
    rows = [vector.ir for (vector,) in tile]
    count = len(tile)
    span = 1
    while span < count:
        upper = lanes.positions(count + at - span if at & span else at for at in range(count))
        lower = lanes.positions(count + at if at & span else at + span for at in range(count))
        for row in (each for each in range(count) if not each & span):
            pair = rows[row], rows[row + span]
            rows[row], rows[row + span] = (emit.builder.shuffle_vector(*pair, picks) for picks in (upper, lower))
        span *= 2
    return tuple((Value(tile[0][0].type, each),) for each in rows)
