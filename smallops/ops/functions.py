"""The public function of each op."""

from smallops.dispatch.function import OpFunction
from smallops.ops import OPS

FUNCTIONS = {name: OpFunction(op) for name, op in OPS.items()}
