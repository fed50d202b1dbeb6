"""Turns a picture into what a vision tower reads, and says how many tokens it takes.

Each of `qwen`, `gemma` and `smolvlm` does what that family's processor in transformers does, with only Pillow and
numpy. `stock` asks transformers itself, for every other family.
"""
