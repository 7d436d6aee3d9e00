"""Causal attention over a paged cache, with one call to SDPA for each group of similar requests."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_KEYS_PER_GROUP = 2048
"""A group's keys and values are copied out of their pages. The copy should stay in the processor's cache."""


@dataclass(frozen=True)
class PaddedGroup:
    """Requests with the same number of new tokens, padded to the same number of keys."""

    tokens: Tensor
    """[requests * queries]: rows of the step's flat batch."""
    slots: Tensor
    """[requests * keys]: rows of the cache."""
    visible: Tensor
    """[requests, 1, queries, keys]"""


def plan_groups(
    starts: Tensor, lengths: Tensor, blocks: Tensor, block_size: int, window: int | None
) -> list[PaddedGroup]:
    """Request i brings tokens `starts[i]:starts[i + 1]`, the last of its `lengths[i]`, which lie in `blocks[i]`."""
    starts, lengths = starts.long(), lengths.long()
    queries = starts.diff()
    keys = lengths if window is None else lengths.minimum(queries + window - 1)

    members: list[list[int]] = []
    previous = None
    for new, seen, request in sorted(zip(queries.tolist(), keys.tolist(), range(len(keys)), strict=True)):
        if new != previous or (len(members[-1]) + 1) * seen > _KEYS_PER_GROUP:
            members.append([])
        members[-1].append(request)
        previous = new

    groups = []
    for requests in members:
        rows, longest = torch.tensor(requests)[:, None], requests[-1]
        offsets = torch.arange(int(queries[longest]))
        key_at = (lengths - keys)[rows] + torch.arange(int(keys[longest]))
        distance = ((lengths - queries)[rows] + offsets)[:, None, :, None] - key_at[:, None, None, :]
        visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
        # Padding repeats the request's last key. Any other slot might hold a NaN, which a mask does not stop.
        key_at = key_at.minimum(lengths[rows] - 1)
        slots = blocks[rows, key_at // block_size].long() * block_size + key_at % block_size
        groups.append(PaddedGroup((starts[rows] + offsets).flatten(), slots.flatten(), visible))
    return groups


def attend(query: Tensor, cache: Tensor, groups: list[PaddedGroup], scale: float, output: Tensor) -> None:
    """`query` and `output` are [tokens, heads, size]. `cache` is [slots, key heads, key size + value size]."""
    size = query.shape[-1]
    for group in groups:
        requests, _, queries, keys = group.visible.shape
        pairs = cache.index_select(0, group.slots).unflatten(0, (requests, keys)).transpose(1, 2)
        rows = query.index_select(0, group.tokens).unflatten(0, (requests, queries))
        # In decoding, the heads that share a key become that key's queries, so that it is read once.
        heads = rows.view(requests, cache.shape[1], -1, size) if queries == 1 else rows.transpose(1, 2)
        mixed = scaled_dot_product_attention(
            heads, pairs[..., :size], pairs[..., size:], group.visible, scale=scale, enable_gqa=True
        )
        mixed = mixed if queries == 1 else mixed.transpose(1, 2)
        output.index_copy_(0, group.tokens, mixed.reshape(-1, *output.shape[1:]))
