"""What `rollout.on_policy` changes in a process that holds a transformers model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from rltrain.errors import InputError
from rltrain.models.network import Network

_earlier_settings: list[tuple[bool, str]] = []
"""Sessions close in any order, and only the last to do so restores the first entry."""


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    # cuBLAS reads this when it first runs.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    _earlier_settings.append((torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision()))
    torch.use_deterministic_algorithms(True)
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        enabled, precision = _earlier_settings.pop()
        torch.use_deterministic_algorithms(enabled)
        torch.set_float32_matmul_precision(precision)


def use_fp32_head(network: Network) -> None:
    """A bf16 logit near 20 is rounded by up to 0.06, more than all the layers beneath it disagree."""
    head = network.model.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise InputError("rollout.on_policy in bfloat16 needs a plain linear output head. Use model.dtype=float32.")
    head.forward = partial(_linear_in_fp32, head)  # type: ignore[method-assign]
    network.fp32_head = True


def _linear_in_fp32(head: nn.Linear, hidden: Tensor) -> Tensor:
    return nn.functional.linear(hidden.float(), head.weight.float(), None if head.bias is None else head.bias.float())
