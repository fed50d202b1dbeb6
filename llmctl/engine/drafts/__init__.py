"""Speculative decoding with no second model: guess tokens from n-grams, and let one step check them all."""
