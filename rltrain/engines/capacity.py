"""How much the torch engine holds at once. It follows from one number, `rollout.cache_tokens`."""

from dataclasses import dataclass
from typing import Any

import torch

from rltrain.models.decoding.cache_size import token_bytes

_CPU_CACHE_BYTES = 2**31
MAX_SEQUENCES = 512
BYTES_PER_LOGIT = 8
"""Of each sequence in a step: its logits in fp32, twice while they are scaled or capped."""


@dataclass(frozen=True)
class Capacity:
    """The limits of a torch engine."""

    tokens: int
    """In the KV cache."""
    sequences: int
    """That are decoded together. Their logits and recurrent states take at most half of what the KV cache may."""
    rows: int
    """One for each sequence. A recurrent model has half as many again, for the states between an episode's turns."""

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype, cache_tokens: int, state_bytes: int = 0) -> "Capacity":
        """`config` is the model's, and `state_bytes` the size of one sequence's recurrent states."""
        per_sequence = config.get_text_config().vocab_size * BYTES_PER_LOGIT + state_bytes * 3 // 2
        sequences = max(1, min(cache_tokens * token_bytes(config, dtype) // 2 // per_sequence, MAX_SEQUENCES))
        return cls(cache_tokens, sequences, sequences + (sequences // 2 + 1 if state_bytes else 0))


def default_cache_tokens(config: Any, dtype: torch.dtype, device: torch.device) -> int:
    # Not from the memory that is free: batches, and so the last bits of the result, would vary between runs.
    size = torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else _CPU_CACHE_BYTES
    return size // token_bytes(config, dtype)
