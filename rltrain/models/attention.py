"""Packed attention: many sequences in one row, without padding.

transformers hands a model's extra keyword arguments down to whichever attention function is registered. Ours receives
an `AttentionLayout`, which knows what each token of the packed row may attend to. The model's own code is otherwise
untouched.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rltrain.models.tree import PrefixTree
from rltrain.models.upload import upload

IMPLEMENTATION = "rltrain"
# Not cuDNN, which torch may pick on Hopper: it builds and keeps a graph per shape, and our shapes never repeat.
_CUDA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def varied_shapes(query: Tensor) -> AbstractContextManager[Any]:
    """Keeps PyTorch's attention to the kernels that suit them."""
    return sdpa_kernel(_CUDA_KERNELS) if query.is_cuda else nullcontext()


class UnsupportedAttentionError(Exception):
    """The model asks its attention function for something that ours does not do."""


@dataclass(frozen=True)
class AttentionOptions:
    """What a layer asks of its attention."""

    scale: float | None = None
    """Multiplies the scores. None: one over the root of a head's width."""
    window: int | None = None
    """How many positions a token sees, its own included."""
    softcap: float | None = None
    """Bounds the scaled scores: s becomes softcap * tanh(s / softcap)."""
    sinks: Tensor | None = None
    """For each head, one more score in the softmax, which has no value."""


class AttentionLayout(Protocol):
    """Computes attention for one packed row, given what each of its tokens may see."""

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Maps [1, heads, tokens, dim] inputs to an output of the same layout."""


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    rltrain_layout: AttentionLayout | None = None,
    **extra: Any,
) -> tuple[Tensor, None]:
    if rltrain_layout is None:
        raise UnsupportedAttentionError("it does not pass keyword arguments on to its attention")
    unsupported = {"a mask": attention_mask} | {name: extra.get(name) for name in ("softcap", "s_aux", "position_bias")}
    for name, given in unsupported.items():
        if given is not None:
            raise UnsupportedAttentionError(f"its attention uses {name}")
    with varied_shapes(query):
        output = rltrain_layout.attend(module, query, key, value, AttentionOptions(scaling, sliding_window))
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Attention would otherwise convert a boolean mask, and keep the copy, once per layer."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


class TreeLayout:
    """Attention over a prefix tree, a block of queries at a time.

    In depth-first order, a block needs only its own keys and those of its first node's ancestors. So the cost follows
    the length of the sequences, where one mask over the whole tree would cost the square of the micro-batch.
    """

    def __init__(self, tree: PrefixTree, device: torch.device, first_query: int = 0) -> None:
        """The nodes before `first_query` were computed earlier: they have keys and values, and no queries."""
        size, self._first_query = len(tree.tokens), first_query
        # Each block holds a copy of its ancestors' keys, so long sequences get few, large blocks.
        self._block = max(128 if device.type == "cpu" else 2048, int(tree.positions.max()) // 4)
        keys = [
            np.concatenate([tree.ancestors(start), np.arange(start, min(start + self._block, size))])
            for start in range(first_query, size, self._block)
        ]
        self._key_counts = [len(block) for block in keys]
        self._keys = upload(np.concatenate(keys), device)
        self._ends = upload(tree.ends, device)
        self.positions = upload(tree.positions, device)
        self.masks: dict[int | None, list[Tensor]] = {}
        """Each block's mask, for every sliding window that a layer has asked for."""

    def _build_masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        queries = torch.arange(self._first_query, len(self._ends), device=self._ends.device)[:, None]
        masks = []
        for query, key in zip(queries.split(self._block), self._keys.split(self._key_counts), strict=True):
            visible = (key <= query) & (query < self._ends[key])
            if window is not None:
                visible &= self.positions[query] - self.positions[key] < window
            masks.append(additive_mask(visible, dtype))
        return masks

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        scale, window = options.scale, options.window
        if window not in self.masks:
            self.masks[window] = self._build_masks(window, q.dtype)
        if q.is_cuda:
            # With a mask, CUDA's fused kernels take grouped heads only once they are repeated.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        keys, values = (x.index_select(2, self._keys).split(self._key_counts, dim=2) for x in (k, v))
        blocks = zip(q.split(self._block, dim=2), keys, values, self.masks[window], strict=True)
        grouped = q.shape[1] != k.shape[1]
        outputs = [scaled_dot_product_attention(*block, scale=scale, enable_gqa=grouped) for block in blocks]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)
