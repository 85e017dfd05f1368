"""The three matrix products of a linear layer's training step, in float32."""

import functools

import torch

import smallops
from smallops.tuning.timing import statement

from .races import _Races, peer


def _race(name, args, in_jax, jax_args):
    functions = {"smallops": smallops, "torch": torch}
    functions = {
        rival: getattr(getattr(each, "nn", each).functional if name == "linear" else each, name)
        for rival, each in functions.items()
    }
    torch.testing.assert_close(*(each(*args) for each in functions.values()), rtol=1e-4, atol=1e-3)
    runners = {rival: statement("f(*args)", f=each, args=args) for rival, each in functions.items()}
    if module := peer("benchmarks.in_jax"):
        runners["JAX"] = module.runner(in_jax, *map(module.array, jax_args))
    return runners


# JAX has the weights as it keeps them, inputs by outputs.


def forward(rows, inputs, outputs):
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    return _race("linear", (x, weight, bias), lambda x, w, b: x @ w + b, (x, weight.T, bias))


def input_gradient(rows, inputs, outputs):
    grad, weight = torch.randn(rows, outputs), torch.randn(outputs, inputs)
    return _race("mm", (grad, weight), lambda g, w: g @ w.T, (grad, weight.T))


def weight_gradient(rows, inputs, outputs):
    grad, x = torch.randn(rows, outputs), torch.randn(rows, inputs)
    return _race("mm", (grad.T, x), lambda g, x: x.T @ g, (grad, x))


CASES = {
    f"{case.__name__.replace('_', ' ')}, {'x'.join(map(str, sizes))}": functools.partial(case, *sizes)
    for sizes in ((64, 64, 64), (256, 256, 256), (128, 256, 1024))
    for case in (forward, input_gradient, weight_gradient)
}


class Products(_Races, cases=CASES, rivals=["torch", "JAX"]):
    def setup_cache(self):
        return self.measure()

    setup_cache.timeout = 3600
