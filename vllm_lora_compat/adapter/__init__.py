"""Reads and validates what a trainer saved. Knows nothing of the model that will serve it."""
