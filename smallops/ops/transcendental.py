"""Elementwise roots, exponentials, logarithms and trigonometry."""

from smallops.dispatch.op import Accuracy
from smallops.kernels import floats, transcendental, trigonometric
from smallops.kernels.floats import ONE
from smallops.ops.elementwise import Formula, Scalar, of_two_tensors, unary


def _define(name: str, summary: str, float64: Scalar, float32: Scalar, domain: Scalar | None = None) -> Formula:
    formula = Formula(float64, float32, float32_domain=domain)
    unary(name, summary, formula, accuracy=Accuracy.ULP)
    return formula


unary("sqrt", "The square root.", floats.sqrt, accuracy=Accuracy.ULP)
unary("rsqrt", "`1 / sqrt(input)`.", lambda x: ONE / floats.sqrt(x), accuracy=Accuracy.ULP)

EXP = _define("exp", "The exponential.", floats.libm_exp, transcendental.exp)
EXPM1 = _define("expm1", "`exp(input) - 1`, accurate near zero.", floats.libm_expm1, transcendental.expm1)
LOG = _define("log", "The natural logarithm.", floats.libm_log, transcendental.log)
_define("log1p", "`log(1 + input)`, accurate near zero.", floats.libm_log1p, transcendental.log1p)
_define("sin", "The sine.", floats.libm_sin, trigonometric.sin, trigonometric.is_moderate)
_define("cos", "The cosine.", floats.libm_cos, trigonometric.cos, trigonometric.is_moderate)
TANH = _define("tanh", "The hyperbolic tangent.", floats.libm_tanh, transcendental.tanh)
ATANH = _define("atanh", "The inverse hyperbolic tangent.", floats.libm_atanh, transcendental.atanh)
ERF = _define("erf", "The error function.", floats.libm_erf, transcendental.erf)
SIGMOID = _define("sigmoid", "`1 / (1 + exp(-input))`.", transcendental.sigmoid_float64, transcendental.sigmoid)
LOG1P_EXP = Formula(lambda x: floats.libm_log1p(floats.libm_exp(x)), transcendental.softplus)

of_two_tensors(
    "atan2",
    "The angle of the point (`other`, `input`).",
    Formula(floats.libm_atan2, trigonometric.atan2),
    accuracy=Accuracy.ULP,
)
