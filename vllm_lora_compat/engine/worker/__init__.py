"""A worker, which holds the model and the adapters' weights."""
