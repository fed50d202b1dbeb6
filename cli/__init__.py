"""The command line: a module per command, and all terminal rendering."""
