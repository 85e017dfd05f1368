"""Finds the blocks of a program's source that are torch's overhead, and that one edit could speed up."""

import ast
import collections
import enum
import functools
import linecache
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from smallops.profiling.samples import BACKWARD, OWN_CODE, TOP_LEVEL, WAITING, Costs, Kind, Line, seconds_of

_LOOPS = (ast.For, ast.While)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
_OBSTACLES = {"print", "open", "input", "random", "time"}  # the commonest names of what no replay could do
_NOTICEABLE = 0.05  # of a statement's time, or of a function's


class Shape(enum.Enum):
    FUNCTION = enum.auto()  # a whole function, which `fuse` could take
    STATEMENTS = enum.auto()  # some statements, which it could take too
    LOOP = enum.auto()  # a loop over results that need grad, from before it


class Block(NamedTuple):
    shape: Shape
    line: Line
    last_line: int
    costs: Costs
    depth: int  # how many of the program's own calls lead to it


def of_program(costs: Costs) -> Iterator[Block]:
    scopes: dict[tuple[str, str], list[_Scope]] = collections.defaultdict(list)
    for file in sorted({line.file for activity in costs for line in activity.lines}):
        for syntax in ast.walk(_syntax_of(file)):
            if isinstance(syntax, ast.Module | ast.FunctionDef) and syntax.body:
                scope = _Scope(file, syntax, costs, scopes)
                scopes[file, scope.name] += [scope] * bool(scope.costs)
    for alike in list(scopes.values()):
        for scope in alike:
            yield from scope.blocks()


@functools.cache
def _syntax_of(file: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # it has been edited since, or is for another release of Python
        return ast.Module([], [])


class _Scope:
    """A function or a module, with the time under each of its lines."""

    def __init__(
        self,
        file: str,
        syntax: ast.Module | ast.FunctionDef,
        costs: Costs,
        scopes: dict[tuple[str, str], list["_Scope"]],
    ) -> None:
        """`scopes` has all the program's scopes by file and name. The caller fills it before asking for blocks."""
        self.name = getattr(syntax, "name", TOP_LEVEL)
        self._file = file
        self._syntax = syntax
        self._scopes = scopes
        self._depth = 0
        self._is_fusable: bool | None = None
        self._by_line = collections.defaultdict[int, Costs](dict)
        for activity, cost in costs.items():
            for depth, line in enumerate(activity.lines):
                if (line.file, line.function) == (file, self.name):
                    self._by_line[line.number][activity] = cost
                    self._depth = depth
        self.costs = self._under(syntax.body)

    def blocks(self) -> Iterator[Block]:
        syntax = self._syntax
        if any("fuse" in ast.unparse(each) for each in getattr(syntax, "decorator_list", ())):
            return
        if isinstance(syntax, ast.FunctionDef) and self.is_fusable():
            yield from self._block(Shape.FUNCTION, [syntax])
        else:
            yield from self._blocks_in(syntax.body, is_repeated=self.name != TOP_LEVEL)

    def is_fusable(self) -> bool:
        if self._is_fusable is None:
            self._is_fusable = True  # in case it calls itself
            self._is_fusable = all(map(self._can_be_fused, self._syntax.body))
        return self._is_fusable

    def _blocks_in(self, body: list[ast.stmt], is_repeated: bool) -> Iterator[Block]:
        """Yield the longest series of statements that `fuse` could take, and the loops to be batched."""
        series: list[ast.stmt] = []
        for statement in body:
            if is_repeated and self._can_be_fused(statement):
                series.append(statement)
                continue
            yield from self._block(Shape.STATEMENTS, self._trimmed(series))
            series = []
            if self._is_over_results(statement):
                yield from self._block(Shape.LOOP, [statement])
            elif not isinstance(statement, _DEFINITIONS):
                for name in ("body", "orelse"):
                    yield from self._blocks_in(
                        getattr(statement, name, []), is_repeated or isinstance(statement, _LOOPS)
                    )
        yield from self._block(Shape.STATEMENTS, self._trimmed(series))

    def _block(self, shape: Shape, statements: Sequence[ast.stmt]) -> Iterator[Block]:
        costs = self._under(statements) if statements else {}
        if shape is Shape.LOOP:  # the backward pass shrinks with it
            costs |= {each: cost for each, cost in self.costs.items() if each.name == BACKWARD}
        has_a_pass = any(each.name == BACKWARD for each in costs)
        has_outer_graph = has_a_pass and not any(each.is_in_a_module for each in costs)
        native = seconds_of({each: cost for each, cost in costs.items() if each.kind is Kind.NATIVE})
        is_one_call = shape is Shape.STATEMENTS and len(statements) == 1 and not has_a_pass
        is_fast_already = is_one_call and native > seconds_of(costs) / 3
        is_torchs_work = any(each.kind is not Kind.OTHER for each in costs)
        if is_torchs_work and (shape is Shape.LOOP or not (has_outer_graph or is_fast_already)):
            line = Line(self._file, statements[0].lineno, self.name)
            yield Block(shape, line, statements[-1].end_lineno or 0, costs, self._depth)

    def _can_be_fused(self, statement: ast.stmt) -> bool:
        """Return whether a statement is torch's work, as far as can be told, and makes at most one training step."""
        parts = list(ast.walk(statement))
        if isinstance(statement, _DEFINITIONS) or _OBSTACLES & _names_in(statement):
            return False
        if any(
            isinstance(each, _LOOPS) and ("backward" in _names_in(each) or self._is_over_results(each))
            for each in parts
        ):
            return False
        costs = self._under([statement])
        total = seconds_of(costs)
        other = {each: cost for each, cost in costs.items() if each.kind is Kind.OTHER and each.name != WAITING}
        in_libraries = {each: cost for each, cost in other.items() if each.name not in (OWN_CODE, "numpy")}
        # A replay spares a line's own Python too, unless that is the line's work.
        is_mostly_python = seconds_of(other) > total / 2 and total > _NOTICEABLE * seconds_of(self.costs)
        callees = {(line.file, line.function) for each in costs for line in each.lines[self._depth + 1 :]}
        are_fusable = all(scope.is_fusable() for each in callees for scope in self._scopes.get(each, ()))
        return are_fusable and seconds_of(in_libraries) <= _NOTICEABLE * total and not is_mostly_python

    def _is_over_results(self, statement: ast.stmt) -> bool:
        """Return whether a statement is a loop over a list, which works on tensors with grad but calls no module."""
        if not isinstance(statement, ast.For) or "range" in _names_in(statement.iter):
            return False
        costs = self._under([statement])
        has_grad = any(each.cause == "NEEDS_GRAD" for each in costs)
        return has_grad and not any(each.is_in_a_module for each in costs)

    def _trimmed(self, series: list[ast.stmt]) -> list[ast.stmt]:
        """Return some statements without those at either end that call no torch."""
        in_torch = [
            at for at, each in enumerate(series) if any(it.kind is not Kind.OTHER for it in self._under([each]))
        ]
        return series[in_torch[0] : in_torch[-1] + 1] if in_torch else []

    def _under(self, statements: Sequence[ast.stmt]) -> Costs:
        numbers = range(statements[0].lineno, (statements[-1].end_lineno or 0) + 1)
        return {activity: cost for number in numbers for activity, cost in self._by_line.get(number, {}).items()}


def _names_in(syntax: ast.AST) -> set[str]:
    return {getattr(each, "attr", None) or getattr(each, "id", "") for each in ast.walk(syntax)}
