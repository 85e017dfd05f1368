"""The replacement for the C function through which Python starts every backward pass."""

from smallops.compiler.structs import Object, Struct
from smallops.native.abi import cpython


class Gate(Struct):
    handler: Object


GATE = Gate.singleton()


def run_backward(engine: Object, arguments: Object, keywords: Object) -> Object:
    """Pass the call to Python. `engine` is dropped, since there is only one and torch ignores it too."""
    return cpython.call(GATE.handler, arguments, keywords)
