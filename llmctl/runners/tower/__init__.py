"""A vision model's tower and projector, which turn an image into embeddings for the fast runner's decoder.

`families/` describes each tower in the terms of `parts.py`. `encoder.py` runs such a description on the operations of
`cpu.py` or `gpu.py`, with the weights that `weights.py` reads. `tower.py` ties these together.
"""
