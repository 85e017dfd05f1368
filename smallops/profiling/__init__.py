"""`smallops run --profile`. Each process takes samples, and the launcher, which has no torch, makes the report."""
