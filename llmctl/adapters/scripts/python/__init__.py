"""An abstract interpreter for Python: it works out a program's values from its syntax tree, without running it.

A value that does not follow from the program's constants is UNKNOWN. Where a condition cannot be decided, both branches
are followed and their results are *joined*: only what they agree on is kept. A loop over the rows of a file is followed
once, with one symbolic row that stands for all.

    values.py       the abstract values
    heap.py         the joins, the undoing of changes between branches, and the step budget
    operators.py, texts.py, containers.py       Python's operators, and the methods of str, list and dict
    expressions.py, statements.py, interpreter.py       the interpreter, in three classes that build on each other
"""
