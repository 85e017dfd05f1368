"""Autograd's graph, as native code sees it, and the probe that places its fields."""

import ctypes
from collections.abc import Callable
from typing import Annotated, Any

import torch

from smallops.native.abi.libtorch import TensorImpl
from smallops.native.abi.probe import DTYPE_CODES, symbol_address
from smallops.native.abi.search import byte_at, expect, first, is_readable, offset_of, offset_set_by, word_at
from smallops.native.compiler.primitives import External, external
from smallops.native.compiler.structs import WORD, Inline, Object, Pointer, Struct, UInt8, UInt32

OPTIONS_MASK = (1 << 40) - 1  # the bytes of `TensorOptions` that hold the device, the dtype and the layout

_MAX_NODE_BYTES, _MAX_METADATA_BYTES, _MAX_SAVED_BYTES, _MAX_VIRTUAL_FUNCTIONS = 400, 160, 64, 12
_MAX_RECORD_BYTES = 200


class InputMetadata(Struct):
    """The form of a gradient that a node takes."""

    options: int
    sizes: Pointer[int]
    rank: UInt32
    inline_sizes: Annotated[Pointer[int], Inline(1)]  # where `sizes` points, unless the tensor is unusual
    last_word: int


class Node(Struct):
    virtual_functions: Pointer[int]
    sequence_nr: int
    first_edge: int
    edges_end: int
    inputs: Pointer[InputMetadata]
    input_count: UInt32
    # Each of these is null while there are none.
    pre_hooks: int
    post_hooks: int
    tensor_hooks: int
    retaining_hooks: int


class Edge(Struct):
    node: Node  # its address is that of an owning pointer, which `wrap_node` takes
    input_nr: UInt32


class SavedVariable(Struct):
    impl: TensorImpl  # the undefined tensor if it was not needed, has been freed, or was given to a hook
    version: UInt32
    was_not_needed: UInt8


class AutogradMeta(Struct):
    """What `TensorImpl.autograd` points to."""

    grad_fn: Annotated[Pointer[int], Inline(1)]
    hooks: int
    post_accumulate_hooks: int


class AutogradFacts(Struct):
    float32: int  # the options of such a tensor on the CPU
    float64: int
    double_code: int  # torch's number for float64
    edge_size: int
    undefined: int  # the address of the undefined tensor
    release_variables: int  # its place among a node's virtual functions


FACTS = AutogradFacts.singleton()

wrap_node = external("wrap_node", Object)
wrap_tensor = external("wrap_tensor", Object)

_SYMBOLS = {
    wrap_node: (
        "_ZN5torch8autograd18functionToPyObjectERKN3c1013intrusive_ptrINS0_4NodeENS1_6detail34"
        "intrusive_target_default_null_typeIS3_EEEE",
        "_ZN5torch8autograd18functionToPyObjectERKSt10shared_ptrINS0_4NodeEE",
    ),
    wrap_tensor: ("_Z16THPVariable_WrapRKN2at10TensorBaseE",),
}


def address_of(node: object) -> int:
    """Return the C++ object behind the Python object of one of torch's own nodes."""
    return word_at(id(node) + object.__basicsize__)


def saved_address(node: object, name: str) -> int:
    """Return where a node keeps its `_raw_saved_` attribute of some name."""
    handle = getattr(node, name)
    return word_at(id(handle) + object.__basicsize__)


def probe() -> dict[External, int]:
    """Place the fields, fill in `FACTS` and return the functions' addresses. The thread must be in no mode."""
    functions = {function: symbol_address("torch_python", *symbols) for function, symbols in _SYMBOLS.items()}
    _probe_edges()
    _probe_metadata()
    _probe_hooks()
    _probe_release()
    _probe_saved_variables()
    return functions


def _leaf(*shape: int, dtype: torch.dtype = torch.float32) -> Any:
    return torch.ones(shape, dtype=dtype, device="cpu", requires_grad=True)


def _holder_of(subject: str, base: int, matches: Callable[[int], object]) -> int:
    """Return where a node has a pointer to something that matches."""
    offsets = range(WORD, _MAX_NODE_BYTES, WORD)
    return first(subject, offsets, lambda at: is_readable(word_at(base + at)) and matches(word_at(base + at)))


def _probe_edges() -> None:
    parts = _leaf(6).unbind()
    product = parts[5] * parts[3]
    node, source = product.grad_fn, parts[0].grad_fn
    base, target = address_of(node), address_of(source)
    expect(is_readable(base), "a node's address")
    node._set_sequence_nr(0x5EED5EED)
    edges = _holder_of("a node's edges", base, lambda at: word_at(at) == target)
    Node.place(sequence_nr=offset_of("a node's number", 0x5EED5EED, base, edges), first_edge=edges)
    Node.place(edges_end=edges + WORD)
    start = Node(base).first_edge
    size = (Node(base).edges_end - start) // 2
    expect(size in (2 * WORD, 3 * WORD), "the size of an edge")
    Edge.place(input_nr=size - WORD)
    FACTS.edge_size = size
    expect([Edge(at).input_nr for at in (start, start + size)] == [5, 3], "an edge's input")
    record = TensorImpl(product._cdata).autograd
    AutogradMeta.place(grad_fn=offset_of("a tensor's node", base, record, _MAX_RECORD_BYTES))


def _probe_metadata() -> None:
    def has_sizes(address: int, rows: int) -> bool:
        return is_readable(sizes := word_at(address + WORD)) and (word_at(sizes), word_at(sizes + WORD)) == (rows, 13)

    node = _leaf(18, 13).split([7, 11])[0].grad_fn
    inputs = _holder_of("a node's inputs", address_of(node), lambda at: has_sizes(at, 7))
    Node.place(inputs=inputs, input_count=inputs + WORD)
    start = word_at(address_of(node) + inputs)
    size = first("an input's size", range(WORD, _MAX_METADATA_BYTES, WORD), lambda at: has_sizes(start + at, 11))
    InputMetadata.place(inline_sizes=word_at(start + WORD) - start, last_word=size - WORD)
    expect(InputMetadata.nbytes == size, "the room for an input's sizes")
    expect((Node(address_of(node)).input_count, InputMetadata(start).rank) == (2, 2), "the count of a node's inputs")

    def options(tensor: Any) -> int:
        return Node(address_of(tensor.grad_fn)).inputs[0].options & OPTIONS_MASK

    FACTS.float32, FACTS.float64 = options(_leaf(1).clone()), options(_leaf(1, dtype=torch.float64).clone())
    FACTS.double_code = DTYPE_CODES[torch.float64]
    others = options(_leaf(1).to("meta")), options(_leaf(1).to_sparse()), options(_leaf(1).half())
    expect(len({FACTS.float32, FACTS.float64, *others}) == 5, "an input's options")


def _probe_hooks() -> None:
    result = _leaf(1).clone()
    node, offsets = result.grad_fn, range(Node.fields["edges_end"].offset, Node.fields["inputs"].offset, WORD)
    changes = {
        "pre_hooks": lambda: node.register_prehook(print),
        "post_hooks": lambda: node.register_hook(print),
        "tensor_hooks": lambda: result.register_hook(print),
        "retaining_hooks": result.retain_grad,
    }
    for name, change in changes.items():
        Node.place(**{name: offset_set_by(f"a node's {name}", change, address_of(node), offsets)})

    leaf = _leaf(1)
    record, offsets = TensorImpl(leaf._cdata).autograd, range(0, _MAX_RECORD_BYTES, WORD)
    changes = {
        "hooks": lambda: leaf.register_hook(print),
        "post_accumulate_hooks": lambda: leaf.register_post_accumulate_grad_hook(print),
    }
    for name, change in changes.items():
        AutogradMeta.place(**{name: offset_set_by(f"a leaf's {name}", change, record, offsets)})


def _probe_saved_variables() -> None:
    factor = torch.ones(1, device="cpu")
    for _ in range(5):
        factor.zero_()
    kept, freed, hooked = ((_leaf(1) * factor).grad_fn for _ in range(3))
    release = Node(address_of(freed)).virtual_functions[FACTS.release_variables]
    ctypes.PYFUNCTYPE(None, ctypes.c_int64)(release)(address_of(freed))
    hooked._raw_saved_other.register_hooks(torch.clone, torch.clone)

    needed, *gone = (saved_address(each, "_raw_saved_other") for each in (kept, freed, hooked))
    needless = saved_address(kept, "_raw_saved_self")
    expect(0 < needed - address_of(kept) < 2 * _MAX_NODE_BYTES and word_at(needed) == factor._cdata, "a saved tensor")
    FACTS.undefined = word_at(needless)
    expect(all(word_at(each) == FACTS.undefined for each in gone), "a saved tensor that is gone")
    offsets = range(WORD, _MAX_SAVED_BYTES, 4)
    version = first("a saved tensor's version", offsets, lambda at: word_at(needed + at) & 0xFFFFFFFF == 5)
    flag = first(
        "whether a tensor was saved",
        range(version, _MAX_SAVED_BYTES),
        lambda at: [byte_at(each + at) for each in (needless, needed, *gone)] == [1, 0, 0, 0],
    )
    SavedVariable.place(version=version, was_not_needed=flag)


def _probe_release() -> None:
    written = _leaf(2).clone()
    written[0] = 1
    known = symbol_address("torch_cpu", "_ZN5torch8autograd10CopySlices17release_variablesEv")
    table = Node(address_of(written.grad_fn)).virtual_functions
    FACTS.release_variables = first("a node's release", range(_MAX_VIRTUAL_FUNCTIONS), lambda at: table[at] == known)
