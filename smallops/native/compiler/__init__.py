"""Compiles plain Python functions with LLVM, and caches the machine code. `code_cache.load` is the way in."""
