"""Kernels: Triton's for CUDA, and Numba's for a CPU. Each module is imported only when it is about to run."""
