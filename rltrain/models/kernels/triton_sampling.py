"""Draws tokens from logits on a GPU, in two launches and one pass over the vocabulary.

A uniform draw is located on the cumulative distribution, first among blocks of the vocabulary and then within one. A
block's weight is an fp32 sum, good to its last bits however small it is. Only the running totals need fp64: in fp32, a
total near 1 would round the rarest tokens' shares away.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def sample(logits: Tensor, rows: Tensor, temperatures: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """For each i, the token of `logits[rows[i]]` at the quantile `draws[i]`, and its log-prob.

    A temperature of 0 takes the first most likely token. Logits that are no distribution give a log-prob of NaN.
    """
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    count, vocabulary = len(rows), logits.shape[1]
    blocks = triton.cdiv(vocabulary, _BLOCK)
    peaks, totals = logits.new_empty(2, count, blocks, dtype=torch.float32)
    tokens, logprobs = rows.new_empty(count, dtype=torch.long), logits.new_empty(count, dtype=torch.float32)
    inputs = logits, logits.stride(0), rows, temperatures, peaks, totals
    _weigh_block[count, blocks](*inputs, VOCABULARY=vocabulary, BLOCK=_BLOCK)
    padded = triton.next_power_of_2(blocks)
    _draw_token[(count,)](*inputs, draws, tokens, logprobs, VOCABULARY=vocabulary, BLOCK=_BLOCK, BLOCKS=padded)
    return tokens, logprobs


@triton.jit
def _load_block(logits: tl.tensor, block: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    ids = block * BLOCK + tl.arange(0, BLOCK)
    return tl.load(logits + ids, mask=ids < VOCABULARY, other=float("-inf")).to(tl.float32)


@triton.jit
def _log_weights(logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Relative to `peak`. The log-probs of greedy decoding are those at a temperature of 1."""
    return (logits - tl.where(peak == float("-inf"), 0.0, peak)) / tl.where(temperature == 0, 1.0, temperature)


@triton.jit
def _locate(weights: tl.tensor, quantile: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The entry that holds a quantile of the weights, and the quantile within it. Never one without weight."""
    weights = weights.to(tl.float64)
    entries, point = tl.arange(0, SIZE), quantile * tl.sum(weights, 0)
    starts = tl.cumsum(weights, 0) - weights
    first = tl.min(tl.where(weights > 0, entries, SIZE - 1), 0)
    chosen = tl.max(tl.where((weights > 0) & (starts <= point), entries, first), 0)
    return chosen, tl.sum(tl.where(entries == chosen, (point - starts) / weights, 0.0), 0)


@triton.jit(do_not_specialize_on_alignment=["rows", "temperatures", "totals"])
def _weigh_block(
    logits: tl.tensor, stride: tl.tensor, rows: tl.tensor, temperatures: tl.tensor, peaks: tl.tensor, totals: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    sequence, block = tl.program_id(0), tl.program_id(1)
    own = _load_block(logits + tl.load(rows + sequence).to(tl.int64) * stride, block, VOCABULARY, BLOCK)
    peak, temperature = tl.max(own, 0), tl.load(temperatures + sequence).to(tl.float32)
    result = sequence * tl.num_programs(1) + block
    tl.store(peaks + result, peak)
    tl.store(totals + result, tl.sum(tl.exp(_log_weights(own, peak, temperature)), 0))


@triton.jit(do_not_specialize_on_alignment=["rows", "temperatures", "totals", "draws"])
def _draw_token(
    logits: tl.tensor, stride: tl.tensor, rows: tl.tensor, temperatures: tl.tensor, peaks: tl.tensor, totals: tl.tensor,
    draws: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, blocks = tl.program_id(0), tl.arange(0, BLOCKS)
    count: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    logits += tl.load(rows + sequence).to(tl.int64) * stride
    temperature = tl.load(temperatures + sequence).to(tl.float32)
    block_peaks = tl.load(peaks + sequence * count + blocks, mask=blocks < count, other=float("-inf"))
    block_totals = tl.load(totals + sequence * count + blocks, mask=blocks < count, other=0.0)
    peak = tl.max(block_peaks, 0)
    block_weights = block_totals * tl.exp(_log_weights(block_peaks, peak, temperature))

    # Greedy decoding is the quantile 0 of the most likely tokens.
    least = tl.where(temperature == 0, peak, float("-inf"))
    quantile = tl.where(temperature == 0, 0.0, tl.load(draws + sequence))
    block, quantile = _locate(tl.where(block_peaks < least, 0.0, block_weights), quantile, BLOCKS)
    own = _load_block(logits, block, VOCABULARY, BLOCK)
    weights = tl.exp(_log_weights(own, tl.max(own, 0), temperature))
    offset, _ = _locate(tl.where(own < least, 0.0, weights), quantile, BLOCK)
    # Even after NaN, the token is one that the next step can read.
    token = tl.minimum(block * BLOCK + offset, VOCABULARY - 1)
    log_weight = _log_weights(tl.load(logits + token).to(tl.float32), peak, temperature)
    tl.store(tokens + sequence, token)
    tl.store(logprobs + sequence, log_weight - tl.log(tl.sum(block_weights, 0)))
