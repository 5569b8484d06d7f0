"""A worker's start-up: it learns the model, attaches slot layers and checks them."""
