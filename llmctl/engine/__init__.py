"""The Engine interface, and the scheduler that turns requests into events."""
