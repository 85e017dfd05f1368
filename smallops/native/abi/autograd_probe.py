"""Finds the fields of autograd's structs by looking for known values."""

from collections.abc import Callable
from typing import Any

import torch

from smallops.compiler.primitives import External
from smallops.compiler.structs import WORD, keep_forever
from smallops.native.abi import raw
from smallops.native.abi.autograd import (
    FACTS,
    OPTIONS_MASK,
    SYMBOLS,
    AccumulateGrad,
    AutogradMeta,
    BitVector,
    CopySlices,
    Counts,
    Edge,
    InputMetadata,
    Node,
    NodeHook,
    PyFunction,
    SavedVariable,
    Vector,
)
from smallops.native.abi.libtorch import TensorImpl
from smallops.native.abi.probe import DTYPE_CODES, symbol_address
from smallops.native.abi.search import byte_at, expect, first, is_readable, offset_of, offset_set_by, uint32_at, word_at

_MAX_NODE_BYTES = 400
_MAX_SUBCLASS_BYTES = 1200
_MAX_METADATA_BYTES = 160
_MAX_RECORD_BYTES = 200
_MAX_VIRTUAL_FUNCTIONS = 12

FunctionBase: Any = torch._C._FunctionBase


def owner_of(node: object) -> int:
    """Return the address of the smart pointer from a node's Python object to the C++ node."""
    return id(node) + (PyFunction.fields["owner"].offset if isinstance(node, FunctionBase) else object.__basicsize__)


def address_of(node: object) -> int:
    return word_at(owner_of(node))


def saved_address(handle: object) -> int:
    """Return the address of the `SavedVariable` behind one of a node's `_raw_saved_` attributes."""
    return word_at(id(handle) + object.__basicsize__)


def vector_offset(begin: int, node: int) -> int:
    """Return the offset in a node of the vector whose first item is at `begin`."""
    return offset_of("a node's saved list", begin, node, 4 * _MAX_SUBCLASS_BYTES)


def probe() -> dict[External, int]:
    """Find the fields, fill in `FACTS` and return the functions' addresses. The thread must be in no mode."""
    functions = {function: symbol_address(*names) for function, names in SYMBOLS.items()}
    _probe_edges()
    _probe_metadata()
    _probe_leaves()
    _probe_hooks()
    _probe_release()
    _probe_python_nodes()
    _probe_saved_variables()
    _probe_copy_slices()
    FACTS.carrier = keep_forever(_leaf().requires_grad_(False))
    FACTS.grad_fn_name = keep_forever("grad_fn")
    FACTS.base_name = keep_forever("_base")
    FACTS.variable_name = keep_forever("variable")
    return functions


def _leaf(*shape: int, dtype: torch.dtype = torch.float32) -> Any:
    return torch.ones(shape, dtype=dtype, device="cpu", requires_grad=True)


def _meta_of(tensor: torch.Tensor) -> int:
    return TensorImpl(tensor._cdata).autograd


def _pointer_offset(subject: str, base: int, matches: Callable[[int], object], limit: int = _MAX_NODE_BYTES) -> int:
    """Return the offset of the first pointer in a struct whose target matches."""
    offsets = range(WORD, limit, WORD)
    return first(subject, offsets, lambda at: is_readable(word_at(base + at)) and matches(word_at(base + at)))


def _probe_edges() -> None:
    parts = _leaf(6).unbind()
    product = parts[5] * parts[3]
    base = address_of(product.grad_fn)
    target = address_of(parts[0].grad_fn)
    expect(is_readable(base), "a node's address")
    product.grad_fn._set_sequence_nr(0x5EED5EED)
    edges = _pointer_offset("a node's edges", base, lambda at: word_at(at) == target)
    number = offset_of("a node's number", 0x5EED5EED, base, edges)
    Node.place(sequence_nr=number, topological_nr=number + WORD, edges=edges)
    expect((Node(target).topological_nr, Node(base).topological_nr) == (1, 2), "a node's depth")

    vector = Node(base).edges[0]
    size = (vector.end - vector.begin) // 2
    expect(size in (2 * WORD, 3 * WORD) and vector.capacity_end >= vector.end, "the size of an edge")
    Edge.place(input_nr=size - WORD)
    FACTS.edge_size = size
    FACTS.pointer_words = size // WORD - 1
    expect([Edge(at).input_nr for at in (vector.begin, vector.begin + size)] == [5, 3], "an edge's input")

    def has_output_nr(offset: int) -> bool:
        return all(uint32_at(_meta_of(part) + offset) == index for index, part in enumerate(parts))

    AutogradMeta.place(
        grad_fn=offset_of("a tensor's node", base, _meta_of(product), _MAX_RECORD_BYTES),
        output_nr=first("a tensor's output number", range(0, _MAX_RECORD_BYTES, 4), has_output_nr),
    )
    FACTS.plain_meta = AutogradMeta(_meta_of(product)).virtual_functions
    expect(AutogradMeta(_meta_of(parts[0])).virtual_functions != FACTS.plain_meta, "whether a tensor is a view")


def _probe_metadata() -> None:
    def has_sizes(address: int, rows: int) -> bool:
        return is_readable(sizes := word_at(address + WORD)) and (word_at(sizes), word_at(sizes + WORD)) == (rows, 13)

    node = _leaf(18, 13).split([7, 11])[0].grad_fn
    inputs = _pointer_offset("a node's inputs", address_of(node), lambda at: has_sizes(at, 7))
    Node.place(inputs=inputs, input_memory=inputs, input_count=inputs + WORD, input_capacity=inputs + WORD + 4)
    start = word_at(address_of(node) + inputs)
    size = first("an input's size", range(WORD, _MAX_METADATA_BYTES, WORD), lambda at: has_sizes(start + at, 11))
    InputMetadata.place(inline_sizes=word_at(start + WORD) - start, last_word=size - WORD)
    FACTS.metadata_size = size
    expect(InputMetadata.nbytes == size, "the room for an input's sizes")
    expect((Node(address_of(node)).input_count, InputMetadata(start).rank) == (2, 2), "the count of a node's inputs")
    expect(2 <= Node(address_of(node)).input_capacity <= 8, "the room for a node's inputs")

    def options(tensor: Any) -> int:
        return Node(address_of(tensor.grad_fn)).inputs[0].options & OPTIONS_MASK

    FACTS.float32 = options(_leaf(1).clone())
    FACTS.float64 = options(_leaf(1, dtype=torch.float64).clone())
    FACTS.double_code = DTYPE_CODES[torch.float64]
    others = options(_leaf(1).to("meta")), options(_leaf(1).to_sparse()), options(_leaf(1).half())
    expect(len({FACTS.float32, FACTS.float64, *others}) == 5, "an input's options")


def _probe_leaves() -> None:
    leaf = _leaf(1)
    leaf.grad = torch.ones_like(leaf)
    result = leaf.clone()
    node = address_of(result.grad_fn.next_functions[0][0])
    AccumulateGrad.place(leaf=offset_of("a node's leaf", leaf._cdata, node, _MAX_SUBCLASS_BYTES))
    AutogradMeta.place(
        grad=offset_of("a leaf's gradient", leaf.grad._cdata, _meta_of(leaf), _MAX_RECORD_BYTES),
        accumulator=offset_of("a leaf's node", node, _meta_of(leaf), _MAX_RECORD_BYTES),
    )
    counts = Counts(AutogradMeta(_meta_of(leaf)).accumulator[FACTS.pointer_words - 1])
    expect(is_readable(counts.address) and counts.strong in (1, 2), "the count of a node's owners")
    del result
    expect(counts.strong == 0, "the count of a dead node's owners")


def _probe_hooks() -> None:
    def find(name: str, base: int, offsets: range, register: Callable[..., Any]) -> tuple[int, int]:
        """Return the offset of a field that a hook sets, and the address of that hook's dict."""
        handles = []
        offset = offset_set_by(f"the {name}", lambda: handles.append(register(print)), base, offsets)
        return offset, id(handles[0].hooks_dict_ref())

    def class_of(hook: int, functions: int) -> int:
        expect(is_readable(hook) and NodeHook(hook).functions == functions, "a hook's functions")
        return NodeHook(hook).virtual_functions

    def class_in(vector: Vector, functions: int) -> int:
        expect(vector.end - vector.begin == WORD, "a vector of hooks")
        return class_of(word_at(vector.begin), functions)

    result = _leaf(1).clone()
    node = result.grad_fn
    base = address_of(node)
    offsets = range(Node.fields["edges"].offset + Vector.nbytes, Node.fields["inputs"].offset, WORD)
    ways = {"pre_hooks": node.register_prehook, "post_hooks": node.register_hook, "tensor_hooks": result.register_hook}
    for index, (name, register) in enumerate(ways.items()):
        offset, functions = find(name, base, offsets, register)
        Node.place(**{name: offset})
        FACTS.hook_classes[index] = class_in(Vector(base + offset), functions)
    Node.place(retaining_hooks=offset_set_by("the retaining hooks", result.retain_grad, base, offsets))

    leaf = _leaf(1)
    meta = _meta_of(leaf)
    offsets = range(0, _MAX_RECORD_BYTES, WORD)
    hooks, functions = find("hooks of a leaf", meta, offsets, leaf.register_hook)
    expect(class_in(Vector(meta + hooks), functions) == FACTS.hook_classes[2], "the class of a leaf's hook")
    after, functions = find("later hooks of a leaf", meta, offsets, leaf.register_post_accumulate_grad_hook)
    FACTS.hook_classes[3] = class_of(word_at(meta + after), functions)
    AutogradMeta.place(hooks=hooks, post_accumulate_hook=after)


def _probe_release() -> None:
    written = _leaf(2).clone()
    written[0] = 1
    known = symbol_address(
        "torch_cpu",
        "_ZN5torch8autograd10CopySlices17release_variablesEv",
        "?release_variables@CopySlices@autograd@torch@@UEAAXXZ",
    )
    table = Node(address_of(written.grad_fn)).virtual_functions
    FACTS.release_variables = first("a node's release", range(_MAX_VIRTUAL_FUNCTIONS), lambda at: table[at] == known)


def release(node: int) -> None:
    """Have the node at an address free what it has saved, as the engine does after running it."""
    raw.routine_at(Node(node).virtual_functions[FACTS.release_variables], 1)(node)


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return tensors[0].clone()


def _probe_python_nodes() -> None:
    result = _Saving.apply(*(_leaf(1) for _ in range(3)))
    context = result.grad_fn
    size = FunctionBase.__basicsize__
    base = id(context)
    node = AutogradMeta(_meta_of(result)).grad_fn[0]
    begin, second, _ = map(saved_address, context._raw_saved_tensors)
    FACTS.saved_size = second - begin
    saved = offset_of("a Python node's saved tensors", begin, base, size)
    owner = offset_of("a Python node's owner", node, base, size)
    expect(owner + FACTS.pointer_words * WORD == size, "the end of a Python node")

    def flag_changed_by(subject: str, change: Callable[[], object], start: int, value: int) -> int:
        others = [at for at in range(start, owner) if byte_at(base + at) == 1 - value]
        change()
        return first(subject, others, lambda at: byte_at(base + at) == value)

    def is_bit_vector(bits: BitVector) -> bool:
        is_one_word = bits.begin == bits.end == bits.capacity_end - WORD and (bits.begin_bit, bits.end_bit) == (0, 3)
        return is_one_word and is_readable(bits.begin) and byte_at(bits.begin) & 7 == 7

    bits = saved + Vector.nbytes
    first_word = BitVector(base + bits).begin
    expect(is_readable(first_word) and byte_at(first_word) & 7 == 7, "which of a Python node's inputs are tensors")
    header = object.__basicsize__
    PyFunction.place(
        saved=saved,
        is_tensor_input=bits,
        owner=owner,
        materializes_grads=flag_changed_by("a node's zeros", lambda: context.set_materialize_grads(False), header, 0),
        is_freed=flag_changed_by("whether a node is freed", lambda: release(node), bits, 1),
    )
    # Older releases make the C++ node only in `Function.apply`.
    blank = type(context)()
    FACTS.can_make_nodes = bool(address_of(blank)) and is_bit_vector(BitVector(base + bits))


def _probe_saved_variables() -> None:
    factor = torch.ones(1, device="cpu")
    for _ in range(5):
        factor.zero_()
    kept, freed, hooked = ((_leaf(1) * factor).grad_fn for _ in range(3))
    release(address_of(freed))
    hooked._raw_saved_other.register_hooks(torch.clone, torch.clone)

    needed, *gone = (saved_address(each._raw_saved_other) for each in (kept, freed, hooked))
    needless = saved_address(kept._raw_saved_self)
    expect(0 < needed - address_of(kept) < _MAX_SUBCLASS_BYTES and word_at(needed) == factor._cdata, "a saved tensor")
    FACTS.undefined = word_at(needless)
    expect(all(word_at(each) == FACTS.undefined for each in gone), "a saved tensor that is gone")
    size = FACTS.saved_size
    expect(2 * WORD <= size <= abs(needed - needless), "the size of a saved tensor")
    version = first("a saved tensor's version", range(WORD, size, 4), lambda at: uint32_at(needed + at) == 5)
    of_op = _leaf(1).clone().sin().grad_fn
    of_result = _leaf(1).exp().grad_fn
    samples = needless, needed, *gone, saved_address(of_op._raw_saved_self), saved_address(of_result._raw_saved_result)

    def flag(name: str, *values: int | None) -> int:
        def matches(at: int) -> bool:
            return all(value in (None, byte_at(each + at)) for each, value in zip(samples, values, strict=True))

        return first(f"a saved tensor's {name}", range(version + 4, size), matches)

    SavedVariable.place(
        version=version,
        was_not_needed=flag("absence", 1, 0, 0, 0, 0, 0),
        is_original=flag("identity", 0, 1, None, None, 1, 0),
        was_leaf=flag("history", 0, 1, None, None, 0, 0),
    )


def _probe_copy_slices() -> None:
    written = _leaf(2).clone()
    alike = _leaf(2).exp()
    written[0].exp_()
    table = word_at(address_of(alike.grad_fn))
    base = address_of(written.grad_fn)
    wrapped = _pointer_offset("a wrapped node", base, lambda at: word_at(at) == table, _MAX_SUBCLASS_BYTES)
    CopySlices.place(wrapped=wrapped)
