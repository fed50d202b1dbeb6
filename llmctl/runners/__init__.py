"""Runners own the weights and the KV cache."""
