"""What a recording yields: an immutable graph of ATen ops, which can be printed, run by torch and rewritten."""
