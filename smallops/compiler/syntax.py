"""Finds the syntax tree of a native function."""

import ast
import functools
import linecache
from types import CodeType, FunctionType

from smallops.compiler.dependencies import describe_code, nested

Definition = ast.FunctionDef | ast.Lambda


def definition_of(function: FunctionType) -> Definition:
    """Return a function's syntax tree. It must compile to the function's bytecode, in case the file has been edited."""
    code = function.__code__
    source = getattr(function, "source", None) or _text(code.co_filename)
    if definition := _definitions(source).get(describe_code(code)):
        return definition
    raise OSError(f"the source of {code.co_qualname} is missing from {code.co_filename}, or has changed")


@functools.cache
def _text(filename: str) -> str:
    return "".join(linecache.getlines(filename))


@functools.cache
def _definitions(source: str) -> dict[str, Definition]:
    tree = ast.parse(source)
    by_line = dict[int, Definition]()
    for spare_line, node in enumerate(ast.walk(tree), source.count("\n") + 2):
        if isinstance(node, ast.FunctionDef):
            by_line[node.decorator_list[0].lineno if node.decorator_list else node.lineno] = node
        elif isinstance(node, ast.Lambda):  # several may share a line
            node.lineno = node.end_lineno = spare_line
            node.col_offset = 0
            by_line[spare_line] = node
    codes = nested(compile(tree, "<native>", "exec", dont_inherit=True))
    return {describe_code(each): by_line[each.co_firstlineno] for each in codes if _is_definition(each, by_line)}


def _is_definition(code: CodeType, by_line: dict[int, Definition]) -> bool:
    node = by_line.get(code.co_firstlineno)
    return node is not None and code.co_name == getattr(node, "name", "<lambda>")
