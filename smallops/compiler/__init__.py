"""Compiles plain Python functions with LLVM, and caches the machine code. `code_cache.load` is the way in."""

from smallops.system import trust

trust.declare(__file__, trust.Trust.OPAQUE)  # a recording does not depend on what compiling reads
