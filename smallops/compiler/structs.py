"""Named fields over raw memory, declared once for both Python and native code."""

import ctypes
import functools
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar, get_args, get_origin

import numpy as np

T = TypeVar("T")

WORD = 8

# A bare `int` or `float` is 64 bits wide. Narrower integers are widened when read.
Int32 = Annotated[int, np.int32]
UInt8 = Annotated[int, np.uint8]
UInt16 = Annotated[int, np.uint16]
UInt32 = Annotated[int, np.uint32]
Float32 = Annotated[float, np.float32]
Object = int  # the address of a Python object


class Pointer(Generic[T]):
    """The address of consecutive values or structs. Indexing is unchecked."""

    def __init__(self, element: "NativeType", address: int) -> None:
        self.element: Any = element
        self.address = address

    def __add__(self, count: int) -> "Pointer[T]":
        return Pointer(self.element, self.address + count * size_of(self.element))

    def __getitem__(self, index: int) -> T:
        address = (self + index).address
        if isinstance(self.element, type):
            return self.element(address)
        return _cell(self.element, address).value

    def __setitem__(self, index: int, value: T) -> None:
        _cell(self.element, (self + index).address).value = value

    def read(self, count: int) -> list[T]:
        """Return the first `count` values. Native code cannot call this."""
        return ctypes.cast(self.address, ctypes.POINTER(_ctype(self.element)))[:count]  # an array would need a class


@dataclass(frozen=True)
class PointerTo:
    """The native type of a `Pointer`."""

    element: "NativeType"


@dataclass(frozen=True)
class Inline:
    """Marks a pointer field whose elements lie in the struct itself."""

    count: int


class Trailing:
    """Marks a pointer field stored as a distance from the struct, which can then be moved."""


@dataclass(frozen=True)
class Field:
    """One field of a struct, and the descriptor through which Python reads and writes it."""

    type: "NativeType"
    offset: int
    inline: int = 0
    trailing: bool = False

    @property
    def size(self) -> int:
        if self.inline and isinstance(self.type, PointerTo):
            return self.inline * size_of(self.type.element)
        return self.type.itemsize if isinstance(self.type, np.dtype) else WORD

    def __get__(self, struct: "Struct", owner: object) -> Any:
        address = struct.address + self.offset
        value = address if self.inline else _cell(self.type, address).value
        if isinstance(self.type, PointerTo):
            return Pointer(self.type.element, struct.address + value if self.trailing else value)
        return self.type(value) if isinstance(self.type, type) else value

    def __set__(self, struct: "Struct", value: Any) -> None:
        _cell(self.type, struct.address + self.offset).value = getattr(value, "address", value)


class Struct:
    """A view of the memory at an address. A subclass's annotations are its fields, in order.

    A field annotated with a struct class holds that struct's address. The fields of CPython's
    and torch's structs are moved to their true offsets with `place`.
    """

    fields: ClassVar[dict[str, Field]]
    nbytes: ClassVar[int]

    def __init_subclass__(cls) -> None:
        cls.fields = {}
        cls.nbytes = 0
        offset = 0
        for name, annotation in inspect.get_annotations(cls).items():
            marks = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
            field = Field(
                type=cls if annotation == cls.__name__ else native_type(annotation),
                offset=0,
                inline=sum(mark.count for mark in marks if isinstance(mark, Inline)),
                trailing=Trailing in marks,
            )
            offset = round_up(offset, min(field.size, WORD))
            cls.fields[name] = replace(field, offset=offset)
            offset += field.size
        cls.place()

    def __init__(self, address: int) -> None:
        self.address = address

    def __bool__(self) -> bool:
        return self.address != 0

    @classmethod
    def place(cls, **offsets: int) -> None:
        """Move the named fields."""
        for name, field in cls.fields.items():
            cls.fields[name] = replace(field, offset=offsets.get(name, field.offset))
            setattr(cls, name, cls.fields[name])
        cls.nbytes = round_up(max(field.offset + field.size for field in cls.fields.values()), WORD)

    @classmethod
    def singleton(cls) -> Self:
        """Return the one instance, zeroed and never freed, for native code to use as a global."""
        allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
        return cls(allocate(("PyMem_RawCalloc", ctypes.pythonapi))(1, cls.nbytes))

    @classmethod
    def pack(cls, **values: Any) -> list[int]:
        """Lay out a struct whose fields are all words. A pointer field takes a list of words."""
        words = [0] * (cls.nbytes // WORD)
        for name, value in values.items():
            field = cls.fields[name]
            index = field.offset // WORD
            if field.trailing:
                words[index] = len(words) * WORD
                words += value
            elif field.inline:
                assert len(value) <= field.inline
                words[index : index + len(value)] = value
            else:
                words[index] = value
        return words


NativeType = np.dtype[Any] | type[Struct] | PointerTo


def native_type(annotation: Any) -> NativeType:
    """Return the native type that an annotation stands for."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return np.dtype(arguments[1]) if arguments[0] in (int, float) else native_type(arguments[0])
    if origin is Pointer:
        return PointerTo(native_type(arguments[0]))
    if issubclass(annotation, Struct):
        return annotation
    return np.dtype({int: np.int64, float: np.float64, bool: np.bool_}[annotation])


def size_of(element: NativeType) -> int:
    """Return the distance in bytes between the elements of an array."""
    if isinstance(element, type):
        return element.nbytes
    return element.itemsize if isinstance(element, np.dtype) else WORD


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def joined(packed: Iterable[list[int]]) -> list[int]:
    """Return packed structs as one array."""
    return [word for words in packed for word in words]


def _cell(kind: Any, address: int) -> Any:
    return _ctype(kind).from_address(address)


@functools.cache
def _ctype(kind: NativeType) -> Any:
    return np.ctypeslib.as_ctypes_type(kind) if isinstance(kind, np.dtype) else ctypes.c_int64


def keep_forever(item: object) -> int:
    """Return an object's address and never free it: finalizers can call ops until the very end."""
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(item)
    return id(item)
