"""What a model is, with no torch and no kernels: blocks, tensor names and RoPE."""


class Unsupported(Exception):
    """The fast runner cannot run a model or an adapter. The message is a clause that says why."""
