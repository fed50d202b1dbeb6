"""Finds, fetches and reads base models."""
