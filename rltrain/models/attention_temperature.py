"""Llama 4's attention temperature, in a batch that is padded on the left.

Its layers without RoPE scale each query by the token's position, for which they take its column in the cache. That
counts the padding, and shows only past `floor_scale` tokens, where no probe reaches.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def tempered_layers(model: nn.Module) -> list[nn.Module]:
    return [
        m for m in model.modules() if getattr(m, "attn_temperature_tuning", False) and not getattr(m, "use_rope", 1)
    ]


@contextmanager
def tempering_by_position(layers: list[Any], positions: Tensor, width: int) -> Iterator[None]:
    """For a forward pass over the last columns of `width`, whose tokens have these `positions`."""
    with ExitStack() as hooks:
        for layer in layers:
            columns = torch.arange(width - positions.shape[1], width, device=positions.device)
            correction = _scale(layer, positions) / _scale(layer, columns)
            hooks.enter_context(layer.q_proj.register_forward_hook(partial(_multiply, correction[..., None])))
        yield


def _scale(layer: Any, positions: Tensor) -> Tensor:
    scale: Tensor = 1 + layer.attn_scale * torch.log1p(((positions + 1) / layer.floor_scale).floor())
    return scale


def _multiply(factor: Tensor, projection: nn.Module, inputs: Any, queries: Tensor) -> Tensor:
    return (queries * factor).to(queries.dtype)
