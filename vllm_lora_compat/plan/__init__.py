"""Fits an adapter to a description of the served model. The result is a plan or a refusal."""
