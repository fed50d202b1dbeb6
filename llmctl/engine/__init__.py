"""Requests, events, and the scheduler that turns one into the other."""
