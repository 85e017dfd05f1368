"""The float functions of LLVM, which vectorise, and of libm, which do not."""

import numpy as np

from smallops.compiler.primitives import FloatFunction

fabs = FloatFunction("llvm.fabs")
copysign = FloatFunction("llvm.copysign")
floor = FloatFunction("llvm.floor")
ceil = FloatFunction("llvm.ceil")
trunc = FloatFunction("llvm.trunc")
rint = FloatFunction("llvm.rint")  # ties go to the even integer
sqrt = FloatFunction("llvm.sqrt")
multiply_add = FloatFunction("llvm.fmuladd")  # rounded once, where the CPU can

libm_atan2 = FloatFunction("atan2")
libm_atanh = FloatFunction("atanh")
libm_cos = FloatFunction("cos")
libm_erf = FloatFunction("erf")
libm_exp = FloatFunction("exp")
libm_expm1 = FloatFunction("expm1")
libm_fmod = FloatFunction("fmod")
libm_log = FloatFunction("log")
libm_log1p = FloatFunction("log1p")
libm_pow = FloatFunction("pow")
libm_sin = FloatFunction("sin")
libm_tanh = FloatFunction("tanh")

# Arithmetic with these keeps a float32 a float32. A literal would widen it to float64.
ZERO, HALF, ONE, TWO, INF, NAN = map(np.float32, (0, 0.5, 1, 2, np.inf, np.nan))
