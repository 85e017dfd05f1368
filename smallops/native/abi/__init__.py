"""How memory is laid out: CPython's and torch's structs, which are probed, and smallops' own."""
