"""Answers a file of rows, in order, in a way that a later run can resume."""
