"""What the primitives on lanes mean. LLVM maps them to whatever vectors the CPU has."""

from collections.abc import Iterable

from llvmlite import ir

from smallops.compiler import primitives, target
from smallops.compiler.emitter import INT32, INT64, Emitter, Item, Value, Vector, ir_type
from smallops.compiler.intrinsics import meaning_of


def vector_of(pointer: Value) -> Vector:
    element = pointer.type.element
    return Vector(element, target.vectors().size // element.itemsize)


def positions(indices: Iterable[int]) -> ir.Constant:
    listed = list(indices)
    return ir.VectorType(INT32, len(listed))(listed)


def _suffix(kind: Vector) -> str:
    return f"v{kind.count}{'f' if kind.element.kind == 'f' else 'i'}{8 * kind.element.itemsize}"


def _splat(emit: Emitter, value: ir.Value, count: int) -> ir.Value:
    empty = ir.VectorType(value.type, count)(None)
    first = emit.builder.insert_element(empty, value, INT32(0))
    return emit.builder.shuffle_vector(first, empty, positions([0] * count))


def _mask(emit: Emitter, count: Item, kind: Vector) -> ir.Value:
    bound = _splat(emit, emit.builder.trunc(emit.word(count), INT32), kind.count)
    return emit.builder.icmp_signed("<", positions(range(kind.count)), bound)


def _is_whole(count: Item, kind: Vector) -> bool:
    return type(count) is int and count >= kind.count


@meaning_of(primitives.lane_count)
def _lane_count(emit: Emitter, pointer: Value) -> int:
    return vector_of(pointer).count


@meaning_of(primitives.load_lanes)
def load(emit: Emitter, pointer: Value, count: Item) -> Value:
    kind = vector_of(pointer)
    if _is_whole(count, kind):
        return Value(kind, emit.builder.load(pointer.ir, typ=ir_type(kind), align=1))
    arguments = [pointer.ir, INT32(1), _mask(emit, count, kind), ir_type(kind)(None)]
    return Value(kind, emit.call(f"llvm.masked.load.{_suffix(kind)}.p0", ir_type(kind), arguments))


@meaning_of(primitives.store_lanes)
def store(emit: Emitter, pointer: Value, count: Item, lanes: Value) -> None:
    if _is_whole(count, lanes.type):
        emit.builder.store(lanes.ir, pointer.ir, align=1)
    else:
        arguments = [lanes.ir, pointer.ir, INT32(1), _mask(emit, count, lanes.type)]
        emit.call(f"llvm.masked.store.{_suffix(lanes.type)}.p0", ir.VoidType(), arguments)


@meaning_of(primitives.broadcast_lanes)
def broadcast(emit: Emitter, pointer: Value) -> Value:
    kind = vector_of(pointer)
    return Value(kind, _splat(emit, emit.builder.load(pointer.ir, typ=ir_type(kind.element)), kind.count))


@meaning_of(primitives.add_product)
def add_product(emit: Emitter, total: Value, a: Value, b: Value) -> Value:
    kind = total.type
    if kind.element.kind == "f":
        return Value(kind, emit.call(f"llvm.fmuladd.{_suffix(kind)}", total.ir.type, [a.ir, b.ir, total.ir]))
    return Value(kind, emit.builder.add(total.ir, emit.builder.mul(a.ir, b.ir)))


@meaning_of(primitives.count_if_less)
def _count_if_less(emit: Emitter, counts: Value, a: Value, b: Value) -> Value:
    ones = emit.builder.zext(emit.builder.icmp_signed("<", a.ir, b.ir), counts.ir.type)
    return Value(counts.type, emit.builder.add(counts.ir, ones))


@meaning_of(primitives.store_sums)
def _store_sums(emit: Emitter, pointer: Value, count: Item, several: tuple[Value, ...]) -> None:
    builder = emit.builder
    kind = several[0].type
    wanted = emit.word(count)
    sums = _sums(builder, [each.ir for each in several], kind)
    with builder.if_else(builder.icmp_signed(">=", wanted, INT64(len(several))), likely=True) as (whole, part):
        with whole:
            builder.store(sums, pointer.ir, align=1)
        with part:  # masked stores are slow on some CPUs
            for at in range(len(several) - 1):
                with builder.if_then(builder.icmp_signed(">", wanted, INT64(at))):
                    address = emit.offset(pointer.ir, at, kind.element.itemsize)
                    builder.store(builder.extract_element(sums, INT32(at)), address)


def _sums(builder: ir.IRBuilder, vectors: list[ir.Value], kind: Vector) -> ir.Value:
    """Return the sums of 1, 2 or 4 vectors as one vector. Each round halves the lanes per sum, for all sums at once."""
    add = builder.fadd if kind.element.kind == "f" else builder.add
    group = kind.count

    def halves(a: ir.Value, b: ir.Value, length: int) -> ir.Value:
        low = [at for at in range(length) if at % group < group // 2]
        return add(*(builder.shuffle_vector(a, b, positions(at + by for at in low)) for by in (0, group // 2)))

    while group > 1:
        count = vectors[0].type.count
        pairs = zip(vectors[::2], vectors[1::2], strict=False)
        vectors = [halves(a, b, 2 * count) for a, b in pairs] or [halves(vectors[0], vectors[0], count)]
        group //= 2
    if len(vectors) > 1:  # there are more sums than lanes
        return builder.shuffle_vector(*vectors, positions(range(2 * kind.count)))
    return vectors[0]
