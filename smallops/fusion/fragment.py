"""An op's own plan, in a form that can be moved into a longer one."""

from collections.abc import Callable
from typing import Any

from smallops.dispatch.assembler import FRAME, Made, Plan
from smallops.dispatch.builder import PlanBuilder
from smallops.dispatch.op import Op
from smallops.dispatch.signature import decode
from smallops.dispatch.values import Buffer, GeneratorArgument, UnsupportedError
from smallops.native.runtime import steps

_SLOT_LIST = 4  # the place among `steps.call_python`'s arguments of its list of slots


class Fragment(PlanBuilder):
    """The same steps as in a plan, and which of their arguments are the numbers of slots.

    Attributes:
        returned: The slot of each tensor that the call returns.
        makers: The place of the step that makes each object, by its slot.
        slot_lists: The slots that each Python step takes, by the place of the argument that points to them.
    """

    def __init__(self, op: Op, plan: Plan, length: int) -> None:
        super().__init__(decode(op, plan.signature, length))
        self.makers: dict[int, int] = {}
        self.slot_lists: dict[int, list[int]] = {}
        self._making = self.can_decline = False
        returned = op.lower(self)
        items: list[Any] = list(returned) if isinstance(returned, tuple) else [] if returned is None else [returned]
        if not all(type(item) is Buffer for item in items):
            raise UnsupportedError("it returns something other than tensors")
        self.returned = [item.slot for item in items]

    def run(self, kernel: Callable[..., Any], *arguments: Any) -> None:
        if not self._making and any(each is FRAME for each in arguments):
            raise UnsupportedError("it reads Python objects")
        super().run(kernel, *arguments)

    def check(self, kernel: Callable[..., Any], *arguments: Any) -> None:
        self.can_decline = True
        super().check(kernel, *arguments)

    def make(self, kernel: Callable[..., Any], *arguments: Any) -> Made:
        if kernel in (steps.new_array, steps.result_with_rows):
            raise UnsupportedError("it makes an array, or a tensor whose shape depends on values")
        self._making, place = True, len(self._steps)
        made = super().make(kernel, *arguments)
        self._making, self.makers[made.slot] = False, place
        return made

    def call_python(self, function: Callable[..., Any], *values: Buffer | GeneratorArgument | Made) -> Made:
        if any(value.slot < self.argument_end and not isinstance(value, GeneratorArgument) for value in values):
            raise UnsupportedError("it hands an argument to Python")
        self.slot_lists[len(self._arguments) + _SLOT_LIST] = [value.slot for value in values]
        return super().call_python(function, *values)
