"""Works out the values in a Python program from its syntax tree, as far as they follow from its constants.

Nothing of the program is run. What cannot be worked out is UNKNOWN. Both sides of an unknown condition are followed,
and only what they agree on is kept. A loop over the rows of a file is followed once, with one row that stands for all.
"""
