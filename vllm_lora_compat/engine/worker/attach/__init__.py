"""A worker, once: room is reserved, and slot layers go on the model."""
