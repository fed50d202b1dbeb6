"""Handing a model on to other programs: as a Hugging Face folder, or as a GGUF file."""
