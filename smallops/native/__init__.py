"""Raw memory: the only package that touches CPython's and torch's internals.

`compiler` turns Python functions into machine code, `abi` says how memory is laid out, and `runtime` is the compiled
code that runs a call. `startup` brings them up.
"""

from smallops.system import trust

trust.declare(__file__, trust.Trust.SKIPPED)
