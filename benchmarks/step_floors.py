"""The least time that each phase of a GRPO step can take on this CPU, for `grpo_step.py`.

A floor counts only the matrix products, at the best rate measured here, and the bytes that must come from memory.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rltrain.models.cpu.matmul import matmul
from rltrain.models.tree import build_tree

FP32_BYTES = 4
ADAMW_BYTES = 7 * FP32_BYTES
"""For each parameter: the gradient is read, and the weight and two moments are read and written."""

Response = tuple[list[int], list[int]]
"""The tokens of a prompt, and those sampled for it."""


@dataclass(frozen=True)
class Machine:
    """What PyTorch's threads achieve together, per second."""

    flops: float
    read_bytes: float
    updated_bytes: float
    """Bytes read plus bytes written, when a tensor is changed in place."""

    @classmethod
    def measure(cls) -> "Machine":
        a, b, large = torch.randn(1024, 1024), torch.randn(1024, 1024), torch.ones(2**28)
        product = min(_fastest(lambda: a @ b.T), _fastest(lambda: matmul(a, b.T)))
        read = min(_fastest(large.sum), _fastest(lambda: large.dot(large)))
        return cls(2 * 1024**3 / product, large.nbytes / read, 2 * large.nbytes / _fastest(large.neg_))


def _fastest(work: Callable[[], object]) -> float:
    times = []
    for _ in range(10):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


class Floors:
    """The floors of a step, in seconds, for a model that is shaped like Llama. A shared prefix counts once."""

    def __init__(self, config: Any, machine: Machine) -> None:
        layers, width, self._machine = config.num_hidden_layers, config.hidden_size, machine
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self._layers = layers * width * (2 * queries + 2 * keys + 3 * config.intermediate_size)
        self._head = config.vocab_size * width
        self._parameters = self._layers + self._head * (1 if config.tie_word_embeddings else 2)
        self._pair_flops, self._cached_bytes = 4 * layers * queries, 2 * layers * keys * FP32_BYTES

    def _forward_flops(self, positions: Any, logits: int) -> float:
        """For tokens at these positions, of which so many need their logits."""
        pairs = int((positions + 1).sum())
        return float(2 * self._layers * len(positions) + 2 * self._head * logits + self._pair_flops * pairs)

    def sampling(self, responses: Sequence[Response]) -> float:
        """The prompts are read. Each further token of the longest response then waits for memory or for arithmetic."""
        machine, prompts = self._machine, build_tree([prompt for prompt, _ in responses])
        seconds = (
            self._forward_flops(prompts.positions, len({tuple(prompt) for prompt, _ in responses})) / machine.flops
        )
        tree = build_tree([prompt + sampled[:-1] for prompt, sampled in responses])
        for step in range(1, max(len(sampled) for _, sampled in responses)):
            rows = zip(tree.paths, responses, strict=True)
            paths = [path[: len(prompt) + step] for path, (prompt, sampled) in rows if step < len(sampled)]
            newest, cached = np.unique([path[-1] for path in paths]), len(np.unique(np.concatenate(paths)))
            read = (self._layers + self._head) * FP32_BYTES + cached * self._cached_bytes
            flops = self._forward_flops(tree.positions[newest], len(newest))
            seconds += max(read / machine.read_bytes, flops / machine.flops)
        return seconds

    def forward_backward(self, responses: Sequence[Response]) -> float:
        """The backward pass costs twice the forward pass, and nothing is computed again."""
        tree = build_tree([prompt + sampled[:-1] for prompt, sampled in responses])
        predicting = [path[len(prompt) - 1 :] for path, (prompt, _) in zip(tree.paths, responses, strict=True)]
        return 3 * self._forward_flops(tree.positions, len(np.unique(np.concatenate(predicting)))) / self._machine.flops

    def optimizer(self) -> float:
        return float(self._parameters * ADAMW_BYTES / self._machine.updated_bytes)
