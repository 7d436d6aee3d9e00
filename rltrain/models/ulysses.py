"""Ulysses sequence parallelism (Jacobs et al., 2023, arXiv:2309.14509).

Each worker of a group holds a stretch of the packed row. For attention they swap, so that each holds the whole row
for some of the heads, and then they swap back.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from rltrain.models.attention import AttentionLayout, AttentionOptions
from rltrain.models.linear_attention.layer import DeltaRuleInputs, Recurrence
from rltrain.models.tree import Ints


class _Exchange(torch.autograd.Function):
    """Worker i's jth slice becomes worker j's ith."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, x = group, x.contiguous()
        result = torch.empty_like(x)
        dist.all_to_all_single(result, x, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(grads[0], ctx.group), None


class UlyssesLayout:
    """Attention over a packed row that is divided among the workers of a group."""

    def __init__(self, whole: AttentionLayout, length: int, group: dist.ProcessGroup) -> None:
        self._whole, self._length, self._group, self._size = whole, length, group, group.size()
        self._stretch = -(-length // self._size)
        self.own = np.arange(length)[group.rank() * self._stretch :][: self._stretch]
        """This worker's places in the row."""

    def padded(self, own: Ints) -> Ints:
        """The last workers' stretches are filled up with zeros."""
        return np.pad(own, (0, self._stretch - len(own)))

    def join(self, places: Tensor, size: int, values: Tensor) -> Tensor:
        """Every worker's values, of which this one's are at `places`.

        Only its own carry a gradient, so the group's gradients add up to the whole.
        """
        everyones = values.new_zeros(size).index_copy_(0, places, values.detach())
        dist.all_reduce(everyones, group=self._group)
        return everyones.index_copy(0, places, values)

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        heads, key_heads, size = q.shape[1], k.shape[1], self._size
        if key_heads % size:
            copies = size // key_heads if size % key_heads == 0 == heads % size else heads // key_heads
            k, v = (x.repeat_interleave(copies, dim=1) for x in (k, v))
        if options.sinks is not None:
            options = replace(options, sinks=pad(options.sinks, (0, -heads % size)).chunk(size)[self._group.rank()])
        q, k, v = (self.to_heads(x) for x in (q, k, v))
        return self.to_tokens(self._whole.attend(layer, q, k, v, options))[:, :heads]

    def around(self, whole: Recurrence | None) -> Recurrence | None:
        """Linear attention over the whole row, divided in the same way."""
        return whole and _UlyssesRecurrence(whole, self)

    def own_heads(self, x: Tensor) -> Tensor:
        """This worker's part of [heads, n, dim] values that all workers have."""
        return pad(x, (0, 0, 0, 0, 0, -len(x) % self._size)).chunk(self._size)[self._group.rank()]

    def to_heads(self, x: Tensor) -> Tensor:
        """From [1, heads, own tokens, dim] to [1, own heads, tokens, dim]. Heads are padded to divide evenly."""
        x = pad(x[0], (0, 0, 0, 0, 0, -x.shape[1] % self._size))
        swapped: Tensor = _Exchange.apply(x.unflatten(0, (self._size, -1)), self._group)
        return swapped.transpose(0, 1).flatten(1, 2)[None, :, : self._length]

    def to_tokens(self, x: Tensor) -> Tensor:
        x = pad(x[0], (0, 0, 0, self._stretch * self._size - self._length))
        swapped: Tensor = _Exchange.apply(x.unflatten(1, (self._size, -1)).transpose(0, 1), self._group)
        return swapped.flatten(0, 1)[None]


class _UlyssesRecurrence:
    """Each worker convolves and mixes the whole row for some of the key heads, and the value heads that they serve."""

    def __init__(self, whole: Recurrence, split: UlyssesLayout) -> None:
        self._whole, self._split = whole, split

    def mix(self, layer: nn.Module, inputs: DeltaRuleInputs) -> Tensor:
        split, heads, dim = self._split, inputs.key_heads, inputs.key_dim

        def by_head(*parts: Tensor) -> Tensor:
            """Each [n, ...], and together [key heads, n, dim]."""
            return torch.cat([part.reshape(len(part), heads, -1) for part in parts], dim=2).transpose(0, 1)

        def side_by_side(x: Tensor) -> Tensor:
            return x.transpose(0, 1).flatten(1)

        def as_channels(x: Tensor) -> Tensor:
            return torch.cat([side_by_side(part) for part in x.tensor_split([dim, 2 * dim], dim=2)], dim=1)

        qkv = split.to_heads(by_head(*inputs.split(inputs.qkv))[None])[0]
        log_decay, beta = split.to_heads(by_head(inputs.log_decay, inputs.beta.float())[None])[0].chunk(2, dim=2)
        conv_weight = split.own_heads(by_head(*inputs.split(inputs.conv_weight.T)))
        gates = side_by_side(log_decay), side_by_side(beta).to(inputs.beta.dtype)
        own = DeltaRuleInputs(as_channels(qkv), as_channels(conv_weight).T, *gates, len(qkv), dim)
        mixed = self._whole.mix(layer, own)
        mixed_by_head = mixed.reshape(len(mixed), len(qkv), -1).transpose(0, 1)
        return torch.unflatten(side_by_side(split.to_tokens(mixed_by_head[None])[0, :heads]), 1, (-1, mixed.shape[2]))
