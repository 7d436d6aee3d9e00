"""The recurrent states of a decoder's sequences, which stand in for keys and values in linear-attention layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from rltrain.models.kernels.triton_support import triton_obstacle
from rltrain.models.linear_attention.layer import NORM_EPSILON, DeltaRuleInputs, Recurrence, RecurrentState
from rltrain.models.linear_attention.recurrence import TreeRecurrence
from rltrain.models.tree import Ints
from rltrain.models.upload import upload


def _shapes(layer: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (layer.conv_kernel_size - 1, layer.conv_dim), (layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)


def state_bytes(layers: Sequence[Any]) -> int:
    """The size of one slot."""
    return 4 * sum(prod(shape) for layer in layers for shape in _shapes(layer))


class StatePool:
    """Numbered slots, each with every layer's fp32 state after one sequence. Its tensors move only when it grows."""

    def __init__(self, layers: Sequence[Any], slots: int, device: torch.device) -> None:
        zeros = partial(torch.zeros, dtype=torch.float32, device=device)
        self._states = {layer: RecurrentState(*(zeros(slots, *shape) for shape in _shapes(layer))) for layer in layers}
        self._device, self._step = device, step
        if device.type == "cuda" and not triton_obstacle():
            from rltrain.models.kernels import triton_delta_rule

            self._step = triton_delta_rule.step

    def grow(self, slots: int) -> None:
        """Adds that many."""
        for layer, state in self._states.items():
            self._states[layer] = RecurrentState(
                *(pad(store, (0, 0) * (store.ndim - 1) + (0, slots)) for store in state)
            )

    def reading(self, parents: Ints, keep: Mapping[int, int]) -> Recurrence:
        """For a prefill. `parents` are as in `TreeRecurrence`, where `resumed(slot)` names a slot.

        The state after each token in `keep` goes to the slot that it maps to, which may be one that was resumed.
        """
        tree = TreeRecurrence(parents, self._device, self._states, list(keep))
        return _Prefill(tree, self._states, self._tensor(list(keep.values())))

    def stepping(self, slots: Tensor) -> Recurrence:
        """For a decode step, which takes the state in `slots[i]` past token i. It never waits for the device."""
        return _DecodeStep(self._step, self._states, slots)

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """All sources are read before any target is written."""
        read, written = self._tensor(sources), self._tensor(targets)
        for state in self._states.values():
            for store in state:
                store.index_copy_(0, written, store.index_select(0, read))

    def _tensor(self, slots: Sequence[int]) -> Tensor:
        return upload(list(slots), self._device, torch.long)


class _Prefill:
    """A `TreeRecurrence` whose kept states go to the pool, a layer at a time."""

    def __init__(self, tree: TreeRecurrence, states: Mapping[nn.Module, RecurrentState], slots: Tensor) -> None:
        self._tree, self._states, self._slots = tree, states, slots

    def mix(self, layer: nn.Module, inputs: DeltaRuleInputs) -> Tensor:
        output = self._tree.mix(layer, inputs)
        if len(self._slots):
            for store, kept in zip(self._states[layer], self._tree.final.pop(layer), strict=True):
                store.index_copy_(0, self._slots, kept.float())
        return output


@dataclass(frozen=True)
class _DecodeStep:
    """A `Recurrence` in which each token follows a slot's state, and replaces it."""

    kernel: Callable[[DeltaRuleInputs, RecurrentState, Tensor], Tensor]
    states: Mapping[nn.Module, RecurrentState]
    slots: Tensor

    def mix(self, layer: nn.Module, inputs: DeltaRuleInputs) -> Tensor:
        return self.kernel(inputs, self.states[layer], self.slots)


def step(inputs: DeltaRuleInputs, states: RecurrentState, slots: Tensor) -> Tensor:
    """Takes the state in `slots[i]` past token i, in place. Returns [tokens, value heads, value dim]."""
    slots, dtype = slots.long(), inputs.qkv.dtype
    window = torch.cat([states.conv.index_select(0, slots), inputs.qkv[:, None].float()], dim=1)
    states.conv.index_copy_(0, slots, window[:, 1:])
    convolved = (window * inputs.conv_weight.T).sum(1).to(dtype)
    q, k, v = inputs.split(silu(convolved).float())
    q, k = (_unit_length(x).repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))

    matrix = states.matrix.index_select(0, slots).mul_(inputs.log_decay.exp()[..., None, None])
    # One pass over the state answers both the key and the query. What this token writes is added to the latter.
    predicted, remembered = (torch.stack([k, q], dim=2) @ matrix).unbind(2)
    correction = (v - predicted) * inputs.beta[..., None]
    states.matrix.index_copy_(0, slots, matrix.addcmul_(k[..., None], correction[:, :, None]))
    output: Tensor = (remembered + (q * k).sum(2, keepdim=True) * correction) * inputs.key_dim**-0.5
    return output.to(dtype)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPSILON)
