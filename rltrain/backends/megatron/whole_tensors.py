"""Gives every worker each whole tensor in turn, as a weight sender takes them."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rltrain.backends.megatron.weights import Weight, gather
from rltrain.models.experts import apart

_FUSED_BYTES = 2**30
"""Larger layers of experts go an expert at a time. DeepSeek-V3's would take 22 GB on every device."""


def whole_tensors(weights: Sequence[Weight], pipeline: Any, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """`weights` are this worker's. Every worker must go through all of it."""
    lists = [
        [(name, t.shape, t.dtype) for weight in weights for name, t in _gathered(weight, dry=True)]
    ] * pipeline.size()
    dist.all_gather_object(lists, lists[0], pipeline)
    own = (tensor.contiguous() for weight in weights for _, tensor in _gathered(weight, dry=False))
    for owner, listed in enumerate(lists):
        for name, shape, dtype in listed:
            tensor = next(own) if owner == pipeline.rank() else torch.empty(shape, dtype=dtype, device=device)
            if len(lists) > 1:
                dist.broadcast(tensor, group=pipeline, group_src=owner)
            yield name, tensor


def _gathered(weight: Weight, dry: bool) -> Iterator[tuple[str, Tensor]]:
    """Over the workers of this stage. A `dry` run gives only names and shapes, and sends nothing."""
    blanks = {n: torch.empty(shape, dtype=weight.tensors[0].dtype, device="meta") for n, shape in weight.shapes.items()}
    (name, shape), held = next(iter(weight.shapes.items())), len(weight.tensors)
    if weight.expert_group and prod(shape) * weight.tensors[0].itemsize > _FUSED_BYTES:
        for index, tensor in enumerate(weight.tensors):
            each = (
                blanks[name][index::held]
                if dry
                else gather(weight.join(tensor.detach())[0][None], weight.expert_group, 0)
            )
            for worker, expert in enumerate(each):
                yield from apart(name, expert[None], worker * held + index).items()
    elif dry:
        yield from blanks.items()
    else:
        for name, piece in weight.pieces(Tensor.detach).items():
            yield name, gather(piece.tensor, weight.expert_group, 0)
