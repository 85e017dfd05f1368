"""Float products of many rows, a tile of the result at a time.

The right matrix is first *packed*: copied into panels as wide as a tile, padded with zeros. So the inner loop reads
whole vectors in order, whatever the layout. A panel stays in the cache while every row of the left matrix passes it.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from smallops.compiler.primitives import (
    ZeroTile,
    add_outer_product,
    add_tiles,
    gate_tile,
    like,
    load_lanes,
    load_tile,
    on_stack,
    out_of_line,
    store_lanes,
    store_tile,
    tanh_gate_tile,
    transpose_tile,
)
from smallops.compiler.structs import WORD, Inline, Pointer, Struct
from smallops.kernels.loops import offsets
from smallops.kernels.products import Batch, Matrix, Rows, Sizes
from smallops.native.abi.plan import CACHE_LINE

DEPTH = 256  # the terms in one panel
ADDS = 1
RECTIFIES = 2
GATES = 4
GATES_AS_TANH = 8

# What is done to the sums before they are stored: some of the flags above, the addend, and the gate.
Epilogue = tuple[int, Rows, Rows]


class PanelRoom(Struct):
    """Room for one panel of the widest tiles. It is on the stack, so that each thread has its own."""

    words: Annotated[Pointer[int], Inline((2 * DEPTH + 1) * CACHE_LINE // WORD)]


class Tiling(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


@functools.cache
def transpose_kernel(lanes: int) -> Callable[..., None]:
    square = ZeroTile("zero_tile", lanes, 1)

    def transpose(out: Rows, source: Rows, rows: int, columns: int, padded: int) -> None:
        """Transpose `rows` by `columns` elements of the source. The rows of `out` have room for `padded` elements."""
        for row in range(0, rows, lanes):
            height, room = min(rows - row, lanes), min(padded - row, lanes)
            for column in range(0, columns, lanes):
                start = source[0] + (row * source[1] + column)
                to = out[0] + (column * out[1] + row)
                if columns - column >= lanes and room == lanes:
                    tile = load_tile(square(start), start, source[1], height, lanes)
                    store_tile(transpose_tile(tile), to, out[1], lanes, lanes)
                else:
                    for across in range(min(columns - column, lanes)):
                        for down in range(room):
                            to[across * out[1] + down] = start[min(down, height - 1) * source[1] + across]

    return transpose


@functools.cache
def _panel_packer(tiling: Tiling) -> Callable[..., None]:
    width = tiling.columns
    lanes = tiling.lanes
    transpose = transpose_kernel(tiling.lanes)

    @out_of_line
    def pack_panel(panel: Pointer[Any], right: Matrix, term: int, column: int, sizes: Sizes) -> None:
        start = right[0] + (term * right[1] + column * right[2])
        terms, columns = min(sizes[2] - term, DEPTH), min(sizes[1] - column, width)
        if right[2] != 1:
            transpose((panel, width), (start, right[2]), columns, terms, width)
        elif columns == width:
            for row in range(terms):
                for at in range(0, width, lanes):
                    store_lanes(panel + (row * width + at), lanes, load_lanes(start + (row * right[1] + at), lanes))
        else:
            for row in range(terms):
                for at in range(0, width, lanes):
                    values = load_lanes(start + (row * right[1] + at), columns - at)
                    store_lanes(panel + (row * width + at), lanes, values)

    return pack_panel


@functools.cache
def pack_kernel(tiling: Tiling) -> Callable[..., None]:
    width = tiling.columns
    pack_panel = _panel_packer(tiling)

    def pack(panels: Pointer[Any], right: Matrix, sizes: Sizes) -> None:
        for column in range(0, sizes[1], width):
            for term in range(0, sizes[2], DEPTH):
                pack_panel(panels + (column * sizes[2] + term * width), right, term, column, sizes)

    return pack


@functools.cache
def product_kernel(tiling: Tiling) -> Callable[..., None]:
    """Return a loop over a grid of products. It takes the right matrix from `panels` if that `is_packed`."""
    height = tiling.rows
    width = tiling.columns
    pack_panel = _panel_packer(tiling)
    zeros = ZeroTile("zero_tile", tiling.rows, tiling.vectors)

    def times_panel(
        out: Rows, left: Matrix, panel: Pointer[Any], sizes: Sizes, accumulates: bool, epilogue: Epilogue
    ) -> None:
        rows, columns, terms = sizes
        flags, addend, gate = epilogue
        for row in range(0, rows, height):
            count = rows - row
            a = left[0] + row * left[1]
            b = panel
            sums = zeros(panel)
            for _ in range(terms):
                sums = add_outer_product(sums, a, left[1], count, b)
                a += left[2]
                b += width
            to = (out[0] + row * out[1], out[1])
            extras = (flags, _below(addend, row), _below(gate, row))
            if columns >= width:  # masked stores are slow on some CPUs
                _finish(sums, to, count, width, accumulates, extras)
            else:
                _finish(sums, to, count, columns, accumulates, extras)

    def tiled_products(
        out: Rows,
        left: Matrix,
        right: Matrix,
        batch: Batch,
        sizes: Sizes,
        panels: Pointer[Any],
        is_packed: int,
        epilogue: Epilogue,
    ) -> None:
        grid, first, count, out_stride = batch
        rows, columns, terms = sizes
        flags, addend, gate = epilogue
        room = like(panels, (on_stack(PanelRoom).address + CACHE_LINE - 1) & -CACHE_LINE)
        for point in range(first, first + count):
            a, b = offsets(grid, point)
            for term in range(0, terms, DEPTH):
                part = (left[0] + (a + term * left[2]), left[1], left[2])
                depth = min(terms - term, DEPTH)
                for column in range(0, columns, width):
                    panel = panels + (column * terms + term * width) if is_packed else room
                    if not is_packed:
                        pack_panel(room, (right[0] + b, right[1], right[2]), term, column, sizes)
                    extras = (
                        flags * (term + depth == terms),
                        (addend[0] + column, addend[1]),
                        (gate[0] + column, gate[1]),
                    )
                    to = (out[0] + (point * out_stride + column), out[1])
                    times_panel(to, part, panel, (rows, columns - column, depth), term > 0, extras)

    return tiled_products


def _below(matrix: Rows, rows: int) -> Rows:
    return matrix[0] + rows * matrix[1], matrix[1]


def _finish(sums: Any, out: Rows, rows: int, columns: int, accumulates: bool, epilogue: Epilogue) -> None:
    flags, addend, gate = epilogue
    if accumulates:
        sums = add_tiles(sums, load_tile(sums, out[0], out[1], rows, columns))
    if flags & ADDS:
        sums = add_tiles(sums, load_tile(sums, addend[0], addend[1], rows, columns))
    if flags & RECTIFIES:
        sums = gate_tile(sums, sums)
    if flags & GATES:
        sums = gate_tile(sums, load_tile(sums, gate[0], gate[1], rows, columns))
    if flags & GATES_AS_TANH:
        sums = tanh_gate_tile(sums, load_tile(sums, gate[0], gate[1], rows, columns))
    store_tile(sums, out[0], out[1], rows, columns)
