"""Subclasses of torch's optimizers. Only `step` and `zero_grad` differ, so the state is torch's own."""

from typing import Any

import torch

from smallops.optim import updates
from smallops.optim.stepping import step_method, zero_grad


class Adam(torch.optim.Adam):
    """`torch.optim.Adam`, quicker on small CPU parameters."""

    step = step_method(torch.optim.Adam, updates.adam_update)
    zero_grad = zero_grad


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, quicker on small CPU parameters."""

    step = step_method(torch.optim.AdamW, updates.adam_update)
    zero_grad = zero_grad


class SGD(torch.optim.SGD):
    """`torch.optim.SGD`, quicker on small CPU parameters."""

    step = step_method(torch.optim.SGD, updates.sgd_update)
    zero_grad = zero_grad


class RMSprop(torch.optim.RMSprop):
    """`torch.optim.RMSprop`, quicker on small CPU parameters."""

    step = step_method(torch.optim.RMSprop, updates.rmsprop_update)
    zero_grad = zero_grad


STEPS: dict[Any, Any] = {kind.__base__: kind.step for kind in (Adam, AdamW, SGD, RMSprop)}  # by torch's class
