"""Attention over a prefix tree with variable-length flash attention: PyTorch's own, or the flash-attn package's."""

from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rltrain.models.attention import AttentionOptions, TreeLayout
from rltrain.models.tree import Ints, PrefixTree
from rltrain.models.upload import upload

_WIDEST_HEAD = 256
KEYS_PER_CALL = 2**17
"""Each sequence gets a copy of its ancestors' keys. This bounds how many exist at once."""


def has_flash_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether PyTorch's own flash attention runs."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def flash_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "it needs a CUDA GPU"
    if dtype != torch.bfloat16:
        return "it needs model.dtype=bfloat16"
    if not find_spec("flash_attn"):
        return "the package is missing. Install the flash-attn extra with `uv sync --extra flash-attn`"
    return None


@dataclass(frozen=True)
class _Sequences:
    """The sequences of one call of the kernel."""

    queries: int
    bounds: tuple[Tensor, Tensor, int, int]
    """Where each one's queries and keys begin, and the most of each that one has."""
    nodes: Tensor | None
    """Those of all their keys, end to end. None if that is every node, in order."""

    @staticmethod
    def of(paths: list[Ints], first: int, size: int, device: torch.device) -> "_Sequences":
        """`first` is the first node with a query, and `size` that of the tree."""
        starts = np.array([first, *(path[-1] + 1 for path in paths)]) - first, np.cumsum([0, *map(len, paths)])
        query_starts, key_starts = (upload(own, device, torch.int32) for own in starts)
        # Told of single queries, the kernel rearranges grouped heads, and with them its log-sum-exp.
        most_queries, most_keys = (max(2, int(np.diff(own).max())) for own in starts)
        nodes = None if len(paths) == 1 and len(paths[0]) == size else upload(np.concatenate(paths), device)
        return _Sequences(int(starts[0][-1]), (query_starts, key_starts, most_queries, most_keys), nodes)

    def gather(self, x: Tensor) -> Tensor:
        return x.contiguous() if self.nodes is None else x.index_select(0, self.nodes)

    def sum_copies(self, gradient: Tensor, like: Tensor) -> Tensor:
        """The reverse of `gather`. A prompt's keys can have hundreds of copies, too many to add up in bf16."""
        if self.nodes is None:
            return gradient
        return like.new_zeros(like.shape, dtype=torch.float32).index_add_(0, self.nodes, gradient.float())


class _FlashAttention(torch.autograd.Function):
    """The operators behind `torch.nn.attention.varlen.varlen_attn`, which `activate_flash_attention_impl` replaces.

    That function itself would keep the copied keys for the backward pass, and has no gradient for sinks.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, sequences: _Sequences, settings: dict[str, Any]
    ) -> Tensor:
        inputs = q, sequences.gather(k), sequences.gather(v), *sequences.bounds
        out, lse, *unused_state, _ = torch.ops.aten._flash_attention_forward(*inputs, 0.0, True, False, **settings)
        if sinks is not None:
            # A sink only enlarges the softmax's denominator. Given that one, the kernel's backward pass is right too.
            with_sinks = torch.logaddexp(lse, sinks.float()[:, None])
            out, lse = (out * (lse - with_sinks).exp().T[:, :, None]).to(out.dtype).contiguous(), with_sinks
        ctx.save_for_backward(q, k, v, sinks, out, lse, *unused_state)
        ctx.sequences, ctx.settings = sequences, settings
        return cast(Tensor, out)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse, *unused_state = ctx.saved_tensors
        sequences, d_out, d_sinks = ctx.sequences, grads[0].contiguous(), None
        inputs = d_out, q, sequences.gather(k), sequences.gather(v), out, lse, *sequences.bounds
        d_q, d_k, d_v = torch.ops.aten._flash_attention_backward(*inputs, 0.0, True, *unused_state, **ctx.settings)
        if ctx.needs_input_grad[3]:
            sunk = (sinks.float()[:, None] - lse).exp()
            d_sinks = -(sunk * (d_out.float() * out).sum(-1).T).sum(1)
        return d_q, sequences.sum_copies(d_k, k), sequences.sum_copies(d_v, v), d_sinks, None, None


class FlashLayout:
    """A prefix tree as flash attention's variable-length sequences.

    Each sequence's queries are the nodes that it added to the tree, and its keys are its whole path.
    The kernel aligns a causal mask, and a window, to the last query and the last key. That is just what they need.
    A layer that neither kernel can compute gets a `TreeLayout`.
    """

    def __init__(self, tree: PrefixTree, device: torch.device, first_query: int = 0, package: bool = False) -> None:
        """With `package`, the flash-attn package's kernel comes first."""
        self._tree, self._device, self._first_query, self._package = tree, device, first_query, package
        by_leaf = {int(path[-1]): path for path in tree.paths}
        paths = [by_leaf[node] for node in sorted(by_leaf) if node >= first_query and tree.ends[node] == node + 1]
        calls = np.cumsum([len(path) for path in paths]) // KEYS_PER_CALL
        self._calls: list[_Sequences] = []
        for call in np.unique(calls):
            own = [paths[index] for index in np.flatnonzero(calls == call)]
            self._calls.append(_Sequences.of(own, first_query, len(tree.tokens), device))
            first_query += self._calls[-1].queries

    @cached_property
    def _masked(self) -> TreeLayout:
        return TreeLayout(self._tree, self._device, self._first_query)

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        width, value_width = q.shape[3], v.shape[3]
        by_package = self._package and options.sinks is None
        if width % 8 or not value_width <= width <= _WIDEST_HEAD or (options.softcap and not by_package):
            return self._masked.attend(layer, q, k, v, options)
        # squeeze, since the gradient of an index would be a copy.
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        v = v if value_width == width else pad(v, (0, width - value_width))
        queries = q.split([call.queries for call in self._calls]) if len(self._calls) > 1 else [q]
        kernel = _package_attention if by_package else _torch_attention
        outputs = [kernel(own, k, v, call, options) for own, call in zip(queries, self._calls, strict=True)]
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return (output if value_width == width else output[..., :value_width]).transpose(0, 1).unsqueeze(0)


def _window(options: AttentionOptions) -> tuple[int, int]:
    return (-1, -1) if options.window is None else (options.window - 1, 0)


def _torch_attention(q: Tensor, k: Tensor, v: Tensor, sequences: _Sequences, options: AttentionOptions) -> Tensor:
    left, right = _window(options)
    settings = {"scale": options.scale, "window_size_left": left, "window_size_right": right}
    output: Tensor = _FlashAttention.apply(q.contiguous(), k, v, options.sinks, sequences, settings)
    return output


def _package_attention(q: Tensor, k: Tensor, v: Tensor, sequences: _Sequences, options: AttentionOptions) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    output: Tensor = flash_attn_varlen_func(
        q,
        sequences.gather(k),
        sequences.gather(v),
        *sequences.bounds,
        softmax_scale=options.scale,
        causal=True,
        window_size=_window(options),
        softcap=options.softcap or 0.0,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    return output
