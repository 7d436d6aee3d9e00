"""Backends hold a model and its optimizer: `protocol.py` is the interface, and `fsdp` and `megatron` implement it."""
