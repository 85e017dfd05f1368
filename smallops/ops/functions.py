"""The public function of each op."""

from smallops.dispatch.function import OpFunction
from smallops.ops import OPS

FUNCTIONS = {name: OpFunction(op) for name, op in OPS.items()}


def namespace(prefix: str) -> dict[str, OpFunction]:
    """Return the functions of one public module, by their names in it."""
    return {function.__name__: function for name, function in FUNCTIONS.items() if name.rpartition(".")[0] == prefix}
