"""Proves the fast path on the user's own card, in a child process, before a model is trusted to it."""
