"""torch's objects and functions, as native code sees them. `probe` finds the offsets."""

from typing import Annotated

from smallops.compiler.primitives import external
from smallops.compiler.structs import Inline, Int32, Object, Pointer, Struct, UInt8, UInt16, UInt32

MAX_IMPL_BYTES, MAX_STORAGE_BYTES, MAX_META_BYTES = 208, 128, 384  # how much of each struct is searched or copied
MAX_RANK = 5  # torch keeps the sizes and strides of up to this many dimensions in the tensor
CPU = 0  # a device type


class StorageImpl(Struct):
    data: int
    capacity: int  # in bytes
    guarded: bool  # torch must be asked for the address: the memory is copy-on-write, for one
    python_object: Object


class VersionCounter(Struct):
    references: int  # strong and weak counts together
    version: UInt32


class TensorImpl(Struct):
    storage: StorageImpl
    autograd: int  # the address of its `AutogradMeta`, or null
    counter: VersionCounter  # null in an inference tensor
    rank: int
    sizes: Annotated[Pointer[int], Inline(MAX_RANK)]
    strides: Annotated[Pointer[int], Inline(MAX_RANK)]
    offset: int
    numel: int
    dtype: UInt16
    flags: UInt8
    keys: int


class PyTensor(Struct):
    impl: TensorImpl
    attributes: Object  # its `__dict__`, once it has one
    inline_attributes: UInt8  # how many attributes it stores without a `__dict__`, from Python 3.14 on
    weak_references: Object


class ThreadState(Struct):
    """libc10's thread-local data, at offsets from its `AutogradState`."""

    modes: UInt8  # bits for grad mode and inference mode
    included_keys: int
    excluded_keys: int


thread_state = external("thread_state", ThreadState)
function_mode_enabled = external("function_mode_enabled", bool)
warns_always = external("warns_always", bool)
default_dtype = external("default_dtype", UInt8)
default_key = external("default_key", UInt16)  # `set_default_tensor_type` can make it CUDA's
thread_count = external("thread_count", Int32)
requires_grad = external("requires_grad", bool)
empty_strided = external("empty_strided", Int32)  # returns non-zero on failure, and never throws
delete_handle = external("delete_handle")
wrap_handle = external("wrap_handle", Object)

# Each function's library, and its symbols, best first. Those that start with `?` are for Windows.
SYMBOLS = {
    thread_state: ("c10", "_ZN3c1013AutogradState13get_tls_stateEv", "?get_tls_state@AutogradState@c10@@SAAEAU12@XZ"),
    function_mode_enabled: (
        "torch_cpu",
        "_ZN2at4impl27torch_function_mode_enabledEv",
        "?torch_function_mode_enabled@impl@at@@YA_NXZ",
    ),
    warns_always: ("c10", "_ZN3c1012WarningUtils14get_warnAlwaysEv", "?get_warnAlways@WarningUtils@c10@@YA_NXZ"),
    default_dtype: (
        "c10",
        "_ZN3c1031get_default_dtype_as_scalartypeEv",
        "?get_default_dtype_as_scalartype@c10@@YA?AW4ScalarType@1@XZ",
    ),
    default_key: (
        "torch_python",
        "_ZN5torch7tensors24get_default_dispatch_keyEv",
        "?get_default_dispatch_key@tensors@torch@@YA?AW4DispatchKey@c10@@XZ",
    ),
    thread_count: ("torch_cpu", "_ZN2at15get_num_threadsEv", "?get_num_threads@at@@YAHXZ"),
    requires_grad: ("c10", "_ZNK3c1010TensorImpl13requires_gradEv", "?requires_grad@TensorImpl@c10@@QEBA_NXZ"),
    empty_strided: ("torch_cpu", "aoti_torch_empty_strided"),
    delete_handle: ("torch_cpu", "aoti_torch_delete_tensor_object"),
    wrap_handle: (
        "torch_python",
        "_Z16THPVariable_WrapON2at10TensorBaseE",
        "_Z16THPVariable_WrapRKN2at10TensorBaseE",
        "?THPVariable_Wrap@@YAPEAU_object@@$$QEAVTensorBase@at@@@Z",
        "?THPVariable_Wrap@@YAPEAU_object@@AEBVTensorBase@at@@@Z",
    ),
}
