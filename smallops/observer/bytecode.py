"""Works out from a code object's bytecode where each instruction's operands lie in the frame."""

import dis
import inspect
import sys
import types
from typing import Any, NamedTuple

HAS_PRECALL = "PRECALL" in dis.opmap  # if so, it precedes each `CALL` and is where the operands are read
SUBSCRIPT = 26  # as an argument of `BINARY_OP`
UNARY_POSITIVE = 5  # as an argument of `CALL_INTRINSIC_1`

_NO_FALL_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_JUMPS = frozenset(dis.hasjrel)
_GENERATORS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Instruction(NamedTuple):
    """An instruction, and where its operands are.

    Attributes:
        argument: Its argument as `dis` resolves it, such as a name. `number` is the raw one.
        top: The index of the frame's first slot above the stack, before the instruction runs.
        keywords: The names of a call's last arguments, in the releases that keep them off the stack.
    """

    name: str
    argument: Any
    number: int
    top: int
    keywords: tuple[str, ...]


def instructions(code: types.CodeType) -> dict[int, Instruction]:
    """Return the instructions that can run, by offset. One with an `EXTENDED_ARG` has the offset of that prefix."""
    listed = list(dis.get_instructions(code))
    depths = stack_depths(code, listed)
    first_slot = len(variable_names(code))
    found: dict[int, Instruction] = {}
    prefix = None
    keywords = ()
    for each in listed:
        if each.offset not in depths:
            continue
        if each.opname == "EXTENDED_ARG":
            prefix = each.offset if prefix is None else prefix
            continue
        top = first_slot + depths[each.offset]
        offset = each.offset if prefix is None else prefix
        prefix = None
        found[offset] = Instruction(each.opname, each.argval, each.arg or 0, top, keywords)
        keywords = code.co_consts[each.arg or 0] if each.opname == "KW_NAMES" else ()
    return found


def stack_depths(code: types.CodeType, listed: list[dis.Instruction]) -> dict[int, int]:
    """Return the depth of the stack before each instruction. The compiler makes it the same on every path."""
    indices = {each.offset: index for index, each in enumerate(listed)}
    first_value_sent = bool(code.co_flags & _GENERATORS) and sys.version_info < (3, 13)
    bytecode: Any = dis.Bytecode(code)
    pending = [(entry.target, entry.depth + entry.lasti + 1) for entry in bytecode.exception_entries]
    pending.append((0, int(first_value_sent)))
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        for index in range(indices[offset], len(listed)):
            each = listed[index]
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
