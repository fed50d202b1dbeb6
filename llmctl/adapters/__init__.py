"""Finding, reading, normalising and diagnosing adapter folders."""
