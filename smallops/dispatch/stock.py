"""Tells torch's own functions from those that a program has put in their place."""

import inspect

from smallops.torch_internals import TensorBase


def is_stock(function: object) -> bool:
    """Return whether a function is torch's own, with no wrapper of the program's at any depth."""
    if not inspect.isfunction(function):
        return getattr(function, "__objclass__", None) is TensorBase
    is_torchs = str(function.__globals__.get("__name__")).startswith("torch.")  # `wraps` disguises `__module__`
    return is_torchs and (not hasattr(function, "__wrapped__") or is_stock(function.__wrapped__))
