"""What bytecode tells of a function: which names it uses, and where it catches errors."""

import dis
import functools
import inspect
import re
import types
from typing import Any, NamedTuple

Place = tuple[str, int]  # a file and a line
_INTROSPECTION = {"vars", "__dict__", "__getattribute__", "getmembers", "attrgetter", "asdict", "astuple"}
_LETTERS = {"LOAD_ATTR": ".", "LOAD_CONST": "c", "PUSH_NULL": "", "PRECALL": "(", "CALL": "("}
_NAMING_TYPES = ("LOAD", "BUILD", "COPY", "SWAP", "EXTENDED_ARG")  # the instructions of `except (A, b.C)`


class Mentions(NamedTuple):
    variables: set[str]  # the globals and builtins
    imports: set[str]
    places: dict[str, Place]  # of every variable, attribute and string
    stores: dict[str, Place]  # of those that it assigns or deletes
    introspects: bool  # whether it may read attributes that it does not name


@functools.lru_cache(maxsize=1024)
def mentions(code: types.CodeType) -> Mentions:
    """Return what code mentions, its inner functions included."""
    variables, imports, places, stores, introspects = Mentions(set(), set(), {}, {}, False)
    instructions = list(dis.get_instructions(code))
    for at, instruction in enumerate(instructions):
        name, operation = instruction.argval, instruction.opname
        if isinstance(name, types.CodeType):
            inner = mentions(name)
            variables, imports = variables | inner.variables, imports | inner.imports
            places, stores = inner.places | places, inner.stores | stores
            introspects |= inner.introspects
        elif isinstance(name, str) and "FAST" not in operation:
            place = code.co_filename, (instruction.positions and instruction.positions.lineno) or code.co_firstlineno
            places.setdefault(name, place)
            introspects |= name in _INTROSPECTION
            introspects |= name == "getattr" and not _spells_its_name(instructions[at + 1 :])
            if operation == "IMPORT_NAME":
                imports.add(name)
            elif operation.endswith(("_GLOBAL", "_NAME")):
                variables.add(name)
            if operation.startswith(("STORE", "DELETE")):
                stores[name] = place
    return Mentions(variables, imports, places, stores, introspects)


def _spells_its_name(following: list[dis.Instruction]) -> bool:
    """Return whether these are the instructions of `(a.b, "name")`, perhaps with a simple default, and the call."""
    letters = (_LETTERS.get(each.opname, "v" if each.opname.startswith("LOAD") else "?") for each in following[:12])
    return bool(re.match(r"v\.*c[cv]?\(", "".join(letters)))


@functools.lru_cache(maxsize=1024)
def mentioned_by_methods(kind: type) -> set[str]:
    """Return the names that a class's own methods and properties mention."""
    members = (each.fget if isinstance(each, property) else each for each in vars(kind).values())
    members = (inspect.unwrap(each) for each in members if isinstance(each, types.FunctionType))
    return {name for each in members if isinstance(each, types.FunctionType) for name in mentions(each.__code__).places}


def modules_named(name: str, package: str) -> set[str]:
    """Return the modules that an import within a package may mean, whether it is absolute or relative."""
    parts = package.split(".")
    relative = {".".join([*parts[:depth], name]).strip(".") for depth in range(len(parts) + 1)}
    return {name.partition(".")[0], *relative} - {""}


@functools.lru_cache(maxsize=4096)
def is_within_try(code: types.CodeType, offset: int) -> bool:
    """Return whether an `except` clause covers an instruction. `with` and `finally` do not count."""
    bytecode: Any = dis.Bytecode(code)
    while handlers := [entry.target for entry in bytecode.exception_entries if entry.start <= offset < entry.end]:
        offset = handlers[0]
        first, *rest = (each.opname for each in bytecode if each.offset >= offset)
        after_types = next((name for name in rest if not name.startswith(_NAMING_TYPES)), "")
        if first == "PUSH_EXC_INFO" and (rest[0] == "POP_TOP" or after_types.endswith("_MATCH")):
            return True
    return False
