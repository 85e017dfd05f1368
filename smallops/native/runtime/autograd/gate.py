"""What takes the place of the C function through which Python starts every backward pass."""

from smallops.compiler.structs import Object, Struct
from smallops.native.abi import cpython


class Gate(Struct):
    handler: Object


GATE = Gate.singleton()


def run_backward(engine: Object, arguments: Object, keywords: Object) -> Object:
    """torch makes no use of the engine, since there is only one."""
    return cpython.call(GATE.handler, arguments, keywords)
