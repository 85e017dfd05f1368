"""The step by which a plan calls a kernel. No Python runs in it, unless the kernel raises."""

from smallops.compiler.primitives import scalar_loops, to_bits
from smallops.compiler.structs import Object, Pointer
from smallops.native.abi import cpython, jit
from smallops.native.abi.cpython import PyArray, PyFloat, PyTuple
from smallops.native.abi.jit import JitResult, JitStep
from smallops.native.abi.plan import DECLINED, DONE, FAILED, Frame, Words
from smallops.native.abi.state import STATE
from smallops.native.runtime.jit import arrays
from smallops.native.runtime.jit.calls import with_key
from smallops.native.runtime.memory import Bytes


@scalar_loops
def call_kernel(frame: Frame, words: Pointer[int], entry_point: Object, arguments: Object, key: Pointer[float]) -> int:
    """Call Numba's code with a tuple that has shells in it. Decline if a result has another shape than it had."""
    step = JitStep(words.address)
    for index in range(step.operand_count):
        operand = step.operands[index]
        arrays.point(PyArray(operand.shell), frame.slots[operand.slot].data + operand.offset, operand.strides, 1)
    collecting = cpython.pause_collector()
    result = with_key(entry_point, arguments, step.generators, to_bits(key[0]))
    cpython.resume_collector(collecting)
    status = DONE if result else _on_error(step)
    for index in range(step.result_count if result else 0):
        item = PyTuple(result).items[index] if step.returns_tuple else result
        status = status if _store(item, step.results[index], frame) else DECLINED
    cpython.decref(result)
    for index in range(step.operand_count):
        arrays.park(PyArray(step.operands[index].shell))
    return status


def _on_error(step: JitStep) -> int:
    """Have the function run as written, so that it raises the error itself. A Ctrl-C would not come again."""
    if not (step.hands_back and cpython.error_matches(STATE.exception)):
        return FAILED
    cpython.clear_error()
    return DECLINED


@scalar_loops
def _store(item: Object, result: JitResult, frame: Frame) -> bool:
    target = frame.slots[result.slot].data + result.offset
    if result.kind == jit.FLOAT:
        Words(target).items[0] = to_bits(PyFloat(item).value)
    elif result.kind == jit.INTEGER:
        Words(target).items[0] = cpython.int_bits(item)
    elif result.kind == jit.BOOLEAN:
        Bytes(target).items[0] = item == STATE.true
    else:
        for dim in range(PyArray(item).rank):
            if PyArray(item).sizes[dim] != result.sizes[dim]:
                return False
        arrays.copy_out(PyArray(item), target, result.itemsize)
    return True
