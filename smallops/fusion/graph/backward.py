"""What a recording knows of the way back from results that need grad."""

from typing import NamedTuple

import torch

from smallops.fusion.graph.arithmetic import Arithmetic
from smallops.fusion.graph.ir import Graph, Root


class Backward(NamedTuple):
    """One autograd node. A tensor is given as its position among a `Differentiation`'s objects.

    Attributes:
        inputs, outputs: The tensors that it connects.
        saved: Those that its graph takes, after the gradients.
        pinned: The places among those of which torch saves views, which keep their memory if `.data` is assigned.
        checked: Others that torch would have saved, and so must not have been written to.
        gradients: The roots that the graph expects the outputs' gradients in.
        graph: It returns the inputs' gradients.
        error: What torch says instead, if it cannot go back this way.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    saved: tuple[int, ...] = ()
    checked: tuple[int, ...] = ()
    gradients: tuple[Root, ...] = ()
    graph: Graph | None = None
    error: str = ""
    pinned: tuple[int, ...] = ()


class Script(NamedTuple):
    """The calls of torch that the function made, by which torch can build its own autograd graph again.

    Attributes:
        calls: Their inputs are positions among a `Differentiation`'s objects.
        results: The places of the tensors that need grad and outlast the call.
        copies: The positions of the tensors that are copies of what the call started with, or was handed.
        generators: Those that it draws from, each with the position of its state at the start.
    """

    calls: Arithmetic
    results: tuple[int, ...]
    copies: frozenset[int]
    generators: tuple[tuple[torch.Generator, int], ...]


class Differentiation(NamedTuple):
    """How a replay gives its results their place in autograd's graph.

    Attributes:
        objects: The `Output`s and `Symbol`s that it needs.
        nodes: Those nearest the inputs come first.
        sources: The positions of the inputs that need grad.
        script: Or else why there is none.
    """

    objects: tuple[object, ...]
    nodes: tuple[Backward, ...]
    sources: tuple[int, ...]
    script: Script | str
