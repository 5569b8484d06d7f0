"""The engine's core: the registry of adapters, and what the scheduler asks of it."""
