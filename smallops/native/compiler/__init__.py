"""Compiles plain Python functions with Numba, and caches the machine code. `code_cache.load` is the way in."""
