"""What a model is, with no torch and no kernels: blocks, tensor names and RoPE."""


class Unsupported(Exception):
    """Why the fast runner cannot run something, as a clause."""
