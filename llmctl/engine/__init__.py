"""The Engine seam, and the scheduler that turns requests into events."""
