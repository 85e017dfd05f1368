"""torch's optimizers and gradient clipping, with all of a step's arithmetic in one native call."""

from smallops.optim.clipping import clip_grad_norm_, clip_grad_value_
from smallops.optim.optimizers import SGD, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adam", "AdamW", "RMSprop", "clip_grad_norm_", "clip_grad_value_"]
