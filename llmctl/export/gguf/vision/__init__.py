"""The mmproj file, in which llama.cpp keeps a vision tower, and all else that it needs to read images as trained."""
