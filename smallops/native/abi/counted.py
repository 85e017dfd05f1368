"""torch's reference-counted objects and their owners. These layouts are fixed, so the probe does not place them."""

from smallops.compiler.structs import Pointer, Struct
from smallops.native.abi.libtorch import TensorImpl

DELETE = 1  # the index of an object's deleting destructor among its virtual functions, except on Windows


class Counted(Struct):
    """The start of an object that C++ counts the owners of, such as a storage."""

    virtual_functions: Pointer[int]
    references: int  # the strong count is its lower half, and the weak count its upper


class TensorHandle(Struct):
    """An `at::Tensor`."""

    impl: TensorImpl
