"""Log-probs and entropies from hidden states, a chunk of logits at a time."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from rltrain.models import softmax
from rltrain.models.cpu.matmul import add_matmul_, linear, matmul
from rltrain.models.in_place_gradients import gradient_holder, running_gradient
from rltrain.models.kernels.triton_support import triton_obstacle
from rltrain.models.logit_masks import dropped_logits
from rltrain.models.softmax import LogitTransform, RowStatistics, tempered
from rltrain.sampling_masks import SamplingMasks

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**28}
"""32 MiB in fp32 on a CPU, and 1 GiB on a GPU."""
KEPT_LOGITS = {"cpu": 2**25, "cuda": 2**31}
"""How many logits' gradients the forward pass may keep, in the weight's type. The others are made again."""
_ROW_MULTIPLE = 128


@dataclass(frozen=True)
class OutputHead:
    """The weights of the layer that makes logits, or one worker's part of their vocabulary."""

    weight: Tensor
    bias: Tensor | None = None
    group: Any = None
    """The process group that divides the vocabulary, if any. Its members' gradients of `hidden` have to be added."""
    first_token: int = 0
    transform: LogitTransform = field(default_factory=LogitTransform)
    keeps_logits: bool = False
    """Whether to spend memory, up to `KEPT_LOGITS`, on not making logits twice."""


def _returns_fp32_sums(x: Tensor) -> bool:
    """Whether a product of bf16 matrices can have an fp32 result. Before Ampere, PyTorch refuses `out_dtype`."""
    return x.is_cuda and torch.cuda.get_device_capability(x.device) >= (8, 0)


def raw_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Not differentiable. On a GPU, the product's fp32 sums are returned as they are, at no cost in speed."""
    if not (hidden.is_cuda and weight.dtype == torch.bfloat16):
        return linear(hidden, weight, bias)
    if not _returns_fp32_sums(hidden):
        return linear(hidden.float(), weight.float(), None if bias is None else bias.float())
    logits = torch.mm(hidden.flatten(0, -2), weight.T, out_dtype=torch.float32).view(*hidden.shape[:-1], len(weight))
    return logits if bias is None else logits.add_(bias)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total` is fp32."""
    if a.dtype == torch.float32:
        add_matmul_(total, a, b)
    elif _returns_fp32_sums(a):
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    else:
        total += a @ b


def _kernels(hidden: Tensor) -> ModuleType:
    if not hidden.is_cuda or triton_obstacle():
        return softmax
    from rltrain.models.kernels import triton_softmax

    return triton_softmax


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
    size -= size % _ROW_MULTIPLE if size > _ROW_MULTIPLE else 0
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _dropped(masks: SamplingMasks | None, span: slice, weight: Tensor, first_token: int) -> Tensor | None:
    return None if masks is None else dropped_logits(masks[span], len(weight), weight.device, first_token)


class _ChunkedHead(torch.autograd.Function):
    """A log-prob's gradient is known in the forward pass but for a factor, so it can be kept in place of the logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: OutputHead,
        temperature: float,
        with_entropy: bool,
        keep: int,
        masks: SamplingMasks | None,
    ) -> tuple[Tensor, Tensor]:
        kernels, columns = _kernels(hidden), targets.clamp(0, len(weight) - 1)
        chosen, peak, log_total, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(4))
        kept = []
        for span in _chunks(hidden, weight):
            raw, dropped = raw_logits(hidden[span], weight, bias), _dropped(masks, span, weight, head.first_token)
            chosen[span] = raw.gather(1, columns[span, None])[:, 0]
            found = kernels.row_statistics(raw, head.transform, temperature, with_entropy, dropped)
            peak[span], log_total[span], entropy[span] = found
            if (keep := keep - raw.numel()) >= 0:
                per_row = found, targets[span], torch.ones_like(found.peak), None
                kept.append(kernels.logit_gradient(raw, head.transform, temperature, *per_row, weight.dtype, dropped))
            del raw, dropped  # Before the next chunk is made.
        logprobs = (tempered(head.transform(chosen), temperature) - peak) - log_total
        if (group := head.group) is not None:
            # So far each worker has the distribution given that the token is one of its own. This is log P(that).
            everyones = [torch.empty_like(peak) for _ in range(group.size())]
            dist.all_gather(everyones, peak + log_total, group)
            share = torch.stack(everyones).log_softmax(0)[group.rank()]
            logprobs, log_total = (logprobs + share).where(columns == targets, 0), log_total - share
            entropy = share.exp() * (entropy - share)
            dist.all_reduce(logprobs, group=group)
            dist.all_reduce(entropy, group=group)
        ctx.save_for_backward(hidden, weight, bias, targets, peak, log_total, entropy, *kept)
        ctx.transform, ctx.temperature, ctx.with_entropy = head.transform, temperature, with_entropy
        ctx.holder, ctx.masks, ctx.first_token = gradient_holder(head.weight), masks, head.first_token
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, peak, log_total, entropy, *kept = ctx.saved_tensors
        d_logprobs, d_entropy = output_grads
        d_hidden, kernels = torch.empty_like(hidden), _kernels(hidden)
        d_weight, in_place = None, ctx.holder is not None
        if ctx.needs_input_grad[1]:
            d_weight = running_gradient(ctx.holder) if in_place else torch.zeros_like(weight, dtype=torch.float32)
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for index, span in enumerate(_chunks(hidden, weight)):
            if index < len(kept):
                d_logits, factor = kept[index], d_logprobs[span, None]
            else:
                raw, factor = raw_logits(hidden[span], weight, bias), torch.ones_like(peak[span, None])
                found = RowStatistics(peak[span], log_total[span], entropy[span])
                per_row = found, targets[span], d_logprobs[span], d_entropy[span] if ctx.with_entropy else None
                dropped = _dropped(ctx.masks, span, weight, ctx.first_token)
                d_logits = kernels.logit_gradient(raw, ctx.transform, ctx.temperature, *per_row, weight.dtype, dropped)
                del raw, dropped
            d_hidden[span] = matmul(d_logits, weight) * factor
            if d_weight is not None:
                _add_product(d_weight, d_logits.T, (hidden[span] * factor).to(weight.dtype))
            if d_bias is not None:
                d_bias += (d_logits * factor).sum(0)
            del d_logits
        return d_hidden, None if in_place else d_weight, d_bias, None, None, None, None, None, None


def chunked_logprobs(
    head: nn.Linear | OutputHead,
    hidden: Tensor,
    rows: Tensor,
    targets: Tensor,
    temperature: float,
    with_entropy: bool,
    in_fp32: bool = False,
    masks: SamplingMasks | None = None,
) -> tuple[Tensor, Tensor | None]:
    """For each i, log p(targets[i] | hidden[rows[i]]) and that distribution's entropy. A row may serve many targets.

    The distribution is over the tokens of `masks[i]`. `in_fp32` is for a CPU: a GPU's logits always are.
    """
    head = head if isinstance(head, OutputHead) else OutputHead(head.weight, head.bias)
    places: Tensor | slice = slice(None)
    if hidden.is_cpu:  # Equal responses share their logits. A GPU would have to be waited for, to count them.
        distinct, places = _distinct(rows, targets, masks)
        rows, targets, masks = rows[distinct], targets[distinct], None if masks is None else masks[distinct.numpy()]
    inputs = [hidden.index_select(0, rows), head.weight, head.bias]
    inputs = [x.float() if in_fp32 and hidden.is_cpu and x is not None else x for x in inputs]
    keeps = head.keeps_logits and torch.is_grad_enabled() and head.group is None and not with_entropy
    keep = KEPT_LOGITS[hidden.device.type] if keeps else 0
    own_targets = targets - head.first_token
    logprobs, entropy = _ChunkedHead.apply(*inputs, own_targets, head, temperature, with_entropy, keep, masks)
    return logprobs[places], entropy[places] if with_entropy else None


def _distinct(rows: Tensor, targets: Tensor, masks: SamplingMasks | None) -> tuple[Tensor, Tensor]:
    """The indices of the tokens that are scored, and for every token its place among those.

    Equal tokens after equal prefixes have different masks where other weights or other engines sampled them.
    """
    keys = (rows << 32 | targets).numpy()
    if masks is not None:
        numbers: dict[bytes | None, int] = {}
        mask_numbers = np.array([numbers.setdefault(mask, len(numbers)) for mask in masks], np.int64)
        keys = np.unique(keys, return_inverse=True)[1] << 32 | mask_numbers
    _, distinct, places = np.unique(keys, return_index=True, return_inverse=True)
    return torch.from_numpy(distinct), torch.from_numpy(places)
