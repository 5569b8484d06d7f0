"""A worker's state, and what it does for each load."""
