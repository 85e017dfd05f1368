"""What a code object's bytecode says of its stack and of its exception handlers."""

import dis
import enum
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

HAS_PRECALL = "PRECALL" in dis.opmap  # which then comes first, and sees the operands of each `CALL`
SUBSCRIPT = 26  # among the binary operators
UNARY_POSITIVE = 5  # among the intrinsic functions

_NO_FALL_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_JUMPS = frozenset(dis.hasjrel)
_GENERATORS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ENDS_OF_A_STATEMENT = ("POP_TOP", "STORE", "DELETE", "RERAISE", "RETURN", "POP_EXCEPT")


class Instruction(NamedTuple):
    """An instruction, and where its operands are.

    Attributes:
        argument: A name, if it has one, or else its number.
        top: The index in the frame's slots that is just above the stack, before it runs.
        keywords: The names of a call's last arguments, in the releases that keep them off the stack.
    """

    name: str
    argument: Any
    number: int
    top: int
    keywords: tuple[str, ...]


def instructions(code: types.CodeType) -> dict[int, Instruction]:
    """Return the instructions that can run, by offset. A long one is at the offset of its prefix."""
    listed = list(dis.get_instructions(code))
    depths, first_slot = stack_depths(code, listed), len(variable_names(code))
    found: dict[int, Instruction] = {}
    prefix, keywords = None, ()
    for each in (each for each in listed if each.offset in depths):
        if each.opname == "EXTENDED_ARG":
            prefix = each.offset if prefix is None else prefix
            continue
        top = first_slot + depths[each.offset]
        offset, prefix = each.offset if prefix is None else prefix, None
        found[offset] = Instruction(each.opname, each.argval, each.arg or 0, top, keywords)
        keywords = code.co_consts[each.arg or 0] if each.opname == "KW_NAMES" else ()
    return found


def stack_depths(code: types.CodeType, listed: list[dis.Instruction]) -> dict[int, int]:
    """Return the depth of the stack before each instruction. The compiler makes it the same on every path."""
    places = {each.offset: place for place, each in enumerate(listed)}
    first_value_sent = bool(code.co_flags & _GENERATORS) and sys.version_info < (3, 13)
    pending = [(entry.target, entry.depth + entry.lasti + 1) for entry in _exception_table(code)]
    pending.append((0, int(first_value_sent)))
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        for place in range(places[offset], len(listed)):
            each = listed[place]
            if each.offset in depths:
                break
            depths[each.offset] = depth
            if each.opcode in _JUMPS:
                pending.append((each.argval, depth + dis.stack_effect(each.opcode, each.arg, jump=True)))
            if each.opname.startswith(_NO_FALL_THROUGH):
                break
            depth += dis.stack_effect(each.opcode, each.arg, jump=False)
    return depths


def starred_call_operands(instruction: Instruction) -> int:
    opcode = dis.opmap[instruction.name]
    return 1 - dis.stack_effect(opcode, instruction.number if sys.version_info < (3, 14) else None)


def variable_names(code: types.CodeType) -> list[str]:
    """Return the names of the slots that lie below the stack."""
    return [*code.co_varnames, *(name for name in code.co_cellvars if name not in code.co_varnames), *code.co_freevars]


def parameter_count(code: types.CodeType) -> int:
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_argcount + code.co_kwonlyargcount + starred


class Clause(enum.Enum):
    EXCEPT = enum.auto()
    FINALLY = enum.auto()
    WITH = enum.auto()


class Handler(NamedTuple):
    """A clause that an error would reach.

    Attributes:
        top: As for an `Instruction`, once the stack has been unwound. A `with` keeps its manager just below.
        lines: Those that it runs.
        branches: Whether what it runs depends on a condition.
    """

    clause: Clause
    top: int
    lines: frozenset[int]
    branches: bool


@functools.lru_cache(maxsize=1024)
def handlers(code: types.CodeType) -> dict[int, list[Handler]]:
    """Return the clauses that cover each offset, the innermost first."""
    covering = {offset: entry for entry in _exception_table(code) for offset in range(entry.start, entry.end, 2)}
    listed = list(dis.get_instructions(code)) if covering else []

    def chain(offset: int) -> Iterator[Any]:
        while entry := covering.get(offset):
            yield entry
            offset = entry.target

    @functools.cache
    def handler(target: int, depth: int) -> Handler | None:
        first, *rest = (each.opname for each in listed if each.offset >= target)
        if first != "PUSH_EXC_INFO":  # the compiler's own, which only tidies up
            return None
        # A clause's body is what the handler of its own errors covers.
        body = [each for each in listed if covering[target].target in (entry.target for entry in chain(each.offset))]
        lines = frozenset(each.positions.lineno for each in body if each.positions and each.positions.lineno)
        decisive = next(name for name in rest if name.endswith("_MATCH") or name.startswith(_ENDS_OF_A_STATEMENT))
        clause = Clause.EXCEPT if rest[0] == "POP_TOP" or decisive.endswith("_MATCH") else Clause.FINALLY
        clause = Clause.WITH if rest[0] == "WITH_EXCEPT_START" else clause
        return Handler(clause, len(variable_names(code)) + depth, lines, any("_IF_" in each.opname for each in body))

    return {
        offset: [each for entry in chain(offset) if (each := handler(entry.target, entry.depth))] for offset in covering
    }


def _exception_table(code: types.CodeType) -> list[Any]:
    bytecode: Any = dis.Bytecode(code)
    return bytecode.exception_entries
