"""The softmax over the vocabulary, and its gradient, each in one pass over a chunk of logits.

`softmax.py` has the same two functions in plain PyTorch, and says what they compute.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rltrain.models.softmax import LogitTransform, RowStatistics

_BLOCK = 4096


@triton.jit
def _transformed(raw: tl.tensor, scale: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    logits = raw.to(tl.float32) * scale
    if CAPPED:
        logits = softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)  # tanh
    return logits


@triton.jit
def _statistics(
    raw_ptr: tl.tensor, dropped_ptr: tl.tensor, peak_ptr: tl.tensor, log_total_ptr: tl.tensor, entropy_ptr: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, temperature: tl.tensor,
    WIDTH: tl.constexpr, CAPPED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    # The sums of e^(z - peak) and of (z - peak) e^(z - peak), which are corrected whenever the peak rises.
    peak, total, weighted = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        raw = tl.load(raw_ptr + row * WIDTH + column, column < WIDTH, 0.0)
        z = tl.where(column < WIDTH, _transformed(raw, scale, softcap, CAPPED) / temperature, -1e30)
        if dropped_ptr is not None:
            z = tl.where(tl.load(dropped_ptr + row * WIDTH + column, column < WIDTH, 1) != 0, -1e30, z)
        new_peak = tl.maximum(peak, tl.max(z, 0))
        shrink, terms = tl.exp(peak - new_peak), tl.exp(z - new_peak)
        weighted = shrink * (weighted + (peak - new_peak) * total) + tl.sum(terms * (z - new_peak), 0)
        total, peak = shrink * total + tl.sum(terms, 0), new_peak
    tl.store(peak_ptr + row, peak)
    tl.store(log_total_ptr + row, tl.log(total))
    tl.store(entropy_ptr + row, tl.log(total) - weighted / total)


@triton.jit
def _gradient(
    raw_ptr: tl.tensor, dropped_ptr: tl.tensor, out_ptr: tl.tensor, targets_ptr: tl.tensor, peak_ptr: tl.tensor,
    log_total_ptr: tl.tensor, entropy_ptr: tl.tensor, d_logprobs_ptr: tl.tensor, d_entropy_ptr: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, temperature: tl.tensor,
    WIDTH: tl.constexpr, CAPPED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits = _transformed(tl.load(raw_ptr + row * WIDTH + column, column < WIDTH, 0.0), scale, softcap, CAPPED)
    logprobs = (logits / temperature - tl.load(peak_ptr + row)) - tl.load(log_total_ptr + row)
    if dropped_ptr is not None:
        logprobs = tl.where(tl.load(dropped_ptr + row * WIDTH + column, column < WIDTH, 1) != 0, -1e4, logprobs)
    p, is_target = tl.exp(logprobs), (column == tl.load(targets_ptr + row)).to(tl.float32)
    d_z = tl.load(d_logprobs_ptr + row) * (is_target - p)
    if d_entropy_ptr is not None:
        d_z -= tl.load(d_entropy_ptr + row) * p * (logprobs + tl.load(entropy_ptr + row))
    if CAPPED:
        d_z *= 1 - (logits / softcap) * (logits / softcap)
    tl.store(out_ptr + row * WIDTH + column, d_z * (scale / temperature), column < WIDTH)


def _constants(raw: Tensor, transform: LogitTransform, temperature: float) -> tuple[Any, ...]:
    numbers = map(float, (transform.scale, transform.softcap or 1, temperature))
    return *numbers, raw.shape[1], transform.softcap is not None, _BLOCK


def _as_bytes(dropped: Tensor | None) -> Tensor | None:
    return None if dropped is None else dropped.contiguous().view(torch.uint8)


def row_statistics(
    raw: Tensor, transform: LogitTransform, temperature: float, with_entropy: bool, dropped: Tensor | None = None
) -> RowStatistics:
    found = RowStatistics(*(raw.new_empty(len(raw), dtype=torch.float32) for _ in range(3)))
    _statistics[(len(raw),)](raw, _as_bytes(dropped), *found, *_constants(raw, transform, temperature), num_warps=8)
    return found


def logit_gradient(
    raw: Tensor,
    transform: LogitTransform,
    temperature: float,
    statistics: RowStatistics,
    targets: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor | None,
    dtype: torch.dtype,
    dropped: Tensor | None = None,
) -> Tensor:
    out = raw if raw.dtype == dtype else torch.empty_like(raw, dtype=dtype)
    per_row = [None if x is None else x.contiguous() for x in (targets, *statistics, d_logprobs, d_entropy)]
    grid = len(raw), -(-raw.shape[1] // _BLOCK)
    _gradient[grid](raw, _as_bytes(dropped), out, *per_row, *_constants(raw, transform, temperature), num_warps=8)
    return out
