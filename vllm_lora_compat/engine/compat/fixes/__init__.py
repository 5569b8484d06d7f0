"""One file for each fault of some releases."""
