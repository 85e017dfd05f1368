"""Reads a call into a frame, and writes down its signature.

No Python code runs here, so what is read stays true until the plan has run.
"""

from smallops.compiler.primitives import call_address, scalar_loops
from smallops.compiler.structs import Object, Pointer
from smallops.native.abi import cpython, libtorch, tags
from smallops.native.abi.cpython import PyObject, PyTuple
from smallops.native.abi.function import Function
from smallops.native.abi.libtorch import TensorImpl
from smallops.native.abi.plan import FIRST_ARGUMENT, MAX_ARGUMENT_SLOTS, Frame
from smallops.native.abi.state import STATE
from smallops.native.runtime.arguments import find_word, read_other, read_tensor
from smallops.native.runtime.denormals import flushes_denormals


@scalar_loops
def read_call(function: Function, arguments: Pointer[Object], positional: int, keywords: Object, frame: Frame) -> int:
    """Fill in the frame. Return zero, or why the call must go to torch."""
    thread = read_thread()
    if thread < 0:
        return thread
    if flushes_denormals():  # not in `read_thread`, since a `kernel` has no torch to agree with
        return tags.WATCHED
    if function.ignores_grad:
        thread &= ~tags.GRAD
    count = positional + (PyTuple(keywords).length if keywords else 0)
    if FIRST_ARGUMENT + count >= MAX_ARGUMENT_SLOTS:
        return tags.TOO_MANY_ARGUMENTS
    frame.argument_end = FIRST_ARGUMENT + count
    fused = function.recordings != 0
    grad_mode = thread & tags.GRAD
    if fused:
        if function.yields_to_debuggers and is_debugged():
            return tags.DEBUGGED
        if libtorch.warns_always():  # an op may then repeat a once-only warning, which the recording lacks
            return tags.WATCHED
        grad_mode = 0  # only recording can tell whether a graph is needed
        if count > positional:  # any keyword may come, so their names are one more argument
            names = frame.slots[frame.argument_end]
            names.object = keywords
            names.parameter = 0
            frame.argument_end += 1
    outermost = frame.argument_end - FIRST_ARGUMENT
    frame.inference = thread & tags.INFERENCE != 0
    frame.model = TensorImpl(0)

    # Most calls begin with tensors, and many have nothing else. For those this loop is a third shorter than the next.
    index = 0
    one_shape = function.polymorphic != 0
    while index < positional and is_tensor(arguments[index]):
        slot = frame.slots[FIRST_ARGUMENT + index]
        slot.object = arguments[index]
        slot.parameter = index
        word = frame.signature[tags.HEADER_LENGTH + index] = read_tensor(slot, function.max_numel, grad_mode)
        if word < 0 and not fused:
            return word
        if word < 0:
            break
        one_shape = one_shape and _fits_model(frame, slot.impl)
        index += 1
    length = tags.HEADER_LENGTH + index
    while FIRST_ARGUMENT + index < frame.argument_end:  # the items of a sequence are added at the end
        slot = frame.slots[FIRST_ARGUMENT + index]
        keyword = 0
        if index < count:
            slot.object = arguments[index]
            slot.parameter = index
            if index >= positional and fused:
                keyword = 1
            elif index >= positional:
                slot.parameter = find_word(function, PyTuple(keywords).items[index - positional])
                if slot.parameter < 0:
                    return tags.UNKNOWN_WORD
                keyword = slot.parameter + 1
        if is_tensor(slot.object):
            word = read_tensor(slot, function.max_numel, grad_mode)
            one_shape = one_shape and word >= 0 and _fits_model(frame, slot.impl)
        else:
            word = read_other(function, frame, slot, index >= count, frame.signature + (length + 1))
        if word < 0:
            if not fused:
                return word
            word = tags.tag(tags.OBJECT, -word, 0, 0)
            slot.impl = TensorImpl(0)
        frame.signature[length] = word | keyword << tags.KEYWORD_SHIFT
        length += 1 + (word >> tags.PAYLOAD_SHIFT)
        index += 1

    if one_shape and frame.model:
        thread |= tags.POLYMORPHIC
        frame.length = frame.model.numel
    else:
        frame.length = 0
        length = _write_layouts(frame, length)
        if libtorch.default_key() != STATE.cpu_key:  # a tensor that the call makes may belong on the GPU
            return tags.WATCHED
    frame.signature[0] = function.identity
    frame.signature[1] = STATE.epoch
    frame.signature[2] = tags.tag(tags.THREAD, libtorch.default_dtype(), thread, outermost)
    frame.signature_length = length
    return 0


def is_tensor(item: Object) -> bool:
    return PyObject(item).type == STATE.tensor_type or PyObject(item).type == STATE.parameter_type


def read_thread() -> int:
    """Return the thread's `GRAD` and `INFERENCE` flags, or `WATCHED` if any mode could see the call."""
    # Dispatch modes, tracing, autocast and function transforms all change the thread's keys.
    state = libtorch.thread_state()
    inference = state.modes & STATE.inference_bit != 0
    usual = STATE.keys[int(inference)]
    if state.included_keys != usual.included or state.excluded_keys != usual.excluded:
        return tags.WATCHED
    if libtorch.function_mode_enabled():
        return tags.WATCHED
    if cpython.find_in_dict(STATE.profiler_globals, STATE.profiler_flag) == STATE.true:
        return tags.WATCHED
    return (tags.GRAD if state.modes & STATE.grad_bit else 0) | (tags.INFERENCE if inference else 0)


def is_debugged() -> bool:
    """Return whether a debugger may be active. Any trace function counts, since nothing tells a debugger's apart."""
    if _returns_non_none(STATE.get_trace, 0):
        return True
    return STATE.get_tool != 0 and _returns_non_none(STATE.get_tool, STATE.debugger_tool)


def _returns_non_none(builtin: int, argument: Object) -> bool:
    answer = call_address(builtin, 0, argument)  # neither of the two looks at its module, or fails
    cpython.release(answer)
    return answer != STATE.none


@scalar_loops
def _fits_model(frame: Frame, impl: TensorImpl) -> bool:
    """Return whether a tensor is 0-dim, or has the strides of a new tensor and the others' shape."""
    if impl.rank == 0:
        return True
    if not frame.model:
        frame.model = impl
    model = frame.model
    stride = 1
    if impl.rank != model.rank or impl.numel == 0:
        return False
    dim = impl.rank
    while dim:
        dim -= 1
        if impl.strides[dim] != stride or impl.sizes[dim] != model.sizes[dim]:
            return False
        stride *= impl.sizes[dim]
    return True


@scalar_loops
def _write_layouts(frame: Frame, length: int) -> int:
    for index in range(FIRST_ARGUMENT, frame.argument_end):
        impl = frame.slots[index].impl
        for dim in range(impl.rank if impl else 0):
            frame.signature[length] = impl.sizes[dim]
            frame.signature[length + 1] = impl.strides[dim]
            length += 2
    return length
