"""What the functions that training scripts call would return, as far as that bears on how an adapter was trained.

Each module has FUNCTIONS, by name, and METHODS, by the kind of object. `reader.py` puts them together.
"""
