"""What a compiled function can do, going by the C functions that its machine code reaches."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_DEFINITION = re.compile(r'^define [^@]*@("[^"]+"|[\w.$-]+)\(.*?^}', re.MULTILINE | re.DOTALL)
_GLOBAL = re.compile(r'^@("[^"]+"|[\w.$-]+) = (.*)$', re.MULTILINE)
_NAME = re.compile(r'@("[^"]+"|[\w.$-]+)')

RECURSION = ".numba.unresolved$"  # begins the name of a function that is called recursively, and linked late

_GENERATORS = ("numba_get_np_random_state", "numba_get_py_random_state")  # in the order of their bits in a mask
_NUMERIC = "rnd_|get_[a-z]+_random_state|poisson|dict_|list_|attempt_|c?pow|l?gamma|erf|ldexp|frexp|exp|log|signbit"
_WITHOUT_PYTHON = re.compile(rf"llvm\..*|[a-z][a-z0-9]*|__\w+|NRT_(?!adapt|.*pyobject)\w+|numba_({_NUMERIC})\w*")
# These need the GIL, but run no Python code and keep no array.
_HARMLESS = re.compile(
    r"numba_gil_\w+|numba_gettyperecord|numba_get_PyUnicode_\w+|_Py_HashSecret|Py_(IncRef|DecRef|FatalError)"
    r"|PyErr_SetString|PyExc_\w+|PyUnicode_FromKindAndData|PyObject_Hash|Py(Long|Float)_From\w+|PyTuple_Pack"
)
_LINEAR_ALGEBRA = re.compile(r"numba_(x|ez_|raw_|fatal_error)\w*")


class Traits(NamedTuple):
    """What one overload can do.

    Attributes:
        generators: The mask of Numba's generators that it uses.
        draws, seeds: Whether it may draw from those, and whether it may seed them.
        is_closed: Whether it surely runs no Python code, keeps the GIL and hands no array to anything that outlasts it.
        needs_gil: Whether it may call a function of CPython's.
        is_pure: Whether it surely changes nothing but its arguments and the generators. `print` would be something.
    """

    generators: int
    draws: bool
    seeds: bool
    is_closed: bool
    needs_gil: bool
    is_pure: bool


def traits_of(compiled: Any, libraries: Mapping[str, Any]) -> Traits:
    """Return the traits of what Numba has just compiled. Code from the disk cache no longer has the text for this.

    `libraries` has the code of other functions by name, for those that it calls recursively.
    """
    reached = _externals(compiled.library, compiled.fndesc.llvm_func_name)
    followed = set[str]()
    while names := {each.removeprefix(RECURSION) for each in reached} & set(libraries) - followed:
        followed |= names
        reached = reached.union(*(_externals(libraries[name], name) for name in names))
    only_seeds = {name for name in reached if name.startswith(("numba_rnd_", "numba_poisson"))} == {"numba_rnd_init"}
    of_python = {name for name in reached if not _WITHOUT_PYTHON.fullmatch(name)}
    has_addresses = bool(compiled.lifted or compiled.library.has_dynamic_globals)
    return Traits(
        generators=sum(1 << bit for bit, name in enumerate(_GENERATORS) if name in reached),
        draws=not (only_seeds or reached.isdisjoint(_GENERATORS)),
        seeds="numba_rnd_init" in reached,
        is_closed=not has_addresses and all(map(_HARMLESS.fullmatch, of_python)),
        needs_gil=has_addresses or bool(of_python),
        is_pure=not has_addresses and all(_HARMLESS.fullmatch(each) or _is_numeric(each) for each in of_python),
    )


def _is_numeric(name: str) -> bool:
    return bool(_LINEAR_ALGEBRA.fullmatch(name)) or name.startswith(RECURSION)


def _externals(library: Any, function: str) -> set[str]:
    """Return the symbols that a function of a library reaches, and that the library does not define."""
    module = library.get_llvm_str()
    bodies = {each[1].strip('"'): each[0] for each in _DEFINITION.finditer(module)}
    for name, value in _GLOBAL.findall(module):
        if not value.startswith("external"):
            bodies[name.strip('"')] = "" if ' c"' in value else value  # text may have an `@` in it
    reached = {function}
    pending = [function]
    while pending:
        found = {each.strip('"') for each in _NAME.findall(bodies.get(pending.pop(), ""))} - reached
        reached |= found
        pending += found
        if any(each.startswith(RECURSION) for each in found):
            pending += bodies.keys() - reached
            reached |= bodies.keys()
    return reached - bodies.keys()
