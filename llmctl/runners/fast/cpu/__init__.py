"""The fast runner on a CPU: packed weights and C kernels."""
