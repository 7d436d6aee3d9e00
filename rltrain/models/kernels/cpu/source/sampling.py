"""Draws tokens from logits, by inverting the distribution function."""

import math

import numpy as np

from rltrain.models.kernels.cpu.source.vectors import (
    LANES,
    Doubles,
    Floats,
    Longs,
    Vector,
    at,
    exp,
    inlined,
    lane,
    largest,
    load,
    maximum,
    pad,
    splat,
    total,
)

# Within a block, weights are summed in fp32. Across blocks, that would round the rarest tokens' shares away.
_BLOCK = 256


def sample(
    begin: int, end: int, logits: Floats, vocabulary: int, rows: Longs, temperatures: Floats, draws: Doubles,
    tokens: Longs, log_weights: Floats, weight_sums: Doubles,
) -> None:  # fmt: skip
    """A task is a draw. Its token's log-prob is its log weight less the log of the sum of all weights."""
    for task in range(begin, end):
        own, is_greedy = at(logits, rows[task] * vocabulary), temperatures[task] == 0
        temperature = np.float32(1) if is_greedy else temperatures[task]
        highest = splat(-math.inf)
        for index in range(0, vocabulary, LANES):
            highest = maximum(highest, _logits(own, index, vocabulary))
        peak, weight_sum = largest(highest), 0.0
        for start in range(0, vocabulary, _BLOCK):
            weight_sum += _block_weight(own, start, vocabulary, peak, temperature)
        token = 0
        if is_greedy:
            while token < vocabulary - 1 and own[token] != peak:
                token += 1
        else:
            token = _locate(own, vocabulary, peak, temperature, draws[task] * weight_sum)
        tokens[task], log_weights[task], weight_sums[task] = token, (own[token] - peak) / temperature, weight_sum


@inlined
def _logits(own: Floats, index: int, vocabulary: int) -> Vector:
    return pad(load(own, index, vocabulary), vocabulary - index, -math.inf)


@inlined
def _weights(own: Floats, index: int, vocabulary: int, peak: float, temperature: float) -> Vector:
    return exp((_logits(own, index, vocabulary) - splat(peak)) / splat(temperature))


@inlined
def _block_weight(own: Floats, start: int, vocabulary: int, peak: float, temperature: float) -> float:
    weights = splat(0)
    for index in range(start, min(start + _BLOCK, vocabulary), LANES):
        weights = weights + _weights(own, index, vocabulary, peak, temperature)
    weight: float = total(weights)
    return weight


@inlined
def _locate(own: Floats, vocabulary: int, peak: float, temperature: float, point: float) -> int:
    """The last token with any weight before which the running total is at most `point`."""
    block, before_block, running = 0, 0.0, 0.0
    for start in range(0, vocabulary, _BLOCK):
        if running > point:
            break
        weight = _block_weight(own, start, vocabulary, peak, temperature)
        if weight > 0:
            block, before_block = start, running
        running += weight
    token, running = block, before_block
    for index in range(block, min(block + _BLOCK, vocabulary), LANES):
        weights = _weights(own, index, vocabulary, peak, temperature)
        for i in range(LANES):
            if lane(weights, i) > 0 and running <= point:
                token = index + i
            running += lane(weights, i)
    return token
