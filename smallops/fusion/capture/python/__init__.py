"""Observes the Python that a recorded call runs, and guards each piece of state that it reads."""
