"""Leaves Triton unloaded on a machine without a GPU, which saves 70 MiB."""

import sys

import torch
from torch.utils._triton import has_triton_package


def import_dynamo_without_triton() -> None:
    """transformers imports Dynamo, which in PyTorch 2.14 imports Triton to note one type. It stays importable."""
    if "triton" in sys.modules or torch.cuda.device_count():
        return
    sys.modules["triton"] = None  # type: ignore[assignment]
    try:
        __import__("torch._dynamo")
    finally:
        del sys.modules["triton"]
        has_triton_package.cache_clear()
