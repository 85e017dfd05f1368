"""Backward passes by plans: it reads the graph that torch built, and runs each stretch that recurs as one call."""
