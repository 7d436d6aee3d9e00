"""Paged attention for one decode step, and the write to its KV cache, in Triton.

A row's keys are divided among several programs, so that few rows still fill the GPU (flash-decoding). A second kernel
adds their results in a fixed order. The grids depend on shapes alone, so a CUDA graph can hold both launches.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from rltrain.models.attention import AttentionOptions

# The least that each side of a `tl.dot` may be.
_MIN_BLOCK = 16


@dataclass(frozen=True)
class Tuning:
    """How the work is divided. Only the last bits of the result depend on it."""

    block_bytes: int = 2**14
    """Of the keys, or the values, that a program reads at once."""
    warps: int = 4
    stages: int = 3
    programs: int = 2048
    """About how many to launch: several for each multiprocessor, so that long rows do not end last and alone."""
    min_split_keys: int = 128
    max_splits: int = 32


TUNING = Tuning()


def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    options: AttentionOptions,
    tuning: Tuning = TUNING,
) -> Tensor:
    """Query i, of [rows, heads, dim], attends to the slots `table[rows[i], :lengths[i]]` of [slots, kv heads, dim]."""
    q = _dense_heads(q)
    (count, heads, key_dim), (_, kv_heads, value_dim) = q.shape, values.shape
    group = heads // kv_heads
    head_blocks = kv_heads * triton.cdiv(group, _MIN_BLOCK)
    splits = min(triton.next_power_of_2(triton.cdiv(tuning.programs, count * head_blocks)), tuning.max_splits)
    key_block, value_block = (max(_MIN_BLOCK, triton.next_power_of_2(dim)) for dim in (key_dim, value_dim))
    head_bytes = max(key_block, value_block) * q.element_size()
    block = min(max(_MIN_BLOCK, tuning.block_bytes // head_bytes), 128)
    # Wider heads than fit a block leave no shared memory for reading ahead.
    stages = tuning.stages if block * head_bytes <= tuning.block_bytes else 1

    partial = q.new_empty(count, heads, splits, value_dim, dtype=torch.float32)
    log_totals = q.new_empty(count, heads, splits, dtype=torch.float32)
    output = q.new_empty(count, heads, value_dim)
    scale = key_dim**-0.5 if options.scale is None else float(options.scale)
    shared = {"HEADS": heads, "SPLITS": splits, "VALUE_DIM": value_dim, "VALUE_BLOCK": value_block}
    _attend_to_split[count * head_blocks, splits](
        q, keys, values, table, rows, lengths, partial, log_totals,
        *q.stride()[:2], *keys.stride()[:2], *values.stride()[:2], table.stride(0),
        SCALE=scale, WINDOW=options.window, SOFTCAP=options.softcap,
        GROUP=group, HEAD_BLOCK=_MIN_BLOCK, KEY_DIM=key_dim, KEY_BLOCK=key_block,
        BLOCK=block, MIN_SPLIT_KEYS=tuning.min_split_keys, **shared, num_warps=tuning.warps, num_stages=stages,
    )  # fmt: skip
    _join_splits[(count * heads,)](partial, log_totals, options.sinks, output, **shared, num_warps=1 + (splits > 8))
    return output


def write_cache(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """Does `keys[slots] = k` and `values[slots] = v` in one launch."""
    k, v = _dense_heads(k), _dense_heads(v)
    (count, kv_heads, key_dim), value_dim = k.shape, v.shape[2]
    _write_head[count, kv_heads](
        keys, values, slots, k, v, *keys.stride()[:2], *values.stride()[:2], *k.stride()[:2], *v.stride()[:2],
        KEY_DIM=key_dim, VALUE_DIM=value_dim, BLOCK=triton.next_power_of_2(max(key_dim, value_dim)), num_warps=1,
    )  # fmt: skip


def _dense_heads(x: Tensor) -> Tensor:
    return x if x.stride(2) == 1 else x.contiguous()


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["rows", "lengths"])
def _attend_to_split(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, table: tl.tensor, rows: tl.tensor, lengths: tl.tensor,
    partial: tl.tensor, log_totals: tl.tensor,
    q_row_stride: tl.tensor, q_head_stride: tl.tensor, key_slot_stride: tl.tensor, key_head_stride: tl.tensor,
    value_slot_stride: tl.tensor, value_head_stride: tl.tensor, table_stride: tl.tensor,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_BLOCK: tl.constexpr,
    KEY_DIM: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_DIM: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr, SPLITS: tl.constexpr, MIN_SPLIT_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the attention of some heads that share a key head, over one split of a row's keys, and its log-sum-exp.

    Neighbouring programs read the same positions of neighbouring rows, so a shared prefix comes from the L2 cache.
    """
    blocks_in_group: tl.constexpr = (GROUP + HEAD_BLOCK - 1) // HEAD_BLOCK
    kv_heads: tl.constexpr = HEADS // GROUP
    program, split = tl.program_id(0), tl.program_id(1)
    query = (program // (blocks_in_group * kv_heads)).to(tl.int64)
    kv_head = (program // blocks_in_group % kv_heads).to(tl.int64)
    in_group = program % blocks_in_group * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    heads, real_heads = kv_head * GROUP + in_group, in_group < GROUP
    results = (query * HEADS + heads) * SPLITS + split

    length = tl.load(lengths + query).to(tl.int32)
    row = tl.load(rows + query).to(tl.int64)
    first = 0 if WINDOW is None else tl.maximum(length - WINDOW, 0)
    split_keys = tl.cdiv(tl.maximum(tl.cdiv(length - first, SPLITS), MIN_SPLIT_KEYS), BLOCK) * BLOCK
    start = first + split * split_keys
    end = tl.minimum(start + split_keys, length)
    if start >= end:
        tl.store(log_totals + results, float("-inf"), mask=real_heads)
        return

    key_dims, value_dims = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    q += query * q_row_stride + heads[:, None] * q_head_stride + key_dims
    queries = tl.load(q, mask=real_heads[:, None] & (key_dims < KEY_DIM), other=0.0)
    table += row * table_stride
    keys += kv_head * key_head_stride
    values += kv_head * value_head_stride

    peak = tl.full([HEAD_BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([HEAD_BLOCK], tl.float32)
    weighted = tl.zeros([HEAD_BLOCK, VALUE_BLOCK], tl.float32)
    for block_start in range(start, end, BLOCK):
        positions = block_start + tl.arange(0, BLOCK)
        seen = positions < end
        slots = tl.load(table + positions, mask=seen, other=0).to(tl.int64)[:, None]
        k = tl.load(keys + slots * key_slot_stride + key_dims, mask=seen[:, None] & (key_dims < KEY_DIM), other=0.0)
        is_value = seen[:, None] & (value_dims < VALUE_DIM)
        v = tl.load(values + slots * value_slot_stride + value_dims, mask=is_value, other=0.0)
        # Without "ieee", fp32 operands would be rounded to tf32.
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * SCALE
        if SOFTCAP is not None:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # SOFTCAP * tanh(scores / SOFTCAP)
        scores = tl.where(seen[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak

    tl.store(log_totals + results, peak + tl.log(total), mask=real_heads)
    is_result = real_heads[:, None] & (value_dims < VALUE_DIM)
    tl.store(partial + results[:, None] * VALUE_DIM + value_dims, weighted / total[:, None], mask=is_result)


@triton.jit
def _join_splits(
    partial: tl.tensor, log_totals: tl.tensor, sinks: tl.tensor, output: tl.tensor,
    HEADS: tl.constexpr, SPLITS: tl.constexpr, VALUE_DIM: tl.constexpr, VALUE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one head of one row: the mean of its splits' results, each weighted by its share of the softmax."""
    head = tl.program_id(0).to(tl.int64)
    splits, dims = head * SPLITS + tl.arange(0, SPLITS), tl.arange(0, VALUE_BLOCK)
    log_total = tl.load(log_totals + splits)
    peak = tl.max(log_total, 0)
    weights = tl.exp(log_total - peak)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head % HEADS).to(tl.float32) - peak)
    written = (log_total != float("-inf"))[:, None] & (dims < VALUE_DIM)[None, :]
    results = tl.load(partial + splits[:, None] * VALUE_DIM + dims[None, :], mask=written, other=0.0)
    tl.store(output + head * VALUE_DIM + dims, tl.sum(results * weights[:, None], 0) / total, mask=dims < VALUE_DIM)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _write_head(
    keys: tl.tensor, values: tl.tensor, slots: tl.tensor, k: tl.tensor, v: tl.tensor,
    key_slot_stride: tl.tensor, key_head_stride: tl.tensor, value_slot_stride: tl.tensor, value_head_stride: tl.tensor,
    k_row_stride: tl.tensor, k_head_stride: tl.tensor, v_row_stride: tl.tensor, v_head_stride: tl.tensor,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    key = tl.load(k + row * k_row_stride + head * k_head_stride + dims, mask=dims < KEY_DIM)
    value = tl.load(v + row * v_row_stride + head * v_head_stride + dims, mask=dims < VALUE_DIM)
    tl.store(keys + slot * key_slot_stride + head * key_head_stride + dims, key, mask=dims < KEY_DIM)
    tl.store(values + slot * value_slot_stride + head * value_head_stride + dims, value, mask=dims < VALUE_DIM)
