"""Attention over a prefix tree by the CPU's kernels, which need no masks and no copies of keys."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rltrain.models.attention import AttentionOptions, TreeLayout
from rltrain.models.kernels.cpu import operators
from rltrain.models.kernels.cpu.library import kernel, kernels_load
from rltrain.models.tree import PrefixTree

_BLOCK = 64
_MOST_NODES = 2**24
"""The kernels compare nodes' numbers in fp32."""


class CpuTreeLayout(TreeLayout):
    """A `TreeLayout` that keeps its masks for caps, sinks, other types than fp32, and narrow models."""

    def __init__(self, tree: PrefixTree, first_query: int = 0) -> None:
        super().__init__(tree, torch.device("cpu"), first_query)
        self._seen: dict[int | None, tuple[Tensor, Tensor]] = {}
        """By window: each block's keys, end to end, and where each block's begin."""

    @cached_property
    def _nodes(self) -> Tensor:
        tree = self._tree
        return torch.from_numpy(np.stack([np.arange(len(tree.ends)), tree.ends, tree.positions], dtype=np.float32))

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        nodes, (batch, heads, queries, dim), window = len(self._tree.tokens), q.shape, options.window
        # The kernels trust their pointers.
        is_row = batch == 1 and queries == nodes - self._first_query and not heads % k.shape[1]
        suits = is_row and k.shape == v.shape == (1, k.shape[1], nodes, dim) and all(map(operators.is_plain, (q, k, v)))
        is_usual = options.softcap is None and options.sinks is None and nodes <= _MOST_NODES
        if not (suits and is_usual and heads * dim >= operators.LEAST_WIDTH and kernels_load()):
            return super().attend(layer, q, k, v, options)
        if window not in self._seen:
            starts = range(self._first_query, nodes, _BLOCK)
            seen = [self._keys_of(start, min(start + _BLOCK, nodes), window) for start in starts]
            self._seen[window] = torch.from_numpy(np.concatenate(seen)), torch.tensor([0, *map(len, seen)]).cumsum(0)
        by_token = (x.squeeze(0).transpose(0, 1).contiguous() for x in (q, k, v))
        scale = dim**-0.5 if options.scale is None else options.scale
        output: Tensor = _TreeAttention.apply(*by_token, *self._seen[window], self._nodes, window or nodes, scale)
        return output.transpose(0, 1).unsqueeze(0)


def _run(name: str, inputs: tuple[Tensor, ...], window: int, scale: float, *more: Tensor) -> None:
    (queries, heads, dim), (nodes, key_heads, _) = inputs[0].shape, inputs[1].shape
    scratch = inputs[0].new_empty(heads, _BLOCK, 5 * dim + 2 * _BLOCK + 2)
    sizes = queries, nodes, heads, heads // key_heads, dim, _BLOCK, window, scale
    kernel(name)(heads, 1, *(x.data_ptr() for x in (*inputs, scratch)), *sizes, *(x.data_ptr() for x in more))


def _forward(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor, starts: Tensor, nodes: Tensor, window: int, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each head's scores for each query."""
    output, (peaks, totals) = torch.empty_like(q), q.new_empty(2, q.shape[1], len(q))
    _run("tree_attention", (q, k, v, seen, starts, nodes), window, scale, output, peaks, totals)
    return output, peaks + totals.log()


# An operator, so that selective recomputation can keep its results.
_operator = torch.library.custom_op("rltrain::tree_attention", _forward, mutates_args=(), device_types="cpu")


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, ctx.window, ctx.scale = arguments
        results: tuple[Tensor, Tensor] = _operator(*arguments)
        ctx.save_for_backward(*inputs, *results)
        return results[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        q, k, *others, output, log_totals = ctx.saved_tensors
        d_output, (nodes, key_heads, dim) = d_output.contiguous(), k.shape
        deltas = torch.linalg.vecdot(d_output, output).T.contiguous()
        d_q, by_head = torch.empty_like(q), q.new_zeros(2, key_heads, q.shape[1] // key_heads, nodes, dim)
        results = d_output, log_totals, deltas, d_q, *by_head
        _run("tree_attention_backward", (q, k, *others), ctx.window, ctx.scale, *results)
        d_k, d_v = by_head.sum(2).transpose(1, 2)
        return d_q, d_k, d_v, None, None, None, None, None
