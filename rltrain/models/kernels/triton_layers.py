"""RMS norm, rotary position embedding and the gated activation, each as one Triton kernel in each direction.

They compute in fp32 and round once. The backward passes need only the inputs.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_VALUES_PER_PROGRAM = 4096
_NORM_PROGRAMS = 1024
"""Each adds up the weight's gradient over its own rows, so that the sum needs no atomics and is repeatable."""


@triton.jit(do_not_specialize=["rows"])
def _norm_forward(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    place, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    x = tl.load(x_ptr + place, inside, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32) + offset
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    tl.store(out_ptr + place, x * inverse_rms * weight, inside)


@triton.jit(do_not_specialize=["rows", "rounds"])
def _norm_backward(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, d_out_ptr: tl.tensor, d_x_ptr: tl.tensor, d_weight_ptr: tl.tensor,
    rows: tl.tensor, rounds: tl.tensor, eps: tl.tensor, offset: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    weight = tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32) + offset
    d_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    done = 0
    while done < rounds:
        row = (program * rounds + done) * ROWS + tl.arange(0, ROWS)[:, None]
        place, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        x = tl.load(x_ptr + place, inside, 0.0).to(tl.float32)
        d_out = tl.load(d_out_ptr + place, inside, 0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
        normed, d_normed = x * inverse_rms, d_out * weight
        along = (tl.sum(d_normed * normed, 1) / WIDTH)[:, None]
        tl.store(d_x_ptr + place, (d_normed - normed * along) * inverse_rms, inside)
        d_weight += tl.where(inside, d_out * normed, 0.0)
        done += 1
    tl.store(d_weight_ptr + program * WIDTH + column, tl.sum(d_weight, 0)[None, :], column < WIDTH)


def _norm_tiles(x: Tensor) -> tuple[int, int, dict[str, int]]:
    """The rows, how many tiles they make, and a tile's shape."""
    width = x.shape[-1]
    rows, block = x.numel() // width, 1 << (width - 1).bit_length()
    height = max(1, _VALUES_PER_PROGRAM // 2 // block)
    shape = {"WIDTH": width, "BLOCK": block, "ROWS": height, "num_warps": min(16, max(4, block // 512))}
    return rows, -(-rows // height), shape


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.constants, out = (eps, offset), torch.empty_like(x)
        rows, tiles, shape = _norm_tiles(x)
        _norm_forward[(tiles,)](x, weight, out, rows, eps, offset, **shape)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, tiles, shape = _norm_tiles(x)
        rounds = max(1, -(-tiles // _NORM_PROGRAMS))
        d_x, parts = torch.empty_like(x), x.new_empty(-(-tiles // rounds), len(weight), dtype=torch.float32)
        _norm_backward[(len(parts),)](
            x, weight, grads[0].contiguous(), d_x, parts, rows, rounds, *ctx.constants, **shape
        )
        return d_x, parts.sum(0) if ctx.needs_input_grad[1] else None, None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """x / rms(x) * (offset + weight), over the last dimension."""
    if x.ndim == 4 and not x.is_contiguous():  # Heads that were moved before the tokens.
        return rms_norm(x.transpose(1, 2).contiguous(), weight, eps, offset).transpose(1, 2)
    out: Tensor = _RmsNorm.apply(x.contiguous(), weight, eps, offset)
    return out


@triton.jit
def _rotate_heads(
    x_ptr: tl.tensor, out_ptr: tl.tensor, token: tl.tensor, cos_1: tl.tensor, cos_2: tl.tensor, sin_1: tl.tensor,
    sin_2: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr, HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    head, column = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    start, inside = (token * HEADS + head) * WIDTH, (head < HEADS) & (column < HALF)
    first = tl.load(x_ptr + start + column, inside, 0.0).to(tl.float32)
    second = tl.load(x_ptr + start + HALF + column, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + start + column, first * cos_1 - second * sin_1, inside)
    tl.store(out_ptr + start + HALF + column, second * cos_2 + first * sin_2, inside)
    if WIDTH > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, REST_BLOCK)[None, :]
        unturned = (head < HEADS) & (rest < WIDTH)
        tl.store(out_ptr + start + rest, tl.load(x_ptr + start + rest, unturned), unturned)


@triton.jit
def _rotate(
    q_ptr: tl.tensor, k_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, q_out_ptr: tl.tensor,
    k_out_ptr: tl.tensor, Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr,
    Q_BLOCK: tl.constexpr, K_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, HALF_BLOCK)[None, :]
    angle, inside = token * 2 * HALF + column, column < HALF
    cos_1 = tl.load(cos_ptr + angle, inside, 0.0).to(tl.float32)
    cos_2 = tl.load(cos_ptr + angle + HALF, inside, 0.0).to(tl.float32)
    sin_1 = tl.load(sin_ptr + angle, inside, 0.0).to(tl.float32)
    sin_2 = tl.load(sin_ptr + angle + HALF, inside, 0.0).to(tl.float32)
    if TRANSPOSED:
        sin_1, sin_2 = -sin_2, -sin_1
    _rotate_heads(
        q_ptr, q_out_ptr, token, cos_1, cos_2, sin_1, sin_2, Q_HEADS, WIDTH, HALF, Q_BLOCK, HALF_BLOCK, REST_BLOCK
    )
    _rotate_heads(
        k_ptr, k_out_ptr, token, cos_1, cos_2, sin_1, sin_2, K_HEADS, WIDTH, HALF, K_BLOCK, HALF_BLOCK, REST_BLOCK
    )


def _rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    q, k = q.contiguous(), k.contiguous()
    (_, tokens, q_heads, width), k_heads, half = q.shape, k.shape[2], cos.shape[-1] // 2
    blocks = (1 << (size - 1).bit_length() for size in (q_heads, k_heads, half, max(1, width - 2 * half)))
    outputs = torch.empty_like(q), torch.empty_like(k)
    _rotate[(tokens,)](q, k, cos, sin, *outputs, q_heads, k_heads, width, half, *blocks, transposed)
    return outputs


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _rotated(q, k, cos, sin, transposed=False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_rotated(grads[0], grads[1], cos, sin, transposed=True), None, None


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """For [1, heads, tokens, width] and [1, tokens, turned width]. The halves of a head's turned part are paired."""
    q, k = _Rotary.apply(q.transpose(1, 2), k.transpose(1, 2), cos.contiguous(), sin.contiguous())
    return q.transpose(1, 2), k.transpose(1, 2)


@triton.jit
def _gate_and_slope(x: tl.tensor, GELU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Both activations are x * sigmoid(f(x)): GELU's tanh form has f = sqrt(8 / pi) (x + 0.044715 x^3)."""
    if GELU:
        sigmoid = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        inner_slope = 1.5957691216057308 * (1 + 0.134145 * x * x)
    else:
        sigmoid = tl.sigmoid(x)
        inner_slope = 1.0
    return x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * inner_slope


@triton.jit
def _gated_forward(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, out_ptr: tl.tensor, size: tl.tensor, GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = place < size
    gate, _ = _gate_and_slope(tl.load(gate_ptr + place, inside, 0.0).to(tl.float32), GELU)
    tl.store(out_ptr + place, gate * tl.load(up_ptr + place, inside, 0.0).to(tl.float32), inside)


@triton.jit
def _gated_backward(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, d_out_ptr: tl.tensor, d_gate_ptr: tl.tensor, d_up_ptr: tl.tensor,
    size: tl.tensor, GELU: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = place < size
    gate, slope = _gate_and_slope(tl.load(gate_ptr + place, inside, 0.0).to(tl.float32), GELU)
    d_out = tl.load(d_out_ptr + place, inside, 0.0).to(tl.float32)
    tl.store(d_gate_ptr + place, d_out * slope * tl.load(up_ptr + place, inside, 0.0).to(tl.float32), inside)
    tl.store(d_up_ptr + place, d_out * gate, inside)


def _elementwise(kernel: Any, gelu: bool, *tensors: Tensor) -> None:
    size, block = tensors[0].numel(), _VALUES_PER_PROGRAM // 4
    kernel[(-(-size // block),)](*tensors, size, gelu, block)


class _GatedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.gelu, out = gelu, torch.empty_like(gate)
        _elementwise(_gated_forward, gelu, gate, up, out)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = torch.empty_like(gate), torch.empty_like(up)
        _elementwise(_gated_backward, ctx.gelu, gate, up, grads[0].contiguous(), d_gate, d_up)
        return d_gate, d_up, None


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """activation(gate) * up, for `silu` or `gelu_tanh`."""
    out: Tensor = _GatedActivation.apply(gate.contiguous(), up.contiguous(), activation == "gelu_tanh")
    return out
