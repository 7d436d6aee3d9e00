"""Finds what a model does to its output head's result, by having the head return known values."""

import torch
from torch import Tensor, nn

from rltrain.models.network import Network
from rltrain.models.softmax import LogitTransform

# Far below any cap, and far above.
_SMALL, _LARGE = 2.0**-20, 2.0**20


def trace_head(network: Network, tokens: list[int]) -> LogitTransform | None:
    """The scale and cap that turn a plain linear head's output into the model's logits, if any do. Needs 3 tokens."""
    head = network.model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return None
    # The third token's logits check the result over the whole vocabulary. bfloat16 holds these values exactly.
    raw = (torch.arange(head.out_features, device=network.device) * 37 % 255 - 127).double().repeat(1, len(tokens), 1)
    raw[0, 0], raw[0, 1] = _SMALL, _LARGE
    shapes: list[torch.Size] = []

    def substitute(module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        shapes.append(output.shape)
        return raw.clone() if output.shape == raw.shape else output

    with head.register_forward_hook(substitute):
        logits = network.model(input_ids=network.tensor([tokens]), use_cache=False).logits
    if shapes != [raw.shape] or logits.shape != raw.shape:
        return None
    # Rounded, so that a cap leaves a scale of 1 exactly that.
    scale, largest = (float(f"{float(value):.9g}") for value in (logits[0, 0, 0] / _SMALL, logits[0, 1, 0]))
    transform = LogitTransform(scale, largest if 0 < largest < scale * _LARGE / 2 else None)
    return transform if torch.allclose(transform(raw).float(), logits.float(), rtol=1e-5, atol=0) else None
