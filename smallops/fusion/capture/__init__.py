"""Observes the Python of a recording run: what it reads becomes guards, and what no replay could do stops it."""
