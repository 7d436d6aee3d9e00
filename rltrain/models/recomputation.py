"""Gradient checkpointing: a layer keeps only its input for the backward pass, and computes the rest again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.modeling_layers import GradientCheckpointingLayer

from rltrain.errors import InputError
from rltrain.models.attention import TreeLayout
from rltrain.models.network import Network
from rltrain.models.shared_prefix import AfterPrefix

if TYPE_CHECKING:
    from rltrain.config.schema.model import Recomputation

_ATTENTION_KERNELS = [
    ("aten", "_flash_attention_forward"),
    ("aten", "_scaled_dot_product_flash_attention"),
    ("aten", "_scaled_dot_product_efficient_attention"),
    ("aten", "_scaled_dot_product_flash_attention_for_cpu"),
    ("flash_attn", "_flash_attn_varlen_forward"),
    ("rltrain", "tree_attention"),
]


@dataclass
class _Checkpointed:
    """A layer's `forward`."""

    forward: Callable[..., Any]
    selective: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*args, **kwargs)
        if not self.selective and _can_skip_the_graph(args, kwargs):
            return checkpoint(partial(self.forward, **kwargs), *args, use_reentrant=True)
        policy: dict[str, Any] = {"context_fn": _keeping_attention} if self.selective else {}
        return checkpoint(partial(self.forward, **kwargs), *args, use_reentrant=False, **policy)


def _can_skip_the_graph(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the layer is on a CPU, and gradients reach it only through its result and leave only through `args`.

    A graph's small nodes would lie between the tensors that the layer frees, and keep glibc from using those again.
    SmolLM2's heap then grows to 740 MiB, for 90 of tensors.
    """
    if not (args and isinstance(args[0], Tensor) and args[0].is_cpu and args[0].requires_grad):
        return False
    if not isinstance(kwargs.get("rltrain_layout"), TreeLayout | AfterPrefix):  # Others may keep keys and values.
        return False
    by_name = [value for name, value in kwargs.items() if name not in ("rltrain_layout", "rltrain_recurrence")]
    return all(map(_is_constant, [*by_name, *(value for value in args if not isinstance(value, Tensor))]))


def _is_constant(value: Any) -> bool:
    """A dict is not: Gemma 4's layers hand each other keys and values in one."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return not value.requires_grad if isinstance(value, Tensor) else isinstance(value, int | float | str | None)


def _keeping_attention() -> Any:
    """Attention's output is as small as a layer's input, and its cost grows with the square of the length."""
    found = (getattr(getattr(torch.ops, space), name, None) for space, name in _ATTENTION_KERNELS)
    return create_selective_checkpoint_contexts([operator.default for operator in found if operator])


def checkpoint_layers(network: Network, mode: Recomputation) -> None:
    """Can be called again between passes. transformers' own switch needs training mode, which turns dropout on."""
    layers = [module for module in network.model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if mode and not layers:
        raise InputError(f"model.gradient_checkpointing: {type(network.model).__name__} does not support it.")
    for layer in layers:
        if isinstance(layer.forward, _Checkpointed):
            layer.forward = layer.forward.forward
        if mode:
            layer.forward = _Checkpointed(layer.forward, mode == "selective")
    network.recomputes = bool(mode)
