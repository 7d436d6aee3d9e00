"""Matrix products by oneDNN, on the CPUs where it beats PyTorch's default.

MKL 2024.2 leaves AVX-512 unused on AMD's cores. oneDNN, which is in the same wheel, is twice as fast there. The choice
depends on the processor and the shapes, never on a timing, so a resumed run rounds as the first one did.
"""

import os
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rltrain.models.cpu.rlimit import is_rlimited

_LEAST_SIDE = 16
_LEAST_WEIGHT = 2**16
_BLOCK_VALUES = 2**20
_LEAST_WIDE_OUTPUTS, _WIDE_BLOCK = 2**14, 2**10

# PyTorch and oneDNN each keep the kernels of the last 1,024 shapes, at 0.5 MiB apiece. A micro-batch has about 20
# shapes, which the next one does not repeat. Both read their variable when they first run.
os.environ.setdefault("LRU_CACHE_CAPACITY", "24")
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "24")


@cache
def onednn_is_faster() -> bool:
    if is_rlimited():  # oneDNN crashes the process where it has no room for a new shape's code.
        return False
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(has_both and has_avx512 and "AMD" in torch.cpu.get_capabilities()["cpu_name"])


def _suits(a: Tensor, b: Tensor) -> bool:
    is_large = min(len(a), *b.shape) >= _LEAST_SIDE and len(a) * b.numel() >= _LEAST_SIDE * _LEAST_WEIGHT
    return is_large and a.is_cpu and a.dtype == b.dtype == torch.float32 and onednn_is_faster()


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices on any device. Not differentiable."""
    if not _suits(a, b):
        return a @ b
    if not b.T.is_contiguous():
        b = b.contiguous()  # With gaps between its rows, oneDNN falls back on a loop that is hundreds of times slower.
    product: Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return product


def add_matmul_(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, without a second tensor of that size."""
    if not _suits(a, b):
        total.addmm_(a, b)
        return
    rows = max(_LEAST_SIDE, _BLOCK_VALUES // total.shape[1])
    for block, part in zip(total.split(rows), a.split(rows), strict=True):
        block += matmul(part, b)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return matmul(x, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        d_x = matmul(d_output, weight) if ctx.needs_input_grad[0] else None
        return d_x, None if x is None else matmul(d_output.T, x)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`, with `matmul` for its product and for the two of its backward pass."""
    rows = x.reshape(-1, x.shape[-1])
    if weight.numel() >= _LEAST_WEIGHT and _suits(rows, weight.T):
        output: Tensor = _Linear.apply(rows, weight)
    elif _is_wide(rows, weight) and not torch.is_grad_enabled():
        output = _linear_in_blocks(rows, weight)
    else:
        return nn.functional.linear(x, weight, bias)
    output = output.unflatten(0, x.shape[:-1])
    return output if bias is None else output + bias


def _is_wide(rows: Tensor, weight: Tensor) -> bool:
    is_fp32 = rows.is_cpu and rows.dtype == weight.dtype == torch.float32
    return is_fp32 and len(rows) >= _LEAST_SIDE and len(weight) >= _LEAST_WIDE_OUTPUTS


def _linear_in_blocks(rows: Tensor, weight: Tensor) -> Tensor:
    """MKL 2024.2 makes a vocabulary's logits a third faster in blocks than at once."""
    output = rows.new_empty(len(rows), len(weight))
    for part, block in zip(weight.split(_WIDE_BLOCK), output.split(_WIDE_BLOCK, 1), strict=True):
        torch.mm(rows, part.T, out=block)
    return output


def use_onednn(model: nn.Module) -> None:
    """For the linear layers of a model that computes on a CPU."""
    if onednn_is_faster():
        for layer in model.modules():
            if type(layer) is nn.Linear and "forward" not in vars(layer):
                layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)
