"""Llama 4's attention temperature, by each token's position.

transformers 5.25 takes it from the token's column in the batch, so far into a row that is padded on the left, the
sampler's policy would differ from the trainer's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn


def scale_queries_by_position(model: nn.Module) -> None:
    """Leaves any other model as it is."""
    for layer in model.modules():
        attention: Any = getattr(layer, "self_attn", None)
        if type(attention).__name__ == "Llama4TextAttention" and attention.attn_temperature_tuning:
            attention.attn_temperature_tuning = False
            if not attention.use_rope:  # Nothing else then comes between the projection and the scale.
                layer.forward = partial(_forward, attention, layer.forward)


def _forward(attention: Any, forward: Callable[..., Any], *args: Any, position_ids: Tensor, **kwargs: Any) -> Any:
    steps = ((position_ids[..., None] + 1) // attention.floor_scale).float()
    scales = 1 + attention.attn_scale * steps.log1p()
    with attention.q_proj.register_forward_hook(lambda _, __, queries: (queries * scales).to(queries.dtype)):
        return forward(*args, position_ids=position_ids, **kwargs)
