"""Serial loops over addresses, sizes and strides, and the formulas that they apply.

All of it is native code (see `smallops.native`), and none of it imports torch.
"""
