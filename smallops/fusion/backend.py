"""What `torch.compile(model, backend="smallops")` calls. torch finds it by the package's entry point."""

from collections.abc import Callable

from torch.fx import GraphModule

from smallops.fusion.decorator import fuse


def compile_graph(graph: GraphModule, example_inputs: list[object]) -> Callable[..., object]:
    """Fuse one of the graphs that `torch.compile` has made of a function."""
    _ = graph.code  # until the code has been generated, `forward` is a stub
    return fuse(graph.forward)
