"""How much memory the torch engine's KV cache takes, from a model's config alone."""

from typing import Any

import torch


def token_bytes(config: Any, dtype: torch.dtype) -> int:
    """One token's keys and values, in every layer that stores its own.

    A model with no attention at all, such as Mamba, is charged for every layer, which stands in for its states.
    """
    config = config.get_text_config()
    count = config.num_hidden_layers
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * count
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * count
    shared = getattr(config, "num_kv_shared_layers", None) or 0
    storing = [layers[i] for i in range(count - shared) if kinds[i] != "linear_attention"]
    return sum(map(_cached_values, storing or layers)) * dtype.itemsize


def _cached_values(config: Any) -> int:
    """Of a token in a layer. Latent attention's `head_dim` is only the rotary part of a key."""
    heads = getattr(config, "num_attention_heads", 1)
    key = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    value = getattr(config, "v_head_dim", None) or key
    return int((key + value) * (getattr(config, "num_key_value_heads", None) or heads))
