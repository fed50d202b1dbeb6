"""Fingerprints: digests that change with whatever changes a model's answers, and with nothing else.

They are kept in `.resume` files, so a later release must arrive at the same ones. `model` makes today's. `old` makes
those of 0.1.0, in their versions `v1` and `v2`, for the batches that it began.
"""
