"""Paged attention in plain torch: each query reads its row's keys and values from wherever they are in the cache."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from rltrain.models.attention import AttentionOptions
from rltrain.models.kernels.triton_support import triton_obstacle

# The most keys' elements that are gathered at once. On a CPU, they then stay in its cache.
_GATHERED = {"cpu": 2**19, "cuda": 2**26}


def write(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """Stores k and v, [tokens, key heads, dim], in those `slots` of a layer's keys and values."""
    keys[slots], values[slots] = k, v


def paged_attention(
    q: Tensor, keys: Tensor, values: Tensor, table: Tensor, rows: Tensor, lengths: Tensor, options: AttentionOptions
) -> Tensor:
    """Query i, of [queries, heads, dim], sees the slots `table[rows[i], :lengths[i]]`. Its own is the last.

    `keys` and `values` are [slots, key heads, dim]. Several queries may have the same row.
    """
    # Rows of about one length go together, so that little padding is gathered.
    lengths, order = lengths.sort(descending=True, stable=True)
    widths = lengths.clamp(max=options.window or table.shape[1]).tolist()
    output, start = q.new_empty(*q.shape[:2], values.shape[2]), 0
    while start < len(q):
        width = widths[start]
        block = slice(start, start + max(1, _GATHERED[q.device.type] // (width * keys[0].numel())))
        own, columns = order[block], lengths[block, None] + torch.arange(-width, 0, device=q.device)
        # A shorter row repeats its first slot, which is masked. An unwritten slot may hold NaN, which no mask hides.
        slots = table[rows[own, None], columns.clamp(min=0)]
        output[own] = _attend(q[own], keys, values, slots, (columns >= 0)[:, None, None], options)
        start = block.stop
    return output


def _attend(
    q: Tensor, keys: Tensor, values: Tensor, slots: Tensor, visible: Tensor, options: AttentionOptions
) -> Tensor:
    k, v = (x.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2) for x in (keys, values))
    # The heads that share a key head act as its queries, so no key is repeated.
    grouped = q.unflatten(1, (k.shape[1], -1))
    if options.softcap is None and options.sinks is None:
        return scaled_dot_product_attention(grouped, k, v, visible, scale=options.scale).flatten(1, 2)
    scores = grouped.float() @ k.float().mT * (q.shape[-1] ** -0.5 if options.scale is None else options.scale)
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores.masked_fill_(~visible, -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.float().view(*grouped.shape[1:3], 1).expand(len(q), -1, -1, -1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(-1)[..., : slots.shape[1]]
    output: Tensor = weights @ v.float()
    return output.flatten(1, 2).to(q.dtype)


@dataclass(frozen=True)
class PagedKernels:
    """The functions through which a forward pass uses the cache. These two define what faster ones must compute."""

    write: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None] = write
    attention: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, AttentionOptions], Tensor] = paged_attention
    forwards: Mapping[nn.Module, Callable[..., Any]] = field(default_factory=dict)
    """What some of the model's modules run instead of their own `forward`, in a pass of few tokens."""
    few_tokens: int = 8
    """Up to so many new tokens of a prompt go through `attention` too. For more, it pays to gather the row's keys."""

    @contextmanager
    def replacing_forwards(self) -> Iterator[None]:
        attributes = [vars(module) for module in self.forwards]
        before = [own.get("forward") for own in attributes]
        try:
            for own, forward in zip(attributes, self.forwards.values(), strict=True):
                own["forward"] = forward
            yield
        finally:
            for own, previous in zip(attributes, before, strict=True):
                own.pop("forward", None)
                if previous:
                    own["forward"] = previous


def choose_kernels(device: torch.device) -> PagedKernels:
    if device.type != "cuda" or triton_obstacle():
        return PagedKernels()
    from rltrain.models.kernels import triton_attention

    return PagedKernels(triton_attention.write_cache, triton_attention.paged_attention, few_tokens=32)
