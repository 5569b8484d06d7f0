"""Reads an adapter version, and turns it into what the layers are given."""
