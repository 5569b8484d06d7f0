"""The front end, before the workers exist: reads the start-up adapters and raises the engine's flags."""
