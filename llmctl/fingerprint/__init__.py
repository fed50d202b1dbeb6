"""Fingerprints: digests that change with whatever changes a model's answers, and with nothing else.

They are kept in `.resume` files, so a later release must arrive at the same ones.
"""
