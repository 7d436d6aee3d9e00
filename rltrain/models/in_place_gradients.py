"""Adds to the gradient of an embedding or an output head where it lies.

Autograd would make a dense [vocabulary, width] tensor for each use in each micro-batch, and hold a tied head's through
the whole backward pass. In a small model, that is more than all the activations.
"""

import torch
from torch import Tensor, nn

_MASTER = "rltrain_master"


def allow_in_place(parameter: nn.Parameter, master: Tensor | None) -> None:
    """For a whole parameter whose gradient is only read from an fp32 `.grad`: its master's, or else its own."""
    setattr(parameter, _MASTER, master)


def gradient_holder(weight: Tensor) -> Tensor | None:
    """The tensor to whose `.grad` a backward pass may add this weight's gradient, instead of returning it."""
    if not hasattr(weight, _MASTER):
        return None
    master: Tensor | None = getattr(weight, _MASTER)
    return weight if master is None else master


def running_gradient(holder: Tensor) -> Tensor:
    if holder.grad is None:
        holder.grad = torch.zeros_like(holder)
    return holder.grad


def add_rows_only(model: nn.Module) -> None:
    """Makes the backward pass of each fp32 embedding on a CPU touch only the rows that were looked up.

    Its `.grad` must exist before that pass, or it would be sparse itself.
    """
    for layer in model.modules():
        if isinstance(layer, nn.Embedding) and layer.weight.is_cpu and gradient_holder(layer.weight) is layer.weight:
            layer.sparse = True
