"""Reads files of prompts and training rows.

`input_file` turns a file of any format into records, which are plain fields. `layouts` finds the example in a record:
its request and its reference answer. A new kind of prompt is one entry in `shapes.SHAPES`, and a new name for a column
goes in `columns`.
"""
