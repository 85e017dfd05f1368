"""Serial loops over addresses, sizes and strides, and the formulas that they apply. None of it imports torch.

Every function here is compiled, except that a factory, which returns a compiled function, runs in Python.
"""

from smallops.system import trust

trust.declare(__file__, trust.Trust.SKIPPED)
