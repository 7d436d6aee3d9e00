"""Kernels for decoding on a CPU, in fp32.

`source/` holds them as Python, which Numba compiles on first use. `library` keeps the machine code on disk and runs it
on PyTorch's threads, and `operators` calls it with tensors.
"""
