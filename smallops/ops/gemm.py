"""Chooses how a matrix product is made, and adds its steps. Costs are rough counts of cycles."""

import math
from typing import Any, Literal, NamedTuple

from smallops.compiler import target
from smallops.compiler.structs import round_up
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.sizes import typical
from smallops.dispatch.splits import Moving, Units
from smallops.dispatch.values import Buffer, broadcast_shape
from smallops.kernels import products, tiles
from smallops.kernels.tiles import Tiling
from smallops.ops.activations import RELU
from smallops.ops.arithmetic import ADD
from smallops.ops.backward import through_tanh, through_threshold
from smallops.ops.iteration import Dimension, apply, coalesce, dense, dense_target, grid

_STEP_COST = 40
_PER_ELEMENT = 16  # the multiply-adds that take as long as one element of a simple loop
_LEAST_CHUNK = 1 << 13  # multiply-adds
_LEAST_ROWS = 48  # in a chunk, since each packs the whole right matrix. It is a multiple of most tiles' rows.


class Epilogue(NamedTuple):
    """What is done to a product, in this order: add `addend`, apply `relu`, and pass a gradient through the `gate`.

    The gate is the result of `tanh` if `gate_is_tanh`. Otherwise it gives zero where it is zero or negative.
    """

    addend: Buffer | None = None
    rectifies: bool = False
    gate: Buffer | None = None
    gate_is_tanh: bool = False


class ProductMethod(NamedTuple):
    """A way to compute a product, and its cost. If it `is_transposed`, it computes `(right.T @ left.T).T`."""

    cost: float
    kernel: Literal["dots", "rows", "tiles"]
    is_transposed: bool


def put_product(
    plan: PlanBuilder,
    out: Buffer,
    left: Buffer,
    right: Buffer,
    epilogue: Epilogue | None = None,
    panels: Buffer | None = None,
) -> None:
    """Add the steps that fill `out` with the product of two matrices, or of two batches of them.

    An epilogue gives the bits that separate ops would. `panels` is what `put_panels` has made of `right`.
    """
    batch = batch_of(left, right)
    epilogue = epilogue or Epilogue()
    if right.rank == 2 and left.is_dense:  # one tall product rather than many
        batch = ()
        left = left.reshape(left.numel // left.shape[-1], left.shape[-1])
    _, kernel, is_transposed = method_for(left, right)
    with dense_target(plan, out) as whole:
        matrices = whole.reshape(*batch, left.shape[-2], right.shape[-1])
        if is_transposed:
            matrices, left, right = map(transposed, (matrices, right, left))
        in_registers = None if kernel != "tiles" or is_transposed or batch else _in_rows(epilogue, whole, matrices)
        with dense_target(plan, matrices) as sums:
            if kernel == "tiles":
                _by_tiles(plan, sums, left, right, in_registers or Epilogue(), None if is_transposed else panels)
            else:
                _by_lines(plan, sums, left, right, by_dots=kernel == "dots")
        if in_registers is None:
            _put_epilogue(plan, whole, epilogue)


def method_for(left: Buffer, right: Buffer) -> ProductMethod:
    left, right = (each.view(*typical((each.shape, each.strides))) for each in (left, right))
    rows = left.shape[-2]
    columns = right.shape[-1]
    transposing_back = _STEP_COST + 2 * rows * columns if min(rows, columns) > 1 else 0
    direct = [ProductMethod(cost, kernel, False) for kernel, cost in _costs(left, right).items()]
    costs = _costs(transposed(right), transposed(left))
    return min(*direct, *(ProductMethod(cost + transposing_back, kernel, True) for kernel, cost in costs.items()))


def _costs(left: Buffer, right: Buffer) -> dict[Any, float]:
    rows, terms = left.shape[-2:]
    columns = right.shape[-1]
    tiling = tiling_for(right)
    across, along = (math.ceil(each / tiling.lanes) for each in (columns, terms))

    def gathering(matrix: Buffer) -> int:
        return 0 if _has_dense_rows(matrix) else _STEP_COST + math.prod(matrix.shape[-2:])

    blocks = (round_up(rows, 3) if rows > 2 else 1.5 * rows) * math.ceil(columns / 4)
    costs = {
        "dots": blocks * (5 * along + 12) + gathering(left) + gathering(transposed(right)),
        "rows": rows * math.ceil(terms / 4) * (7 * across + 8) + gathering(right),
    }
    if left.dtype.is_floating_point:
        packing = 2 if _has_dense_rows(right) else 6 if right.strides[-2] == 1 else tiling.lanes
        steps = round_up(rows, tiling.rows) * (terms + 3) + packing * terms
        costs["tiles"] = _STEP_COST + round_up(across, tiling.vectors) * steps
    return costs


def tiling_for(right: Buffer) -> Tiling:
    """Return a tile shape whose sums fit in the registers together with one row of a panel and one factor."""
    size, registers = target.vectors()
    lanes = size // right.dtype.itemsize
    if typical(right.shape[-1]) <= lanes:
        return Tiling(8, 1, lanes)
    if registers < 32:  # AVX2
        return Tiling(6, 2, lanes)
    return Tiling(8, 2, lanes) if size > 16 else Tiling(5, 4, lanes)  # AVX-512, or NEON


def panel_size(right: Buffer) -> int:
    """Return the number of elements in all the panels of a matrix."""
    return right.shape[0] * round_up(right.shape[1], tiling_for(right).columns)


def put_panels(plan: PlanBuilder, out: Buffer, right: Buffer) -> None:
    right = _packable(plan, right)
    plan.run(tiles.pack_kernel(tiling_for(right)), out, (right, *right.strides), (0, *right.shape[::-1]))


def _by_tiles(
    plan: PlanBuilder, out: Buffer, left: Buffer, right: Buffer, epilogue: Epilogue, panels: Buffer | None
) -> None:
    right = right if panels else _packable(plan, right)
    chunks = _Chunks.of(out, left, right)
    flags = tiles.ADDS * bool(epilogue.addend) | tiles.RECTIFIES * epilogue.rectifies
    flags |= (tiles.GATES_AS_TANH if epilogue.gate_is_tanh else tiles.GATES) * bool(epilogue.gate)
    extras = (chunks.rows_of(each) if each else (out, 0) for each in (epilogue.addend, epilogue.gate))
    packed = chunks.moving(panels, 0, left.shape[-1]) if panels else out
    kernel = tiles.product_kernel(tiling_for(right))
    plan.run(kernel, *chunks.operands(out, left, right), packed, int(bool(panels)), (flags, *extras))


def _by_lines(plan: PlanBuilder, out: Buffer, left: Buffer, right: Buffer, by_dots: bool) -> None:
    if by_dots:
        kernel = products.by_dots if left.shape[-2] > 2 else products.by_dots_row_by_row
        left = _with_dense_rows(plan, left)
        right = transposed(_with_dense_rows(plan, transposed(right)))
    else:
        kernel = products.by_rows
        right = _with_dense_rows(plan, right)
    plan.run(products.batched(kernel), *_Chunks.of(out, left, right).operands(out, left, right))


class _Chunks(NamedTuple):
    """How products are cut up for several threads. It is never along their terms, which would change the sums."""

    along: str  # "columns", "batch" or "rows"
    units: Units

    @classmethod
    def of(cls, out: Buffer, left: Buffer, right: Buffer) -> "_Chunks":
        """Choose the dimension that gives the most chunks."""
        *batch, rows, columns = out.shape
        count = math.prod(batch)
        terms = left.shape[-1]

        def along(name: str, size: int, multiple: int, work: int) -> "_Chunks":
            grain = round_up(math.ceil(_LEAST_CHUNK / max(typical(work), 1)), multiple)
            return cls(name, Units(size, grain, -(-work // _PER_ELEMENT)))

        choices = (
            along("columns", columns, tiling_for(right).columns, count * rows * terms),
            along("batch", count, 1, rows * columns * terms),
            along("rows", rows, _LEAST_ROWS, count * columns * terms),
        )
        return max(choices, key=lambda each: typical(each.units.count) // each.units.grain)

    def moving(self, buffer: Buffer, row_stride: int, column_stride: int) -> Moving:
        return Moving(buffer, {"rows": row_stride, "columns": column_stride, "batch": 0}[self.along])

    def rows_of(self, matrix: Buffer) -> tuple[Moving, int]:
        """Return the operands for a matrix of the result's shape, with dense rows."""
        return self.moving(matrix, matrix.strides[-2], 1), matrix.strides[-2]

    def operands(self, out: Buffer, left: Buffer, right: Buffer) -> tuple[Any, ...]:
        """Return the operands with which every kernel of products begins. `out` is dense."""
        *batch, rows, columns = out.shape
        sizes = {"batch": math.prod(batch), "rows": rows, "columns": columns, self.along: self.units}
        outer = coalesce(batch, *(each.expand((*batch, *each.shape[-2:])).strides[:-2] for each in (left, right)))
        return (
            (self.moving(out, columns, 1), columns),
            (self.moving(left, left.strides[-2], 0), *left.strides[-2:]),
            (self.moving(right, 0, right.strides[-1]), *right.strides[-2:]),
            (grid(outer), Moving(0, int(self.along == "batch")), sizes["batch"], rows * columns),
            (sizes["rows"], sizes["columns"], left.shape[-1]),
        )


def _in_rows(epilogue: Epilogue, out: Buffer, matrix: Buffer) -> Epilogue | None:
    """Return the epilogue for the result as a matrix, if its operands then have dense rows."""

    def as_matrix(operand: Buffer) -> Buffer | None:
        spread = operand.expand(out.shape)
        *others, rows = coalesce(out.shape[:-1], spread.strides[:-1]) or [Dimension(1, (0,))]
        fits = not others and out.shape[-1:] == matrix.shape[-1:] and _has_dense_rows(spread)
        return spread.view(matrix.shape, (*rows.strides, 1)) if fits else None

    addend, gate = (each and as_matrix(each) for each in (epilogue.addend, epilogue.gate))
    if (epilogue.addend and not addend) or (epilogue.gate and not gate):
        return None
    return epilogue._replace(addend=addend, gate=gate)


def _put_epilogue(plan: PlanBuilder, out: Buffer, epilogue: Epilogue) -> None:
    if epilogue.addend:
        apply(plan, out, ADD.general, out, epilogue.addend)
    if epilogue.rectifies:
        apply(plan, out, RELU.general, out)
    if epilogue.gate and epilogue.gate_is_tanh:
        apply(plan, out, through_tanh, out, epilogue.gate)
    elif epilogue.gate:
        apply(plan, out, through_threshold, out, epilogue.gate, plan.operand(0, out.dtype))


def batch_of(*matrices: Buffer) -> tuple[int, ...]:
    return broadcast_shape(each.without(each.rank - 2, each.rank - 1) for each in matrices)


def transposed(matrix: Buffer) -> Buffer:
    return matrix.permute([*range(matrix.rank - 2), matrix.rank - 1, matrix.rank - 2])


def _has_dense_rows(matrix: Buffer) -> bool:
    return matrix.strides[-1] == 1 or matrix.shape[-1] == 1


def _with_dense_rows(plan: PlanBuilder, matrix: Buffer) -> Buffer:
    return matrix if _has_dense_rows(matrix) else dense(plan, matrix)


def _packable(plan: PlanBuilder, matrix: Buffer) -> Buffer:
    return matrix if 1 in matrix.strides[-2:] else dense(plan, matrix)
