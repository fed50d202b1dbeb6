"""Finds adapters on disk, reads them into PEFT's form, checks them, and reads what their trainers recorded.

`find` locates an adapter, `read` opens it, `fit` holds it against a base, and `record` gathers how it was trained.
In this package a "run" is the output folder of one training, and `recorded` is adapter_config.json as it was saved.
"""
