"""Reading and writing files: text, folders, tensors and images."""
