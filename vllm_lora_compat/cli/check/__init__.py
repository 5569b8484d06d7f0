"""`check`: says what an engine would do with an adapter, without starting one."""
