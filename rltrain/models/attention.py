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
from torch.nn.functional import pad
from transformers import AttentionInterface

from rltrain.models.masked_attention import additive_mask, masked_attention
from rltrain.models.tree import Ints, PrefixTree
from rltrain.models.upload import upload

IMPLEMENTATION = "rltrain"
_WINDOW = "rltrain_window"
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
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    rltrain_layout: AttentionLayout | None = None,
    **extra: Any,
) -> tuple[Tensor, None]:
    if rltrain_layout is None:
        raise UnsupportedAttentionError("it does not pass keyword arguments on to its attention")
    unsupported = {"a mask": attention_mask} | {name: extra.get(name) for name in ("position_bias", "indices")}
    for name, given in unsupported.items():
        if given is not None:
            raise UnsupportedAttentionError(f"its attention uses {name}")
    options = AttentionOptions(scaling, getattr(module, _WINDOW, extra.get("sliding_window")), softcap, s_aux)
    with varied_shapes(query):
        output = rltrain_layout.attend(module, query, key, value, options)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)


def set_window(layer: nn.Module, window: int | None) -> None:
    """Gives an attention layer this sliding window, whatever it tells its attention function."""
    setattr(layer, _WINDOW, window)


def window_of(layer: nn.Module) -> int | None:
    window: int | None = getattr(layer, _WINDOW)
    return window


@dataclass(frozen=True)
class _Blocks:
    """A tree's queries in blocks of one size, with the keys that each block sees."""

    size: int
    keys: Tensor
    """Every block's nodes, end to end."""
    key_counts: list[int]
    masks: list[Tensor]


class TreeLayout:
    """Attention over a prefix tree, a block of queries at a time.

    In depth-first order, a block needs only its own keys and those of its first node's ancestors. So the cost follows
    the length of the sequences, where one mask over the whole tree would cost the square of the micro-batch.
    """

    def __init__(self, tree: PrefixTree, device: torch.device, first_query: int = 0) -> None:
        """The nodes before `first_query` were computed earlier: they have keys and values, and no queries."""
        self._tree, self._first_query = tree, first_query
        self._ends = upload(tree.ends, device)
        self.positions = upload(tree.positions, device)
        self._blocks: dict[tuple[int | None, bool], _Blocks] = {}
        """By window, and whether there are sinks."""

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        kind = options.window, options.sinks is not None
        if kind not in self._blocks:
            self._blocks[kind] = self._plan(*kind, q.dtype)
        blocks = self._blocks[kind]
        if q.is_cuda and options.softcap is None:
            # With a mask, CUDA's fused kernels take grouped heads only once they are repeated.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        keys, values = (x.index_select(2, blocks.keys).split(blocks.key_counts, dim=2) for x in (k, v))
        inputs = zip(q.split(blocks.size, dim=2), keys, values, blocks.masks, strict=True)
        outputs = [masked_attention(*block, options.scale, options.softcap, options.sinks) for block in inputs]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)

    def _plan(self, window: int | None, has_sinks: bool, dtype: torch.dtype) -> _Blocks:
        nodes, device = len(self._tree.tokens), self._ends.device
        # Each block holds a copy of its ancestors' keys, so long sequences get few, large blocks.
        reach = min(int(self._tree.positions.max()), 2 * window if window else nodes)
        size = max(128 if device.type == "cpu" else 2048, reach // 4)
        starts = range(self._first_query, nodes, size)
        seen = [self._keys_of(start, min(start + size, nodes), window) for start in starts]
        keys, counts = upload(np.concatenate(seen), device), [len(block) for block in seen]
        queries = torch.arange(self._first_query, nodes, device=device)[:, None]
        masks = []
        for query, key in zip(queries.split(size), keys.split(counts), strict=True):
            visible = (key <= query) & (query < self._ends[key])
            if window is not None:
                visible &= self.positions[query] - self.positions[key] < window
            masks.append(additive_mask(pad(visible, (1, 0), value=True) if has_sinks else visible, dtype))
        return _Blocks(size, keys, counts, masks)

    def _keys_of(self, start: int, stop: int, window: int | None) -> Ints:
        """The nodes that any query from `start` to `stop` sees."""
        tree, ancestors = self._tree, self._tree.ancestors(start)
        if window is not None:
            # An ancestor's descendants are the block's first nodes. The earliest position among them sees furthest.
            descendants = np.minimum(tree.ends[ancestors], stop) - start
            earliest = np.minimum.accumulate(tree.positions[start:stop])[descendants - 1]
            ancestors = ancestors[earliest - tree.positions[ancestors] < window]
        return np.concatenate([ancestors, np.arange(start, stop)])
