"""Calls of the code that Numba has compiled for a user's `kernel`."""
