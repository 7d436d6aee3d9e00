"""The CPU's fused norm, gated activation and rotary embedding, with their gradients, for `fusion.fused_forwards`.

Each keeps only its inputs for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rltrain.models.kernels.cpu import operators
from rltrain.models.kernels.cpu.library import kernel


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    compute = _RmsNorm.apply if torch.is_grad_enabled() else operators.rms_norm
    return compute(x, weight, eps, offset)


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    compute = _GatedActivation.apply if torch.is_grad_enabled() else operators.gated_activation
    return compute(gate, up, activation)


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    compute = _Rotary.apply if torch.is_grad_enabled() else operators.rotary
    return compute(q, k, cos, sin)


def _by_rows(name: str, tensors: list[Tensor], *numbers: float) -> tuple[Tensor, Tensor]:
    """Runs a backward kernel, whose two results have the first tensor's shape."""
    tensors = [tensor.contiguous() for tensor in tensors]
    first, second = torch.empty_like(tensors[0]), torch.empty_like(tensors[0])
    width, pointers = first.shape[-1], [tensor.data_ptr() for tensor in (*tensors, first, second)]
    kernel(name)(first.numel() // width, operators.THREAD_VALUES // width, *pointers, width, *numbers)
    return first, second


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.numbers = eps, offset
        return operators.rms_norm(x, weight, eps, offset)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        d_x, by_row = _by_rows("rms_norm_backward", [*ctx.saved_tensors, d_output], *ctx.numbers)
        return d_x, by_row.view(-1, d_x.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None, None, None


class _GatedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.is_gelu = operators.IS_GELU[activation]
        return operators.gated_activation(gate, up, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return *_by_rows("gated_activation_backward", [*ctx.saved_tensors, d_output], ctx.is_gelu), None


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return operators.rotary(q, k, cos, sin)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_q: Tensor, d_k: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        # The transpose turns the other way, with each value's sine taken from its partner.
        return *operators.rotary(d_q, d_k, cos, -sin.roll(sin.shape[-1] // 2, -1)), None, None
