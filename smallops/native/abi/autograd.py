"""The structs and functions of autograd's graph, as native code sees them. `autograd_probe` finds the offsets.

An *owner* is the address of a smart pointer to a node. torch's functions take that rather than the node's address.
"""

import sys
from typing import Annotated

from smallops.compiler.primitives import compiled, external
from smallops.compiler.structs import Inline, Object, Pointer, Struct, UInt8, UInt32
from smallops.native.abi.libtorch import PyTensor, TensorImpl

OPTIONS_MASK = (1 << 40) - 1  # the bytes of `TensorOptions` that hold the device, the dtype and the layout
HOOK_CLASSES = 4


class Vector(Struct):
    """A `std::vector`, as three addresses."""

    begin: int
    end: int
    capacity_end: int


class BitVector(Struct):
    """A `std::vector<bool>`, as libstdc++ has it."""

    begin: int
    begin_bit: UInt32
    end: int
    end_bit: UInt32
    capacity_end: int


class InputMetadata(Struct):
    """The form of a gradient that a node takes."""

    options: int
    sizes: Pointer[int]
    rank: UInt32
    inline_sizes: Annotated[Pointer[int], Inline(1)]  # where `sizes` points, unless the tensor is unusual
    last_word: int  # never read: its offset gives the struct its size


class Node(Struct):
    virtual_functions: Pointer[int]
    sequence_nr: int  # of the nodes that are ready, the engine runs the one with the highest
    topological_nr: int  # the node's depth, which is above that of every node it leads to
    edges: Annotated[Pointer[Vector], Inline(1)]
    inputs: Pointer[InputMetadata]
    input_memory: int  # the same field as `inputs`, typed so that it can be assigned
    input_count: UInt32
    input_capacity: UInt32
    pre_hooks: Annotated[Pointer[Vector], Inline(1)]
    post_hooks: Annotated[Pointer[Vector], Inline(1)]
    tensor_hooks: Annotated[Pointer[Vector], Inline(1)]
    retaining_hooks: int  # the hooks of `retain_grad`; null while there are none


class AccumulateGrad(Struct):
    """The node of a leaf."""

    leaf: TensorImpl


class CopySlices(Struct):
    """The node of an op that wrote to a view."""

    wrapped: Annotated[Pointer[int], Inline(1)]  # a smart pointer to the op's own node; null once freed


class Edge(Struct):
    node: Node  # a smart pointer, so the edge's address serves as an owner
    input_nr: UInt32


class NodeHook(Struct):
    virtual_functions: int
    functions: Object  # a dict, if the hook is of one of `AutogradFacts.hook_classes`


class SavedVariable(Struct):
    impl: TensorImpl  # the undefined tensor if it was not needed, has been freed, or was given to a hook
    version: UInt32
    was_not_needed: UInt8
    is_original: UInt8  # whether `impl` is the tensor itself, with its own history, and not an alias
    was_leaf: UInt8


class AutogradMeta(Struct):
    """A tensor's autograd state, which `TensorImpl.autograd` points to."""

    virtual_functions: int
    grad: TensorImpl
    grad_fn: Annotated[Pointer[int], Inline(1)]
    accumulator: Annotated[Pointer[int], Inline(1)]  # a weak pointer to a leaf's node
    hooks: Annotated[Pointer[Vector], Inline(1)]
    post_accumulate_hook: NodeHook
    output_nr: UInt32


@compiled
def meta_of(tensor: Object) -> AutogradMeta:
    """Return a tensor's autograd state, or null if it has none."""
    return AutogradMeta(PyTensor(tensor).impl.autograd)


class Counts(Struct):
    """The reference counts that the last word of a smart pointer points to."""

    virtual_functions: int
    strong: UInt32


class PyFunction(Struct):
    """The Python object of a node that is written in Python."""

    materializes_grads: UInt8
    saved: Annotated[Pointer[Vector], Inline(1)]
    is_tensor_input: Annotated[Pointer[BitVector], Inline(1)]
    is_freed: UInt8
    owner: Annotated[Pointer[int], Inline(1)]  # the last of torch's fields
    region: Object  # only a fused node has this


class AutogradFacts(Struct):
    """What the probe has found out about this release of torch, and the objects that native code needs."""

    float32: int  # the `InputMetadata.options` of a float32 tensor on the CPU
    float64: int
    double_code: int  # torch's number for float64
    pointer_words: int  # in a smart pointer to a node
    edge_size: int  # in bytes, like the next two
    saved_size: int
    metadata_size: int
    undefined: int  # the address of the undefined tensor
    release_variables: int  # that method's index among a node's virtual functions
    plain_meta: int  # the virtual functions of the `AutogradMeta` of a tensor that is no view
    hook_classes: Annotated[Pointer[int], Inline(HOOK_CLASSES)]  # the virtual functions of the hooks that call Python
    can_make_nodes: int  # whether native code can make a `PyFunction` as torch would
    carrier: Object  # a spare tensor, through which torch copies and drops edges
    fused_class: Object
    grad_fn_name: Object
    base_name: Object
    variable_name: Object


FACTS = AutogradFacts.singleton()
IS_MSVC = sys.platform == "win32"  # whether torch follows Microsoft's C++ ABI

# A tensor is passed as the address of a pointer to its `TensorImpl`.
wrap_node = external("wrap_node", Object)
wrap_tensor = external("wrap_tensor", Object)
gradient_edge = external("gradient_edge", returns_in_place=True)
set_gradient_edge = external("set_gradient_edge")  # it leaves the edge null
tensor_data = external("tensor_data", returns_in_place=True)  # an alias that shares the version counter
variable_data = external("variable_data", returns_in_place=True)  # an alias with a counter of its own
construct_saved_variable = external("construct_saved_variable")
construct_input_metadata = external("construct_input_metadata")
next_sequence_nr = external("next_sequence_nr", int)
operator_new = external("operator_new", int)
c_malloc = external("c_malloc", int)

SYMBOLS = {
    wrap_node: (
        "torch_python",
        "_ZN5torch8autograd18functionToPyObjectERKN3c1013intrusive_ptrINS0_4NodeENS1_6detail34"
        "intrusive_target_default_null_typeIS3_EEEE",
        "_ZN5torch8autograd18functionToPyObjectERKSt10shared_ptrINS0_4NodeEE",
        "?functionToPyObject@autograd@torch@@YAPEAU_object@@AEBV?$intrusive_ptr@UNode@autograd@torch@@"
        "U?$intrusive_target_default_null_type@UNode@autograd@torch@@@detail@c10@@@c10@@@Z",
    ),
    wrap_tensor: (
        "torch_python",
        "_Z16THPVariable_WrapRKN2at10TensorBaseE",
        "?THPVariable_Wrap@@YAPEAU_object@@AEBVTensorBase@at@@@Z",
    ),
    gradient_edge: (
        "torch_cpu",
        "_ZN5torch8autograd4impl13gradient_edgeERKN2at6TensorE",
        "?gradient_edge@impl@autograd@torch@@YA?AUEdge@23@AEBVTensor@at@@@Z",
    ),
    set_gradient_edge: (
        "torch_cpu",
        "_ZN5torch8autograd4impl17set_gradient_edgeERKN2at6TensorENS0_4EdgeE",
        "?set_gradient_edge@impl@autograd@torch@@YAXAEBVTensor@at@@UEdge@23@@Z",
    ),
    tensor_data: ("torch_cpu", "_ZNK2at10TensorBase11tensor_dataEv", "?tensor_data@TensorBase@at@@QEBA?AV12@XZ"),
    variable_data: ("torch_cpu", "_ZNK2at10TensorBase13variable_dataEv", "?variable_data@TensorBase@at@@QEBA?AV12@XZ"),
    construct_saved_variable: (
        "torch_cpu",
        "_ZN5torch8autograd13SavedVariableC1ERKN2at6TensorEbb",
        "??0SavedVariable@autograd@torch@@QEAA@AEBVTensor@at@@_N1@Z",
    ),
    construct_input_metadata: (
        "torch_cpu",
        "_ZN5torch8autograd13InputMetadataC1ERKN2at6TensorE",
        "??0InputMetadata@autograd@torch@@QEAA@AEBVTensor@at@@@Z",
    ),
    next_sequence_nr: (
        "torch_cpu",
        "_ZN2at15sequence_number17get_and_incrementEv",
        "?get_and_increment@sequence_number@at@@YA_KXZ",
    ),
    # Microsoft's `new` is `malloc`, and no library exports it.
    operator_new: ("ucrtbase", "malloc") if IS_MSVC else ("torch_cpu", "_Znwm"),
    c_malloc: ("ucrtbase" if IS_MSVC else "torch_cpu", "malloc"),
}
