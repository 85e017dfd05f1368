"""The replacement for the C function through which Python starts every backward pass, and what replays tell it."""

from smallops.compiler.structs import Object, Struct
from smallops.native.abi import cpython
from smallops.native.abi.cpython import PyDict, PyObject
from smallops.native.abi.plan import DECLINED, DONE, Frame


class Gate(Struct):
    handler: Object
    passes: Object  # the dict of the passes that are under way, or null while there is no gate
    claim: Object  # a replay that adds to a `.grad` holds a reference to this; the gate has the only other
    claimant: int  # the state of that replay's thread


GATE = Gate.singleton()


def run_backward(engine: Object, arguments: Object, keywords: Object) -> Object:
    """Pass the call to Python. `engine` is dropped, since there is only one and torch ignores it too."""
    return cpython.call(GATE.handler, arguments, keywords)


def claim_gradients(frame: Frame, target: int) -> int:
    """Keep other passes from adding to any `.grad` until this replay ends. Decline if one already may."""
    if not GATE.passes or PyDict(GATE.passes).length or is_claimed():
        return DECLINED
    cpython.hold(GATE.claim)
    frame.slots[target].object = GATE.claim
    GATE.claimant = cpython.current_thread().address
    return DONE


def is_claimed() -> bool:
    """Return whether a replay is adding to gradients. Python calls this too."""
    return PyObject(GATE.claim).references > 1
