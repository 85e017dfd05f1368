"""How a rule becomes an op.

A *rule* is a function whose parameters and docstring become an op's. It is called when planning,
with descriptions of the arguments, and only if they are of the types that it is annotated with.
"""

import inspect
import operator
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import OPS, Accuracy, Op, Sample, TensorMaker, parameter_types
from smallops.dispatch.signature import Call
from smallops.dispatch.sizes import recorded
from smallops.dispatch.values import UnsupportedError

FLOATS = (torch.float32, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.uint8)
NUMERIC = (*FLOATS, *INTEGERS)
EVERY_DTYPE = (*NUMERIC, torch.bool)

_OUT = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None, annotation="Tensor | None")
_NAMESPACES = {"": "torch", "functional": "torch.nn.functional", "linalg": "torch.linalg", "aten": "torch.ops.aten"}

Rule = Callable[..., Any]
Lowering = Callable[[PlanBuilder, Rule, inspect.BoundArguments], object]  # a family's way to plan with a rule


def register(
    rule: Rule,
    lowering: Lowering,
    *,
    samples: Callable[[TensorMaker], list[Sample]],
    names: Sequence[str] = (),
    summary: str = "",
    reference: str = "",
    returns: str = "Tensor",
    out: bool = True,
    in_place: bool = True,
    accuracy: Accuracy = Accuracy.EXACT,
    dtypes: tuple[torch.dtype, ...] = EVERY_DTYPE,
    **fields: Any,
) -> None:
    """Add an op under each name, by default the rule's, and its in-place form if torch has one.

    `reference` is the dotted name of the torch function, where that does not follow from the op's.
    Only a function of `torch` or `torch.linalg` takes `out=`, and `out` is False for one that does not.
    `in_place` says whether `Tensor.name_` is the same op in place. The rest are fields of `Op`.
    """
    parameters = [_public(each) for each in inspect.signature(rule).parameters.values() if each.name != "plan"]
    out_parameter = _OUT if returns == "Tensor" else _OUT.replace(annotation="Any")

    def lower(plan: PlanBuilder) -> object:
        call = plan.call
        if any(each.read_only for each in call.tensors):
            raise UnsupportedError("an array is read-only, which torch warns of")
        bound = bind(call)
        bound.arguments.pop("out", None)  # the op's family looks after it
        check_kinds(rule, bound)
        return lowering(plan, rule, bound)

    for name in names or [rule.__name__]:
        namespace, _, short_name = name.rpartition(".")
        reference_name = reference or f"{_NAMESPACES[namespace]}.{short_name}"
        takes_out = out and reference_name.rpartition(".")[0] in ("torch", "torch.linalg")
        op = Op(
            name=name,
            reference=_find(reference_name),
            reference_name=reference_name,
            signature=inspect.Signature(parameters + [out_parameter] * takes_out, return_annotation=returns),
            rule=rule,
            summary=summary or inspect.getdoc(rule) or "",
            lower=lower,
            accuracy=accuracy,
            samples=samples,
            dtypes=dtypes,
            **fields,
        )
        _add(op)
        if in_place and reference_name == f"torch.{name}" and hasattr(torch.Tensor, f"{name}_"):
            _add(_in_place(op, parameters))


def _public(parameter: inspect.Parameter) -> inspect.Parameter:
    """Return a rule's parameter as the user sees it, with `Tensor` for `Buffer`."""
    shown = str(parameter.annotation).replace("Buffer", "Tensor").replace("GeneratorArgument", "Generator")
    return parameter.replace(annotation=shown)


def _add(op: Op) -> None:
    assert op.name not in OPS, f"{op.name} is defined twice"
    OPS[op.name] = op


def _find(dotted_name: str) -> Callable[..., object]:
    module, _, path = dotted_name.partition(".")
    return operator.attrgetter(path)({"torch": torch, "operator": operator}[module])


def _in_place(op: Op, parameters: list[inspect.Parameter]) -> Op:
    first, *others = parameters
    reference_name = f"torch.Tensor.{op.name}_"
    return replace(
        op,
        name=f"{op.name}_",
        reference=_find(reference_name),
        reference_name=reference_name,
        signature=op.signature.replace(
            parameters=[first.replace(kind=first.POSITIONAL_ONLY, annotation="Tensor"), *others]
        ),
        summary=f"`{op.name}`, in place.",
        functional=op,
        aten={},
        methods=tuple(name for each in op.methods if hasattr(torch.Tensor, name := f"__i{each[2:]}")),
        differentiable=True,
        offloads=False,
    )


def bind(call: Call) -> inspect.BoundArguments:
    try:
        return call.op.signature.bind(*call.args, **call.kwargs)
    except TypeError as error:
        raise UnsupportedError(f"the arguments are not of the form that smallops knows ({error})") from error


def check_kinds(rule: Rule, bound: inspect.BoundArguments) -> None:
    """Leave the call to torch unless its arguments are what the rule's annotations say."""
    hints = parameter_types(rule)
    for name, value in bound.arguments.items():
        several = bound.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        if not all(_matches(recorded(item), hints[name]) for item in (value if several else [value])):
            raise UnsupportedError(f"`{name}` is of a kind that smallops leaves to torch")


def _matches(value: object, hint: object) -> bool:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_matches(value, choice) for choice in arguments)
    if origin is Literal:
        return any(type(value) is type(choice) and value == choice for choice in arguments)
    if origin is Sequence:
        return isinstance(value, tuple | list) and all(_matches(item, arguments[0]) for item in value)
    return hint is Any or type(value) is hint or (hint is float and type(value) is int)
