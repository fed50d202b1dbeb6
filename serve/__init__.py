"""The HTTP API: a module per protocol."""
