"""All that a command does, as functions that the terminal and Python programs call alike."""
