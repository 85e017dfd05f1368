"""Compiles a native function to object code that any later process can link.

It goes straight to LLVM, through Numba's binding. Numba's own front end takes ten times as long over the same code,
which a user would wait for at the first call.
"""

from types import FunctionType

import llvmlite.binding as llvm

from smallops.compiler import tiles  # noqa: F401  # importing it registers the primitives on tiles and lanes
from smallops.compiler.translator import Module


def compile_object(
    function: FunctionType, parameters: tuple[object, ...], symbol: str, machine: llvm.TargetMachine
) -> bytes:
    """Return an object file that defines `function` as `symbol`, with the C calling convention."""
    module = Module()
    module.ir.triple = machine.triple
    module.ir.data_layout = str(machine.target_data)
    module.define(symbol, function, parameters)
    # Loops with a stride vectorise only if addresses never wrap around, which llvmlite has no option to say.
    text = str(module.ir).replace("getelementptr ", "getelementptr nusw ")
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as parsed:
        parsed.verify()  # LLVM would end the process over a malformed module
        for _ in range(module.optimizer_runs):
            _optimize(parsed, machine)
        return machine.emit_object(parsed)


def _optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = True
    options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
