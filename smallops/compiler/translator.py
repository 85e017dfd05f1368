"""Translates a native function's syntax tree to LLVM's IR.

Types are inferred from those of the arguments. Calls are inlined, and what is known while compiling, such as a flag in
a closure, is worked out in Python. A branch that this rules out is not translated, and so does not affect any type.
The language is a subset of Numba's, and anything that is not handled here is an error.
"""

import ast
import builtins
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from llvmlite import ir

from smallops.compiler import intrinsics, operators
from smallops.compiler.emitter import BOOL, INT, INT64, Emitter, Item, Value, as_value, common_type, ir_type
from smallops.compiler.structs import Struct
from smallops.compiler.syntax import definition_of

Variables = dict[object, Item]  # by name. A `for` loop's own state is under its node.

_SHORT = 1 << 12  # a loop whose start and step are below this would take 2**51 turns to overflow


class Edge(NamedTuple):
    """A jump to code that is yet to be emitted: the block that it leaves, and the variables at the end of that."""

    end: ir.Block
    variables: Variables


class Exits(NamedTuple):
    """The edges that a loop's `continue` and `break` statements have made so far."""

    continues: list[Edge]
    breaks: list[Edge]


class Module:
    """An LLVM module. Its functions return one word each, whatever their result's type."""

    def __init__(self) -> None:
        self.ir = ir.Module()
        self.optimizer_runs = 1
        self._out_of_line: dict[tuple[FunctionType, object], tuple[ir.Function, Any]] = {}

    def define(self, name: str, function: FunctionType, parameters: tuple[object, ...]) -> tuple[ir.Function, Any]:
        """Return a new function, and the type of its result or None."""
        defined = ir.Function(self.ir, ir.FunctionType(INT64, map(ir_type, _flat(parameters))), name)
        defined.attributes.add("nounwind")
        emit = Emitter(defined)
        given = iter(defined.args)
        arguments = _mapped(lambda kind: Value(kind, next(given)), parameters)
        result = _Call(self, emit, function).run(arguments)
        emit.builder.ret(emit.word(0 if result is None else result))
        return defined, None if result is None else as_value(result).type

    def call_out_of_line(self, emit: Emitter, function: FunctionType, arguments: tuple[Item, ...]) -> Item:
        values = _mapped(as_value, arguments)
        if (key := (function, _mapped(lambda each: each.type, values))) not in self._out_of_line:
            defined, _ = self._out_of_line[key] = self.define(self.ir.get_unique_name(function.__name__), *key)
            defined.linkage = "internal"
            defined.attributes.add("noinline")
        defined, kind = self._out_of_line[key]
        word = emit.builder.call(defined, [each.ir for each in _flat(values)])
        return None if kind is None else emit.from_word(word, kind)


class _Call:
    """Emits one call of a function, inline."""

    def __init__(self, module: Module, emit: Emitter, function: FunctionType) -> None:
        self._module = module
        self._emit = emit
        self._function = function
        self._variables: Variables = {}
        self._is_reachable = True
        self._loops: list[Exits] = []
        self._returns: list[Edge] = []

    def run(self, arguments: tuple[Item, ...]) -> Item:
        definition = definition_of(self._function)
        if hasattr(self._function, "optimized_twice"):
            self._module.optimizer_runs = 2
        names = [each.arg for each in (*definition.args.posonlyargs, *definition.args.args)]
        if rest := definition.args.vararg:
            self._variables[rest.arg] = arguments[len(names) :]
            arguments = arguments[: len(names)]
        self._variables.update(zip(names, arguments, strict=True))
        if isinstance(definition, ast.Lambda):
            return self._evaluate(definition.body)
        self._execute([*definition.body, ast.Return(None, lineno=definition.lineno)])
        ends = [edge.end for edge in self._returns]
        results = [edge.variables["return"] for edge in self._returns]
        self._meet([Edge(end, {}) for end in ends])
        return self._emit.merged(ends, results)

    # Statements

    def _execute(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if not self._is_reachable:
                return
            try:
                self._statement(statement)
            except Exception as error:
                error.add_note(f"in {self._function.__code__.co_filename}, line {statement.lineno}")
                raise

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets, value):
                item = self._evaluate(value)
                for target in targets:
                    self._assign(target, item)
            case ast.AugAssign(target, op, value):
                get, put = self._accessors(target)
                put(operators.binary(self._emit, type(op), get(), self._evaluate(value)))
            case ast.Expr(value):
                self._evaluate(value)
            case ast.If(test, body, otherwise):
                edges = []
                for incoming, statements in zip(self._fork(self._condition(test)), (body, otherwise), strict=True):
                    self._meet(incoming)
                    self._execute(statements)
                    edges += self._leave()
                self._meet(edges)
            case ast.While(test, _, []):
                self._loop(node, lambda: self._condition(test), lambda: None)
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), bounds, []), _, []):
                self._for_range(node, name, *self._items(bounds))
            case ast.Continue():
                self._loops[-1].continues.extend(self._leave())
            case ast.Break():
                self._loops[-1].breaks.extend(self._leave())
            case ast.Return(result):
                self._variables["return"] = self._evaluate(result) if result else None
                self._returns += self._leave()
            case _:
                raise TypeError(f"native code cannot have `{ast.unparse(node)}`")

    def _assign(self, target: ast.expr, item: Item) -> None:
        if isinstance(target, ast.Tuple):
            for part, each in zip(target.elts, item, strict=True):
                self._assign(part, each)
        else:
            self._accessors(target)[1](item)

    def _accessors(self, node: ast.expr) -> intrinsics.Accessors:
        """Return how to read and write a variable, a field or an element."""
        match node:
            case ast.Name(name):
                return lambda: self._look_up(name), lambda item: self._variables.update({name: item})
            case ast.Attribute(value, name):
                owner = self._evaluate(value)
                if isinstance(owner, ModuleType):
                    return lambda: self._constant(getattr(owner, name)), intrinsics.read_only
                return intrinsics.field(self._emit, owner, name)
            case ast.Subscript(value, index):
                owner = self._evaluate(value)
                position = self._evaluate(index)
                if type(owner) is tuple:
                    return lambda: owner[position], intrinsics.read_only
                return intrinsics.element(self._emit, owner, position)
        raise TypeError(f"native code cannot have `{ast.unparse(node)}`")

    # Control flow

    def _leave(self) -> list[Edge]:
        was_reachable = self._is_reachable
        self._is_reachable = False
        return [Edge(self._emit.builder.block, self._variables)] if was_reachable else []

    def _fork(self, condition: Value | bool) -> tuple[list[Edge], list[Edge]]:
        """Return the edges to follow if a condition holds, and those to follow if it does not."""
        if isinstance(condition, bool):
            return (self._leave(), []) if condition else ([], self._leave())
        then, otherwise = self._emit.branch(condition)
        return [Edge(then, self._variables)], [Edge(otherwise, dict(self._variables))]

    def _meet(self, edges: Sequence[Edge]) -> None:
        """Continue where some edges meet. A variable that one of them lacks is no longer defined."""
        self._is_reachable = bool(edges)
        ends = [edge.end for edge in edges]
        if len(edges) == 1:
            self._emit.builder.position_at_end(ends[0])
            self._variables = edges[0].variables
        elif edges:
            self._emit.join(ends)
            scopes = [edge.variables for edge in edges]
            shared = [name for name in scopes[0] if all(name in scope for scope in scopes)]
            self._variables = {name: self._emit.merged(ends, [scope[name] for scope in scopes]) for name in shared}

    def _for_range(self, node: ast.For, name: str, *bounds: Item) -> None:
        emit = self._emit
        start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        may_overflow = _may_overflow(start, step)
        start, stop = (Value(INT, emit.word(each)) for each in (start, stop))

        def is_before_stop(counter: Value) -> Item:
            return emit.choose(
                operators.compare(emit, ast.Gt, step, 0),
                lambda: operators.compare(emit, ast.Lt, counter, stop),
                lambda: operators.compare(emit, ast.Gt, counter, stop),
            )

        # The loop's state is its counter and, if adding the step may overflow, whether there is another turn.
        self._variables[node] = (start,)
        if may_overflow:
            self._variables[node] = start, emit.choose(emit.truth(step), lambda: is_before_stop(start), lambda: False)

        def goes_on() -> Item:
            return self._variables[node][1] if may_overflow else is_before_stop(self._variables[node][0])

        def begin_turn() -> None:
            counter = self._variables[name] = self._variables[node][0]
            following = Value(INT, emit.builder.add(counter.ir, emit.word(step), flags=["nsw"]))
            self._variables[node] = (following, _has_room(emit, counter, stop, step)) if may_overflow else (following,)

        self._loop(node, goes_on, begin_turn)
        del self._variables[node]

    def _loop(self, node: ast.For | ast.While, goes_on: Callable[[], Value | bool], begin: Callable[[], None]) -> None:
        emit = self._emit
        [before] = self._leave()
        stores = (each.id for each in ast.walk(node) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store)
        changing = {node, *stores}
        emit.join([before.end])
        head = emit.builder.block
        first = {name: item for name, item in before.variables.items() if name in changing}
        phis = {name: _mapped(lambda each: emit.phi(as_value(each).type), item) for name, item in first.items()}
        self._meet([Edge(head, before.variables | phis)])

        turn, done = self._fork(goes_on())
        self._loops.append(exits := Exits([], done))
        self._meet(turn)
        begin()
        self._execute(node.body)
        self._meet([*self._loops.pop().continues, *self._leave()])
        again = self._leave()
        for end, variables in (before, *again):
            for name, item in phis.items():
                for phi, each in zip(_flat(item), _flat(variables[name]), strict=True):
                    if common_type(phi, each) != phi.type:
                        raise TypeError(f"`{name}` starts a loop as {phi.type}, and cannot hold {each.type}")
                    emit.feed(phi, end, each)
        for end, _ in again:
            jump = ir.IRBuilder(end).branch(head)
            if hasattr(self._function, "scalar_loops"):
                jump.set_metadata("llvm.loop", _hints_for_a_scalar_loop(emit.module))
        self._meet(exits.breaks)

    # Expressions

    def _evaluate(self, node: ast.expr) -> Item:
        emit = self._emit
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Tuple(items):
                return self._items(items)
            case ast.BinOp(left, op, right):
                return operators.binary(emit, type(op), self._evaluate(left), self._evaluate(right))
            case ast.UnaryOp(ast.USub(), operand):
                return operators.negative(emit, self._evaluate(operand))
            case ast.UnaryOp(ast.Invert(), operand):
                return operators.inverted(emit, self._evaluate(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return operators.binary(emit, ast.BitXor, self._condition(operand), True)
            case ast.BoolOp(op, operands):
                return self._short_circuit(op, operands, self._evaluate)
            case ast.Compare(left, ops, rights):
                return self._chain(self._evaluate(left), ops, rights)
            case ast.IfExp(test, a, b):
                return emit.choose(self._condition(test), lambda: self._evaluate(a), lambda: self._evaluate(b))
            case ast.Call(callee, arguments, []):
                return self._call(self._evaluate(callee), self._items(arguments))
        return self._accessors(node)[0]()

    def _items(self, nodes: Sequence[ast.expr]) -> tuple[Item, ...]:
        items: list[Item] = []
        for each in nodes:
            items += self._evaluate(each.value) if isinstance(each, ast.Starred) else [self._evaluate(each)]
        return tuple(items)

    def _condition(self, node: ast.expr) -> Value | bool:
        """Evaluate an expression for its truth alone, so that the operands of `and` and `or` need no common type."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node.op, node.values, self._condition)
        return self._emit.truth(self._evaluate(node))

    def _short_circuit(self, op: ast.boolop, operands: list[ast.expr], evaluate: Callable[[ast.expr], Item]) -> Item:
        first = evaluate(operands[0])
        if len(operands) == 1:
            return first
        sides = [lambda: first, lambda: self._short_circuit(op, operands[1:], evaluate)]
        return self._emit.choose(self._emit.truth(first), *(sides if type(op) is ast.Or else sides[::-1]))

    def _chain(self, left: Item, ops: list[ast.cmpop], rights: list[ast.expr]) -> Item:
        holds = operators.compare(self._emit, type(ops[0]), left, right := self._evaluate(rights[0]))
        if len(ops) == 1:
            return holds
        return self._emit.choose(holds, lambda: self._chain(right, ops[1:], rights[1:]), lambda: False)

    def _call(self, callee: Item, arguments: tuple[Item, ...]) -> Item:
        if not isinstance(callee, FunctionType):
            return intrinsics.call(self._emit, callee, arguments)
        if hasattr(callee, "out_of_line"):
            return self._module.call_out_of_line(self._emit, callee, arguments)
        return _Call(self._module, self._emit, callee).run(arguments)

    def _look_up(self, name: str) -> Item:
        function = self._function
        code = function.__code__
        if name in code.co_varnames:
            if name not in self._variables:
                raise TypeError(f"`{name}` may not have been assigned")
            return self._variables[name]
        if name in code.co_freevars:
            return self._constant((function.__closure__ or ())[code.co_freevars.index(name)].cell_contents)
        return self._constant(function.__globals__[name] if name in function.__globals__ else getattr(builtins, name))

    def _constant(self, item: object) -> Item:
        return intrinsics.singleton(self._emit, item) if isinstance(item, Struct) else item


def _may_overflow(start: Item, step: Item) -> bool:
    """Return whether the counter of a `range` may overflow after its last turn, or its step may be zero."""
    if type(step) is not int or step == 0:
        return True
    return abs(step) > 1 and not (type(start) is int and max(abs(start), abs(step)) < _SHORT)


def _has_room(emit: Emitter, counter: Value, stop: Value, step: Item) -> Value:
    """Emit whether a counter is more than a step from `stop`. Any distance fits 64 bits, if they are unsigned."""
    builder = emit.builder
    rises = as_value(operators.compare(emit, ast.Gt, step, 0)).ir
    distance = builder.select(rises, builder.sub(stop.ir, counter.ir), builder.sub(counter.ir, stop.ir))
    length = builder.select(rises, emit.word(step), builder.neg(emit.word(step)))
    return Value(BOOL, builder.icmp_unsigned(">", distance, length))


def _mapped(function: Callable[[Any], object], item: Item) -> Any:
    return tuple(_mapped(function, each) for each in item) if type(item) is tuple else function(item)


def _flat(item: Item) -> Iterator[Any]:
    if type(item) is tuple:
        for each in item:
            yield from _flat(each)
    else:
        yield item


def _hints_for_a_scalar_loop(module: ir.Module) -> ir.MDValue:
    hints = [module.add_metadata(["llvm.loop.isvectorized", ir.IntType(32)(1)])]
    hints.append(module.add_metadata(["llvm.loop.unroll.disable"]))
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, *hints)  # LLVM wants it to begin with itself
    return loop
