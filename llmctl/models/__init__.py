"""What a model is, with no torch and no kernels: blocks, tensor names and RoPE."""
