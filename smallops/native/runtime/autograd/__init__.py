"""Native code that reads autograd's graph, and that adds nodes to it."""
