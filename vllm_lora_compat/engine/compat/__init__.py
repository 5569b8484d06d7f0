"""The only place that knows where a release keeps a symbol."""
