"""The adapter versions that a worker holds, and those that it is loading."""
