"""Two things that shorten a step on a CPU. Neither applies on a GPU."""

import ctypes
import platform
from functools import partial

import torch
from torch import Tensor, nn

from rltrain.models.cpu_matmul import linear
from rltrain.models.rlimit import is_rlimited

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MAPPED_BYTES = 2**18
_FEW_ROWS = 64
_TILES = (96, 64, 32)


def keep_freed_memory() -> None:
    """glibc returns each large tensor's pages to the kernel, and the next one faults them all in again.

    This makes it reuse them. It lasts for the whole process, which then stays near its peak size. Under a `ulimit`
    it does the opposite: a heap that has once grown to the limit leaves no room for anything else.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if is_rlimited():
        libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES)
    else:
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """For when much is about to be mapped, or allocated by other threads. Neither can reuse what has been freed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def tile_linear_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear and _tile(layer.weight):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def tiled_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Speeds up decoding, where a few rows meet a large weight.

    MKL 2024.2 is slow at that shape, at least on AMD's AVX2 cores. Given the same weight as a batch of tiles, it is
    up to twice as fast.
    """
    outputs, width = weight.shape
    if torch.is_grad_enabled() or x.numel() > _FEW_ROWS * width or not (tile := _tile(weight)):
        return linear(x, weight, bias)
    tiles = weight.view(-1, tile, width)
    output = torch.bmm(x.reshape(1, -1, width).expand(len(tiles), -1, -1), tiles.mT)
    output = output.transpose(0, 1).reshape(*x.shape[:-1], outputs)
    return output if bias is None else output + bias


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return tiled_linear(x, layer.weight, layer.bias)


def _tile(weight: Tensor) -> int | None:
    suits = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= 2**16 and weight.is_contiguous()
    if not (suits and torch.backends.mkl.is_available()):
        return None
    return next((size for size in _TILES if len(weight) % size == 0), None)
