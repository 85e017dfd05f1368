"""Raw memory: the only package that touches CPython's and torch's internals.

Much of it is *native code*: plain Python functions that Numba compiles, and that never run
in the interpreter. `code_cache.load` compiles a function with everything it refers to.
"""
