"""Compiles a native function to object code that any later process can link.

Numba's own cache is not used: it misses edits to callees, confuses closures of one factory, can be
corrupted by two writers, and needs Numba imported and initialised even to read it.
"""

from collections.abc import Callable, Iterable
from types import FunctionType

import llvmlite.binding as llvm
import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from smallops.native.compiler import intrinsics, primitives, tiles

# No reference counting and no exceptions: the code then needs nothing from Numba at run time.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}

_taught: set[object] = set()


def compile_object(
    function: Callable[..., int],
    parameters: tuple[object, ...],
    parts: Iterable[object],
    symbol: str,
    machine: llvm.TargetMachine,
) -> bytes:
    """Return an object file that defines `function` as `symbol`, with the C calling convention."""
    if numba.config.DISABLE_JIT:
        raise ImportError("Numba's JIT is disabled")
    with global_compiler_lock:
        for part in parts:
            _teach(part)
        signature = numba.int64(*map(intrinsics.numba_type, parameters))
        compiled = numba.cfunc(signature, **_OPTIONS)(function)
        # Numba's wrapper calls the function with this attribute alone.
        module = llvm.parse_assembly(compiled.inspect_llvm().replace("{ noinline }", "{ alwaysinline }"))
        module.get_function(compiled.native_name).name = symbol
        _keep_only(module, symbol, machine)
        return machine.emit_object(module)


def _teach(part: object) -> None:
    if part in _taught:
        return
    if isinstance(part, FunctionType):
        inline = not getattr(part, "out_of_line", False)
        register_jitable(**_OPTIONS, forceinline=inline, no_cfunc_wrapper=True)(part)
    elif isinstance(part, primitives.ZeroTile):
        tiles.teach(part)
    else:
        intrinsics.teach(part)
    _taught.add(part)


def _keep_only(module: llvm.ModuleRef, symbol: str, machine: llvm.TargetMachine) -> None:
    """Hide every other definition, so that two objects never share a name, and drop the unused."""
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()  # finds that no callee ever reports an exception
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_strip_dead_prototype_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    # LLVM ends the process when it cannot link a symbol, and only a process that compiles has these.
    for value in module.functions:
        if value.is_declaration and value.name.startswith(("numba", "NRT", "Py")):
            raise TypeError(f"native code may not raise or allocate, but this needs {value.name}")
