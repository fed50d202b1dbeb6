"""Run the adapter you just trained."""

__version__ = "0.1.0"
