"""Shows a lowered graph's steps as text."""

from smallops.dispatch.program import FRAME, Held, Made, NewTensor, Objects, Operand, RunTime, Step
from smallops.dispatch.values import Buffer
from smallops.graph.lowering.lower import Lowered
from smallops.graph.printing import tensor_type
from smallops.native.abi.plan import PLAN_SLOT, SCRATCH_SLOT

_SLOTS = {PLAN_SLOT: "plan", SCRATCH_SLOT: "scratch", FRAME.slot: "frame"}
_MAX_WORDS = 6  # of a table that is shown
_MAX_NUMBER = 1 << 32


def show(lowered: Lowered) -> str:
    """Return a line for each step. A slot is `@n`, and a node's name follows its first step."""
    program = lowered.program
    notes = {program.harmless + span.first: f"  # {span.node.name}" for span in lowered.spans if span.end > span.first}
    lines = [_step(step) + notes.get(index, "") for index, step in enumerate(program.steps)]
    return "\n".join([*lines, f"return @{program.returned_slot}"])


def _step(step: Step) -> str:
    return f"@{step.target} = " * bool(step.target) + step.kernel.__name__ + _operand(step.operands)


def _operand(operand: Operand) -> str:
    match operand:
        case tuple():
            return f"({', '.join(map(_operand, operand))})"
        case Buffer():
            return _slot(operand.slot) + f"+{operand.offset}" * bool(operand.offset)
        case Made() | RunTime():
            return _slot(operand.slot)
        case Objects():
            return f"[{', '.join(_slot(each.slot) for each in operand.items)}]"
        case NewTensor(buffer):
            return tensor_type(buffer.dtype, buffer.shape)
        case Held(item):
            return f"<{type(item).__name__}>"
        case list() if len(operand) > _MAX_WORDS:
            return "[...]"
        case int() if operand > _MAX_NUMBER:
            return "<address>"
    return str(operand)


def _slot(slot: int) -> str:
    return _SLOTS.get(slot, f"@{slot}")
