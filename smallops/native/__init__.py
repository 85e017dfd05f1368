"""The native code that runs calls, and its access to the memory of CPython and torch.

`abi` says how that memory is laid out. `runtime` is the code, which `smallops.compiler` turns into machine code.
`startup` probes the layouts and loads the entry.
"""

from smallops.system import trust

trust.declare(__file__, trust.Trust.SKIPPED)
