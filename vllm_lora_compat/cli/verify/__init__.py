"""`verify`: compares a running server with PEFT."""
