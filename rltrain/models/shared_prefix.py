"""A prefix that is computed once, and that several micro-batches continue.

Each layer's keys and values, or its recurrent state, are cut from the prefix's graph. A micro-batch's backward pass
ends at those cuts, where its gradients are added up. One last backward pass sends the sums through the prefix.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.models.attention import AttentionLayout, AttentionOptions
from rltrain.models.linear_attention.recurrence import TreeRecurrence, resumed
from rltrain.models.tree import Ints
from rltrain.types import Segment

ByLayer = dict[nn.Module, tuple[Tensor, ...]]


class SharedPrefix:
    """The context of a segment. The first forward pass that is given it computes it, and later ones continue it."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.computed_length = 0
        self.forced_experts: Tensor | None = None
        """What its routers replayed, which they read again if its layers are recomputed."""
        self.chosen_experts: dict[int, Tensor] | None = None
        """What its routers chose, by layer, for the experts' load."""
        self._keys_and_values: ByLayer = {}
        self._recurrence: TreeRecurrence | None = None
        self._held: ByLayer = {}
        self._hidden: tuple[Tensor, Ints] | None = None
        self._gradients: list[tuple[Tensor, Tensor]] = []
        """Each tensor that was cut from the graph, and the sum of its gradients."""

    def attention(self, layout: AttentionLayout) -> AttentionLayout:
        """`layout`'s first query must be node `computed_length`."""
        return AfterPrefix(layout, self._held) if self.computed_length else _Recording(layout, self._keys_and_values)

    def recurrence(self, parents: Ints, device: torch.device) -> TreeRecurrence:
        """`parents` are those of the whole tree."""
        if not (length := self.computed_length):
            self._recurrence = TreeRecurrence(parents, device, keep=[len(parents) - 1])
            return self._recurrence
        own = parents[length:]
        renumbered = np.select([own >= length, own == length - 1], [own - length, resumed(0)], own)
        return TreeRecurrence(renumbered, device, initial=self._held)

    def hold(self, hidden: Tensor, nodes: Ints, forced_experts: Tensor | None) -> None:
        """Ends its own forward pass, which gave this worker the last hidden states of those nodes."""
        states = self._recurrence.final if self._recurrence else {}
        for layer, tensors in (*self._keys_and_values.items(), *states.items()):
            self._held[layer] = tuple(map(self._cut, tensors))
        self._hidden, self.computed_length = (self._cut(hidden), nodes), self.segment.context_length
        self.forced_experts = forced_experts

    def before(self, hidden: Tensor, nodes: Ints) -> tuple[Tensor, Ints]:
        """Its hidden states and their nodes, and then these. Any of its tokens may predict a sampled one."""
        assert self._hidden is not None
        return torch.cat([self._hidden[0], hidden]), np.concatenate([self._hidden[1], nodes])

    def backward(self, scores: Tensor) -> None:
        """Sends the summed gradients back. The `scores` of its own forward pass get a gradient of 0."""
        tensors, gradients = [scores], [torch.zeros_like(scores)]
        for tensor, total in self._gradients:
            tensors.append(tensor)
            gradients.append(total.to(tensor.dtype))
        self._held.clear()
        self._hidden, self._gradients = None, []
        torch.autograd.backward(tensors, gradients)

    def close(self) -> None:
        """A checkpointed graph refers to what recorded it, in a cycle that the garbage collector cannot see."""
        self._keys_and_values.clear()
        self._held.clear()
        if self._recurrence:
            self._recurrence.final.clear()
        self.forced_experts, self._hidden, self._gradients = None, None, []

    def _cut(self, tensor: Tensor) -> Tensor:
        leaf = tensor.detach()
        if tensor.requires_grad:
            total = torch.zeros_like(leaf, dtype=torch.float32)
            leaf.requires_grad_().register_post_accumulate_grad_hook(partial(_move_gradient, total))
            self._gradients.append((tensor, total))
        return leaf


def _move_gradient(total: Tensor, leaf: Tensor) -> None:
    assert leaf.grad is not None
    total.add_(leaf.grad)
    leaf.grad = None


class _Recording:
    """Attention that notes each layer's keys and values."""

    def __init__(self, layout: AttentionLayout, keys_and_values: ByLayer) -> None:
        self._layout, self._keys_and_values = layout, keys_and_values

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        # A layer that is recomputed comes again, with tensors that are not the graph's.
        self._keys_and_values.setdefault(layer, (k, v))
        return self._layout.attend(layer, q, k, v, options)


class AfterPrefix:
    """Attention that puts a prefix's keys and values before the row's own."""

    def __init__(self, layout: AttentionLayout, held: ByLayer) -> None:
        self._layout, self._held = layout, held

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        keys, values = self._held[layer]
        return self._layout.attend(layer, q, _joined(keys, k), _joined(values, v), options)


def _joined(first: Tensor, second: Tensor) -> Tensor:
    """A token's heads stay side by side in memory, as flash attention reads them."""
    return torch.cat([first.transpose(1, 2), second.transpose(1, 2)], dim=1).transpose(1, 2)
