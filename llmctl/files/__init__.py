"""Reads and writes files: text, folders, tensors and images."""
