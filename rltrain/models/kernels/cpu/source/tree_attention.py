"""Flash attention over a prefix tree, forwards and backwards. A task is one of the queries' heads.

A block of queries meets its keys a block at a time. Scores are kept transposed, a row for each key and a lane for each
query, so that the softmax needs no sum across lanes. Tensors are [tokens, heads, dim].

Block i's keys are the nodes `seen[starts[i]:starts[i + 1]]`. `tree` has three rows of `nodes` floats: each node's
number, its end and its position. `scratch` has, for each head, `block` times (5 dim + 2 block + 2) floats.
"""

from rltrain.models.kernels.cpu.source.tiles import (
    COLUMNS,
    ROWS,
    add_last_weighted,
    add_weighted,
    row_pointers,
    spill,
    zero_tile,
)
from rltrain.models.kernels.cpu.source.vectors import (
    LANES,
    Floats,
    Longs,
    at,
    copy,
    exp,
    fma,
    inlined,
    load,
    maximum,
    splat,
    store,
)

# A hidden score is at most `_HIDDEN`, so its weight is 0 even before its query has seen any key.
_HIDDEN, _NO_PEAK = -1e30, -1e25
_TILE_WIDTH = COLUMNS * LANES


def tree_attention(
    begin: int, end: int, q: Floats, k: Floats, v: Floats, seen: Longs, starts: Longs, tree: Floats, scratch: Floats,
    queries: int, nodes: int, heads: int, group: int, dim: int, block: int, window: int, scale: float,
    output: Floats, peaks: Floats, totals: Floats,
) -> None:  # fmt: skip
    """A query's weights are exp(score - peak) / total. `peaks` and `totals` are [heads, queries]."""
    stride, key_stride, area = heads * dim, heads // max(group, 1) * dim, block * dim
    for head in range(begin, end):
        q_t = at(scratch, head * block * (5 * dim + 2 * block + 2))
        sums_t, keys, values, scores = at(q_t, area), at(q_t, 2 * area), at(q_t, 3 * area), at(q_t, 5 * area)
        peak, total = at(scores, 2 * block * block), at(scores, 2 * block * block + block)
        shared = head // max(group, 1) * dim
        for index in range((queries + block - 1) // max(block, 1)):
            first = index * block
            rows, place = min(block, queries - first), first * stride + head * dim
            _transpose(at(q, place), stride, rows, dim, scale, q_t, block)
            _fill(sums_t, area, 0)
            _fill(peak, block, _NO_PEAK)
            _fill(total, block, 0)
            left, chosen = starts[index + 1] - starts[index], at(seen, starts[index])
            while left > 0:
                count = min(block, left)
                _gather(at(k, shared), key_stride, chosen, count, dim, keys)
                _gather(at(v, shared), key_stride, chosen, count, dim, values)
                _product(scores, block, False, keys, dim, 1, q_t, block, count, block, dim)
                _hide(scores, block, chosen, count, tree, nodes, nodes - queries + first, window)
                _advance_softmax(scores, block, count, peak, total, sums_t, dim)
                _product(sums_t, block, True, values, 1, dim, scores, block, dim, block, count)
                left, chosen = left - count, at(chosen, count)
            for row in range(rows):
                inverse = 1 / total[row]
                for feature in range(dim):
                    output[place + row * stride + feature] = sums_t[feature * block + row] * inverse
            copy(peak, at(peaks, head * queries + first), rows)
            copy(total, at(totals, head * queries + first), rows)


def tree_attention_backward(
    begin: int, end: int, q: Floats, k: Floats, v: Floats, seen: Longs, starts: Longs, tree: Floats, scratch: Floats,
    queries: int, nodes: int, heads: int, group: int, dim: int, block: int, window: int, scale: float,
    d_output: Floats, log_totals: Floats, deltas: Floats, d_q: Floats, d_k: Floats, d_v: Floats,
) -> None:  # fmt: skip
    """`deltas` are each output's product with its gradient, [heads, queries] as `log_totals` are.

    It adds to `d_k` and `d_v`, which are [heads, nodes, dim], so that no two threads write one place.
    """
    stride, key_stride, area = heads * dim, heads // max(group, 1) * dim, block * dim
    for head in range(begin, end):
        q_t = at(scratch, head * block * (5 * dim + 2 * block + 2))
        d_q_t, keys, values, d_output_t = at(q_t, area), at(q_t, 2 * area), at(q_t, 3 * area), at(q_t, 4 * area)
        weights, d_scores = at(q_t, 5 * area), at(q_t, 5 * area + block * block)
        shared = head // max(group, 1) * dim
        for index in range((queries + block - 1) // max(block, 1)):
            first = index * block
            rows, place = min(block, queries - first), first * stride + head * dim
            log_total, delta = at(log_totals, head * queries + first), at(deltas, head * queries + first)
            _transpose(at(q, place), stride, rows, dim, scale, q_t, block)
            _transpose(at(d_output, place), stride, rows, dim, 1, d_output_t, block)
            _fill(d_q_t, area, 0)
            left, chosen = starts[index + 1] - starts[index], at(seen, starts[index])
            while left > 0:
                count = min(block, left)
                _gather(at(k, shared), key_stride, chosen, count, dim, keys)
                _gather(at(v, shared), key_stride, chosen, count, dim, values)
                _product(weights, block, False, keys, dim, 1, q_t, block, count, block, dim)
                _hide(weights, block, chosen, count, tree, nodes, nodes - queries + first, window)
                _product(d_scores, block, False, values, dim, 1, d_output_t, block, count, block, dim)
                _through_softmax(weights, d_scores, block, count, log_total, delta, rows, scale)
                _product(d_q_t, block, True, keys, 1, dim, d_scores, block, dim, block, count)
                # The keys and values have been used, so their gradients take their place.
                _product(keys, dim, False, d_scores, block, 1, at(q, place), stride, count, dim, rows)
                _product(values, dim, False, weights, block, 1, at(d_output, place), stride, count, dim, rows)
                _scatter_add(keys, chosen, count, dim, at(d_k, head * nodes * dim))
                _scatter_add(values, chosen, count, dim, at(d_v, head * nodes * dim))
                left, chosen = left - count, at(chosen, count)
            for row in range(rows):
                for feature in range(dim):
                    d_q[place + row * stride + feature] = d_q_t[feature * block + row]


@inlined
def _product(
    c: Floats, c_stride: int, adds: bool, a: Floats, a_stride: int, a_step: int, b: Floats, b_stride: int,
    rows: int, columns: int, inner: int,
) -> None:  # fmt: skip
    """c = a @ b, or c += a @ b. Neighbours in a row of `a` are `a_step` apart, so it may be transposed."""
    for column in range(0, columns, _TILE_WIDTH):
        left = columns - column
        for row in range(0, rows, ROWS):
            factors, tile = row_pointers(at(a, row * a_stride), a_stride, rows - row), zero_tile()
            if left >= _TILE_WIDTH:
                for i in range(inner):
                    tile = add_weighted(tile, factors, i * a_step, at(b, i * b_stride + column))
            else:
                for i in range(inner):
                    tile = add_last_weighted(tile, factors, i * a_step, at(b, i * b_stride + column), left)
            sums = spill(tile)
            for i in range(ROWS):
                if row + i < rows:
                    own = at(c, (row + i) * c_stride + column)
                    for j in range(COLUMNS):
                        new = load(at(sums, (i * COLUMNS + j) * LANES), 0, LANES)
                        store(own, j * LANES, left, new + load(own, j * LANES, left) if adds else new)


@inlined
def _hide(
    scores: Floats, block: int, chosen: Longs, count: int, tree: Floats, nodes: int, first: int, window: int
) -> None:
    """A key is visible to the nodes from itself to its end, within the window. The first query is node `first`."""
    ends, positions = at(tree, nodes), at(tree, 2 * nodes)
    for row in range(count):
        key, own = chosen[row], at(scores, row * block)
        if key <= first and ends[key] >= first + block and window >= nodes:
            continue
        number, last, furthest = splat(key), splat(ends[key] - 1), splat(positions[key] + window - 1)
        for lane in range(0, block, LANES):
            query, position = load(tree, first + lane, nodes), load(positions, first + lane, nodes)
            outside = maximum(maximum(number - query, query - last), maximum(position - furthest, splat(0)))
            store(own, lane, block, fma(outside, splat(_HIDDEN), load(own, lane, block)))


@inlined
def _advance_softmax(
    scores: Floats, block: int, count: int, peak: Floats, total: Floats, sums_t: Floats, dim: int
) -> None:
    """Turns scores into weights under the new peaks, and rescales what was summed under the old ones."""
    for lane in range(0, block, LANES):
        old = new = load(peak, lane, block)
        for row in range(count):
            new = maximum(new, load(at(scores, row * block), lane, block))
        added, factor = splat(0), exp(old - new)
        for row in range(count):
            weight = exp(load(at(scores, row * block), lane, block) - new)
            store(at(scores, row * block), lane, block, weight)
            added = added + weight
        store(peak, lane, block, new)
        store(total, lane, block, fma(load(total, lane, block), factor, added))
        for feature in range(dim):
            own = at(sums_t, feature * block)
            store(own, lane, block, load(own, lane, block) * factor)


@inlined
def _through_softmax(
    scores: Floats, gradients: Floats, block: int, count: int, log_total: Floats, delta: Floats, rows: int, scale: float
) -> None:
    """Turns scores into weights, and the weights' gradients into those of the unscaled scores."""
    for lane in range(0, block, LANES):
        own_total, own_delta = load(log_total, lane, rows), load(delta, lane, rows)
        for row in range(count):
            score, gradient = at(scores, row * block), at(gradients, row * block)
            weight = exp(load(score, lane, block) - own_total)
            store(score, lane, block, weight)
            store(gradient, lane, block, weight * (load(gradient, lane, block) - own_delta) * splat(scale))


@inlined
def _fill(row: Floats, size: int, value: float) -> None:
    for index in range(0, size, LANES):
        store(row, index, size, splat(value))


@inlined
def _transpose(source: Floats, stride: int, rows: int, dim: int, scale: float, result: Floats, block: int) -> None:
    """Into [dim, block], scaled, and padded with zeros."""
    if rows < block:
        _fill(result, dim * block, 0)
    for row in range(rows):
        for feature in range(dim):
            result[feature * block + row] = source[row * stride + feature] * scale


@inlined
def _gather(source: Floats, stride: int, chosen: Longs, count: int, dim: int, result: Floats) -> None:
    for row in range(count):
        copy(at(source, chosen[row] * stride), at(result, row * dim), dim)


@inlined
def _scatter_add(source: Floats, chosen: Longs, count: int, dim: int, total: Floats) -> None:
    for row in range(count):
        own, added = at(total, chosen[row] * dim), at(source, row * dim)
        for index in range(0, dim, LANES):
            store(own, index, dim, load(own, index, dim) + load(added, index, dim))
