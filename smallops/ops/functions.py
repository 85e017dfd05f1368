"""The public function of each op."""

from collections.abc import Callable

from smallops.dispatch.function import OpFunction
from smallops.dispatch.op import Op
from smallops.ops import OPS

FUNCTIONS = {name: OpFunction(op) for name, op in OPS.items()}


def quiet_function(op: Op) -> Callable[..., object]:
    """Return a function that makes an op's calls, and that no profile counts. The op may be a user's."""
    return FUNCTIONS[op.name].__smallops__.quiet if op.name in FUNCTIONS else op.reference


def namespace(prefix: str) -> dict[str, OpFunction]:
    """Return the functions of one public module, by their names in it."""
    return {function.__name__: function for name, function in FUNCTIONS.items() if name.rpartition(".")[0] == prefix}
