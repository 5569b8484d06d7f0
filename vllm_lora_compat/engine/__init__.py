"""Everything that touches the engine, by process and moment. docs/internals.md has the map."""
