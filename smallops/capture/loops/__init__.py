"""Records a loop over a fused function without observing each turn.

What that *inner function* does follows from the state that it finds, which is guarded, and from its *context*: its
arguments, and all that the recorded call has changed so far. Two observed calls whose contexts differ only in tensors
and numbers give a *template*. A later call with a context like theirs runs the template's ops, and becomes one node.
"""
