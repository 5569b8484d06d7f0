"""Which module of the served model a saved name means."""
