"""Importing this gives `smallops` all that it exports."""

import smallops
from smallops import functional, linalg, optim, rl, thresholds
from smallops.dispatch.diagnostics import explain, profile
from smallops.dispatch.freezing import freeze
from smallops.fusion.decorator import fuse
from smallops.jit import kernel, vectorize
from smallops.ops.functions import namespace
from smallops.patching.notebooks import load_ipython_extension, unload_ipython_extension
from smallops.patching.switch import accelerate

_EXPORTS = {
    "accelerate": accelerate,
    "explain": explain,
    "freeze": freeze,
    "functional": functional,
    "fuse": fuse,
    "kernel": kernel,
    "linalg": linalg,
    "optim": optim,
    "profile": profile,
    "rl": rl,
    "thresholds": thresholds,
    "vectorize": vectorize,
    **namespace(""),
}
vars(smallops).update(_EXPORTS, __all__=list(_EXPORTS))
vars(smallops).update(load_ipython_extension=load_ipython_extension, unload_ipython_extension=unload_ipython_extension)

# A pickle names a function or a class by its `__module__`. That must be the public one, since internal ones may move.
for _module in (smallops, optim, rl, thresholds):
    for _name in vars(_module)["__all__"]:
        if callable(_item := getattr(_module, _name)):
            _item.__module__ = _module.__name__
