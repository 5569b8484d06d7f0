"""The front end and the core, for each load and request: no adapter reaches a step unchecked."""
