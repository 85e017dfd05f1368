"""What `torch.compile(model, backend="smallops")` calls. torch finds it by the package's entry point."""

from collections.abc import Callable

from torch.fx import GraphModule

from smallops.fusion.decorator import fuse


def compile_graph(graph: GraphModule, example_inputs: list[object]) -> Callable[..., object]:
    """Fuse one of the pieces into which torch has cut a function."""
    _ = graph.code  # or `forward` is a stub that has yet to write it
    return fuse(graph.forward)
