"""Attention over a prefix tree with the flash-attn package, which takes packed sequences and no mask."""

from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.models.attention import AttentionOptions
from rltrain.models.tree import PrefixTree


def flash_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "it needs a CUDA GPU"
    if dtype != torch.bfloat16:
        return "it needs model.dtype=bfloat16"
    if not find_spec("flash_attn"):
        return "the package is missing. Install the flash-attn extra with `uv sync --extra flash-attn`"
    return None


class FlashLayout:
    """A prefix tree as flash-attn's variable-length sequences.

    Each sequence's queries are the nodes that it added to the tree, and its keys are its whole path.
    flash-attn aligns a causal mask, and a window, to the last query and the last key. That is just what they need.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        by_leaf = {int(path[-1]): path for path in tree.paths}
        ends = sorted(node for node in by_leaf if tree.ends[node] == node + 1)
        paths = [by_leaf[node] for node in ends]
        query_bounds = np.array([0, *(node + 1 for node in ends)])
        key_bounds = np.cumsum([0, *map(len, paths)])
        self._keys = torch.from_numpy(np.concatenate(paths)).to(device)
        self._bounds = [torch.from_numpy(bounds).to(device, torch.int32) for bounds in (query_bounds, key_bounds)]
        self._longest = [int(np.diff(bounds).max()) for bounds in (query_bounds, key_bounds)]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        from flash_attn import flash_attn_varlen_func

        output: Tensor = flash_attn_varlen_func(
            q[0].transpose(0, 1),
            *(x[0].transpose(0, 1).index_select(0, self._keys) for x in (k, v)),
            *self._bounds,
            *self._longest,
            softmax_scale=options.scale,
            causal=True,
            window_size=(-1, -1) if options.window is None else (options.window - 1, 0),
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
        return output.transpose(0, 1)[None]
