"""The release table, the patches, and reading the live model. The only place that imports the engine."""
