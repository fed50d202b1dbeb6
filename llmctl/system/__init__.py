"""This machine and the libraries that are installed on it."""
