"""Engines on other machines: a running server, a host reached by SSH, and a Ray cluster."""
