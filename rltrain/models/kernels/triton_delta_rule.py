"""A decode step of linear attention in two Triton kernels, which read and write each state once, where it lies."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rltrain.models.linear_attention.layer import NORM_EPSILON, DeltaRuleInputs, RecurrentState

_CHANNELS_PER_PROGRAM = 512
_VALUES_PER_PROGRAM = 32


@triton.jit
def _convolve(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, state_ptr: tl.tensor, slots_ptr: tl.tensor, out_ptr: tl.tensor,
    CHANNELS: tl.constexpr, REACH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, weights = channel < CHANNELS, weight_ptr + channel * (REACH + 1)
    state = state_ptr + tl.load(slots_ptr + row).to(tl.int64) * REACH * CHANNELS + channel
    newer = tl.load(x_ptr + row * CHANNELS + channel, inside, 0.0).to(tl.float32)
    total = newer * tl.load(weights + REACH, inside, 0.0).to(tl.float32)
    for age in tl.static_range(1, REACH + 1):
        older = tl.load(state + (REACH - age) * CHANNELS, inside, 0.0)
        tl.debug_barrier()  # Several threads may hold one channel, and all must have read it.
        tl.store(state + (REACH - age) * CHANNELS, newer, inside)
        total += older * tl.load(weights + REACH - age, inside, 0.0).to(tl.float32)
        newer = older
    total = total.to(out_ptr.dtype.element_ty).to(tl.float32)  # The trainer's convolution rounds here too.
    tl.store(out_ptr + row * CHANNELS + channel, total * tl.sigmoid(total), inside)


@triton.jit
def _delta_rule(
    qkv_ptr: tl.tensor, log_decay_ptr: tl.tensor, beta_ptr: tl.tensor, state_ptr: tl.tensor, slots_ptr: tl.tensor,
    out_ptr: tl.tensor, EPSILON: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(2).to(tl.int64), tl.program_id(1)
    key, value = tl.arange(0, KEY_BLOCK), tl.program_id(0) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    is_key, is_value = key < KEY_DIM, value < VALUE_DIM
    channels = qkv_ptr + row * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
    queries = channels + head // (HEADS // KEY_HEADS) * KEY_DIM + key
    q = tl.load(queries, is_key, 0.0).to(tl.float32)
    k = tl.load(queries + KEY_HEADS * KEY_DIM, is_key, 0.0).to(tl.float32)
    v = tl.load(channels + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value, is_value, 0.0).to(tl.float32)
    q *= tl.rsqrt((tl.sum(q * q) + EPSILON) * KEY_DIM)
    k *= tl.rsqrt(tl.sum(k * k) + EPSILON)

    first = (tl.load(slots_ptr + row).to(tl.int64) * HEADS + head) * KEY_DIM * VALUE_DIM
    state, inside = state_ptr + first + key[:, None] * VALUE_DIM + value[None, :], is_key[:, None] & is_value[None, :]
    matrix = tl.load(state, inside, 0.0) * tl.exp(tl.load(log_decay_ptr + row * HEADS + head))
    correction = (v - tl.sum(matrix * k[:, None], 0)) * tl.load(beta_ptr + row * HEADS + head).to(tl.float32)
    matrix += k[:, None] * correction[None, :]
    tl.store(state, matrix, inside)
    tl.store(out_ptr + (row * HEADS + head) * VALUE_DIM + value, tl.sum(matrix * q[:, None], 0), is_value)


def step(inputs: DeltaRuleInputs, states: RecurrentState, slots: Tensor) -> Tensor:
    """As `state_pool.step`."""
    qkv, weight, log_decay, beta, slots = (
        x.contiguous() for x in (inputs.qkv, inputs.conv_weight, inputs.log_decay, inputs.beta, slots)
    )
    (rows, channels), (_, heads, key_dim, value_dim) = qkv.shape, states.matrix.shape
    convolved, output = torch.empty_like(qkv), qkv.new_empty(rows, heads, value_dim)
    _convolve[rows, triton.cdiv(channels, _CHANNELS_PER_PROGRAM)](
        qkv, weight, states.conv, slots, convolved, channels, weight.shape[1] - 1, _CHANNELS_PER_PROGRAM
    )
    shape = inputs.key_heads, heads, key_dim, value_dim, triton.next_power_of_2(key_dim), _VALUES_PER_PROGRAM
    _delta_rule[triton.cdiv(value_dim, _VALUES_PER_PROGRAM), heads, rows](
        convolved, log_decay, beta, states.matrix, slots, output, NORM_EPSILON, *shape
    )
    return output
