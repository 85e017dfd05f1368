"""The start of each of torch's objects whose owners C++ counts. Its layout is fixed, so the probe does not place it."""

from smallops.compiler.structs import Pointer, Struct

DELETE = 1  # the index of an object's deleting destructor among its virtual functions, except on Windows


class Counted(Struct):
    """An object that C++ counts the owners of, such as a storage."""

    virtual_functions: Pointer[int]
    references: int  # the strong count is its lower half, and the weak count its upper
