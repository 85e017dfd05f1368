"""Finds the guards in a source file, and rewrites it without one, or so that each tells when it is reached.

A guard is a condition on which smallops refuses a call, a recording, a shortcut or a pooled result, or a statement
that has a plan check something.
"""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

_REFUSAL = re.compile(
    r"return (tags\.[A-Z_]+|OVERLAP|STALE|DECLINED|False|NotImplemented|(original|super\(kind, self\).__call__)\(.*)$"
    r"|return (HOOKED|ALIASED|PARTIAL|UNUSUAL|TOO_LARGE|UNKNOWN_NODE|_none\(\)|_REFUSALS.*|_WATCHED|_DEBUGGED)$"
    r"|raise Un(recordable|supported)Error|[\w.]+\.give_up\("
)
_CHECK = re.compile(
    r"guards(\.append\(| \+= )|(self\._?|calls\.)?state\.(contents|entry|field|length|special_methods?|result\w*)\("
    r"|state\.slots\.guard_\w+\("
    r"|[\w.]*tape\.(pin|pin_type|pin_lent)\("
    r"|(require|check_cast|alike|loop\.check)\("
    r"|checks\.(state|floats|no_nan|in_range|positive)\("
)
# These two pass an exception on. The entry returns null for either status, so no test could tell.
_STATUS = re.compile(r"return DONE if (?!(outcome\.result|report) else FAILED)")
_NEVER, _ALWAYS = (ast.And(), ast.Constant(False)), (ast.Or(), ast.Constant(True))


class Removal(NamedTuple):
    line: int  # of the statement that refuses or checks
    text: str
    source: str  # without the guard


def removals(source: str) -> Iterator[Removal]:
    tree = ast.parse(source)
    for node in list(ast.walk(tree)):
        if _is_a_refusal(node):
            test = node.test
            for part, node.test in _weakened(test, refuses_if=True):
                yield Removal(node.body[0].lineno, ast.unparse(part), ast.unparse(tree))
            node.test = test
        elif isinstance(node, ast.Return) and _STATUS.match(ast.unparse(node)):
            value, node.value = node.value, ast.Name("DONE")
            yield Removal(node.lineno, ast.unparse(value), ast.unparse(tree))
            node.value = value
        elif _is_a_check(node):
            text, value, node.value = ast.unparse(node), node.value, ast.List([])
            yield Removal(node.lineno, text, ast.unparse(tree))
            node.value = value


def telling(source: str, name: str) -> tuple[str, set[int]]:
    """Return source that calls `reached` at each guard outside compiled code, and the lines of those."""
    tree, lines = ast.parse(source), set[int]()
    for function in (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef) and not _is_compiled(each)):
        for node in ast.walk(function):
            statement = node.body[0] if _is_a_refusal(node) else node if _is_a_check(node) else None
            if statement is None or statement.lineno in lines:
                continue
            lines.add(statement.lineno)
            call = ast.parse(f"__import__('tools.reached').reached.reached({name!r}, {statement.lineno})", mode="eval")
            field = "exc" if isinstance(statement, ast.Raise) else "value"
            setattr(statement, field, ast.BoolOp(ast.Or(), [call.body, getattr(statement, field)]))
    return ast.unparse(tree), lines


def _is_a_refusal(node: ast.AST) -> TypeGuard[ast.If]:
    return isinstance(node, ast.If) and bool(_REFUSAL.match(ast.unparse(node.body[0])))


def _is_a_check(node: ast.AST) -> TypeGuard[ast.Expr | ast.AugAssign]:
    return isinstance(node, ast.Expr | ast.AugAssign) and bool(_CHECK.match(ast.unparse(node)))


def _is_compiled(function: ast.FunctionDef) -> bool:
    return any(ast.unparse(each) == "compiled" for each in function.decorator_list)


def _weakened(test: ast.expr, refuses_if: bool) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yield each part of a condition that is enough to refuse, and the condition in which it no longer is."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        for part, changed in _weakened(test.operand, not refuses_if):
            yield part, ast.UnaryOp(ast.Not(), changed)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or if refuses_if else ast.And):
        for value in test.values:
            for part, changed in _weakened(value, refuses_if):
                yield part, ast.BoolOp(test.op, [changed if each is value else each for each in test.values])
    else:
        operator, constant = _NEVER if refuses_if else _ALWAYS
        yield test, ast.BoolOp(operator, [test, constant])  # it may have effects that others need
