"""Stand-ins for the libraries that training scripts call: each returns the abstract value of the real call's result.

A stand-in models only what bears on how an adapter was trained. Each module lists its stand-ins in two tables, which
`reader.py` puts together:

    FUNCTIONS   by the function's dotted name. It is given the interpreter and the call's arguments. A name from
                transformers, TRL, peft, Unsloth or datasets is listed without its module, as in "LoraConfig".
    METHODS     by the `Kind` of a LibraryObject. It is given the object and the method's name as well.

A call that has no stand-in returns UNKNOWN, so a missing one loses a fact and does not make up a wrong one.
"""
