"""The fast runner: one short decoder over a few fused operations."""
