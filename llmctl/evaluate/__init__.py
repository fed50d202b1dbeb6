"""Judging adapters: compare, the probe, their metrics and the report."""
