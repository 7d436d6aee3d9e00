"""Paged attention for a step of decoding, and the write to the cache that precedes it."""

import math

from rltrain.models.kernels.cpu.source.tiles import (
    COLUMNS,
    ROWS,
    add_last_products,
    add_last_weighted,
    add_products,
    add_weighted,
    gathered_pointers,
    row_pointers,
    spill,
    totals,
    zero_tile,
)
from rltrain.models.kernels.cpu.source.vectors import (
    LANES,
    LINE,
    Floats,
    Ints,
    at,
    copy,
    exp,
    fma,
    inlined,
    is_given,
    lane,
    largest,
    load,
    maximum,
    on_stack,
    pad,
    prefetch,
    splat,
    store,
    tanh,
    total,
)

_BLOCK = 64
_PADDED_BLOCK = _BLOCK + LANES
_new_scores, _new_factors = on_stack(ROWS * _PADDED_BLOCK), on_stack(ROWS)


def write_slots(
    begin: int, end: int, slots: Ints, heads: int, dim: int,
    source: Floats, source_token: int, source_head: int, pool: Floats, pool_slot: int, pool_head: int,
) -> None:  # fmt: skip
    """pool[slots] = source. A task is a token. Each pointer is followed by its strides."""
    for token in range(begin, end):
        for head in range(heads):
            own = at(source, token * source_token + head * source_head)
            copy(own, at(pool, slots[token] * pool_slot + head * pool_head), dim)


def paged_attention(
    begin: int, end: int, parts: int, queries: int, key_heads: int, group: int, dim: int, value_dim: int,
    q: Floats, q_token: int, q_head: int, keys: Floats, key_slot: int, key_head: int,
    values: Floats, value_slot: int, value_head: int, table: Ints, table_row: int, rows: Ints, lengths: Ints,
    window: int, sinks: Floats, output: Floats, peaks: Floats, sums: Floats, scale: float, softcap: float,
) -> None:  # fmt: skip
    """A task is one of `parts` equal shares of the work. `peaks` and `sums`, [queries, heads], are scratch space.

    A unit is a query with one key head, and the `group` heads that share it. All units read a block of positions before
    any reads the next, with an online softmax. So a prefix that rows share comes from memory once, however long it is.
    """
    first_unit = _first_unit(begin, parts, queries, key_heads, lengths, window)
    end_unit = _first_unit(end, parts, queries, key_heads, lengths, window)
    first_position, end_position = 2**62, 0
    for unit in range(first_unit, end_unit):
        length = lengths[unit // key_heads]
        first_position, end_position = min(first_position, max(0, length - window)), max(end_position, length)
    for head in range(first_unit * group, end_unit * group):
        peaks[head] = sinks[head % (key_heads * group)] if is_given(sinks) else -math.inf
        sums[head] = 1.0 if is_given(sinks) else 0.0
        for index in range(0, value_dim, LANES):
            store(at(output, head * value_dim), index, value_dim, splat(0))

    scores, factors = _new_scores(), _new_factors()
    for block in range(first_position // _BLOCK * _BLOCK, end_position, _BLOCK):
        for unit in range(first_unit, end_unit):
            query, own = unit // key_heads, unit % key_heads
            start = max(block, lengths[query] - window)
            count = min(block + _BLOCK, lengths[query]) - start
            if count <= 0:
                continue
            slots = at(table, rows[query] * table_row + start)
            own_keys, own_values = at(keys, own * key_head), at(values, own * value_head)
            next_unit = min(unit + 1, end_unit - 1)
            next_query, next_own = next_unit // key_heads, next_unit % key_heads
            next_slots, next_keys = at(table, rows[next_query] * table_row + start), at(keys, next_own * key_head)
            for member in range(0, group, ROWS):
                heads, head = min(ROWS, group - member), unit * group + member
                own_q = row_pointers(at(q, query * q_token + (own * group + member) * q_head), q_head, heads)
                _score(own_q, dim, own_keys, key_slot, slots, count, scores, own_values, value_slot, value_dim)
                for i in range(heads):
                    own_scores = at(scores, i * _PADDED_BLOCK)
                    factors[i] = _softmax(own_scores, count, scale, softcap, at(peaks, head + i), at(sums, head + i))
                _add_values(
                    at(output, head * value_dim), heads, factors, scores, own_values, value_slot, value_dim, slots,
                    count, next_keys, key_slot, dim, next_slots,
                )  # fmt: skip

    for head in range(first_unit * group, end_unit * group):
        result = at(output, head * value_dim)
        for index in range(0, value_dim, LANES):
            store(result, index, value_dim, load(result, index, value_dim) / splat(sums[head]))


@inlined
def _first_unit(part: int, parts: int, queries: int, key_heads: int, lengths: Ints, window: int) -> int:
    work = 0
    for query in range(queries):
        work += min(lengths[query], window) * key_heads
    before, unit = 0, 0
    while before * parts < work * part:
        before, unit = before + min(lengths[unit // key_heads], window), unit + 1
    return unit


@inlined
def _prefetch_row(row: Floats, size: int) -> None:
    for index in range(0, size, 4 * LINE):  # A head is seldom narrower, and a loop for each line costs a fifth.
        for line in range(4):
            prefetch(at(row, index + line * LINE))


@inlined
def _score(
    q: tuple[Floats, ...], dim: int, keys: Floats, key_slot: int, slots: Ints, count: int, scores: Floats,
    values: Floats, value_slot: int, value_dim: int,
) -> None:  # fmt: skip
    """scores[i, t] = q[i] . keys[slots[t]]. Meanwhile it prefetches those slots' values."""
    whole = dim // LANES * LANES
    for token in range(0, count, COLUMNS):
        for ahead in range(token, min(token + COLUMNS, count)):
            _prefetch_row(at(values, slots[ahead] * value_slot), value_dim)
        columns, tile = gathered_pointers(keys, key_slot, at(slots, token), count - token), zero_tile()
        for index in range(0, whole, LANES):
            tile = add_products(tile, q, columns, index)
        if whole < dim:
            tile = add_last_products(tile, q, columns, whole, dim - whole)
        products = totals(tile)
        for i in range(ROWS):
            for j in range(COLUMNS):
                scores[i * _PADDED_BLOCK + token + j] = products[i * COLUMNS + j]


@inlined
def _softmax(scores: Floats, count: int, scale: float, softcap: float, peak: Floats, weight_sum: Floats) -> float:
    """Turns scores into weights relative to the new peak. Returns the factor for what was summed under the old one."""
    highest = splat(peak[0])
    for index in range(0, count, LANES):
        scaled = load(scores, index, index + LANES) * splat(scale)
        if softcap:
            scaled = tanh(scaled / splat(softcap)) * splat(softcap)
        scaled = pad(scaled, count - index, -math.inf)
        store(scores, index, index + LANES, scaled)
        highest = maximum(highest, scaled)
    new_peak, added = largest(highest), splat(0)
    for index in range(0, count, LANES):
        weights = exp(load(scores, index, index + LANES) - splat(new_peak))
        store(scores, index, index + LANES, weights)
        added = added + weights
    factor: float = lane(exp(splat(peak[0] - new_peak)), 0)
    peak[0], weight_sum[0] = new_peak, weight_sum[0] * factor + total(added)
    return factor


@inlined
def _add_values(
    output: Floats, heads: int, factors: Floats, weights: Floats, values: Floats, value_slot: int, value_dim: int,
    slots: Ints, count: int, next_keys: Floats, key_slot: int, dim: int, next_slots: Ints,
) -> None:  # fmt: skip
    """output[i] = output[i] * factors[i] + weights[i] @ values[slots]. Meanwhile it prefetches the next unit's keys."""
    own_weights = row_pointers(weights, _PADDED_BLOCK, heads)
    for first in range(0, value_dim, COLUMNS * LANES):
        tile, left = zero_tile(), value_dim - first
        for token in range(count):
            if first == 0:
                _prefetch_row(at(next_keys, next_slots[token] * key_slot), dim)
            value = at(values, slots[token] * value_slot + first)
            if left >= COLUMNS * LANES:
                tile = add_weighted(tile, own_weights, token, value)
            else:
                tile = add_last_weighted(tile, own_weights, token, value, left)
        added = spill(tile)
        for i in range(ROWS):
            for j in range(COLUMNS):
                if i < heads:
                    result = at(output, i * value_dim + first)
                    before, new = load(result, j * LANES, left), load(at(added, (i * COLUMNS + j) * LANES), 0, LANES)
                    store(result, j * LANES, left, fma(before, splat(factors[i]), new))
