"""From a call to a plan: the op record, signatures, the planner and its cache, and diagnostics."""
