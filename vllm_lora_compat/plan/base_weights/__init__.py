"""Reads the base model's weights, which DoRA, PiSSA and saved tables are worked out from."""
