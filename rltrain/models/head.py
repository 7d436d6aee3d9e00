"""Log-probs and entropies from hidden states, without ever holding a [tokens, vocabulary] tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import linear

# Logits per chunk: 32 MiB in fp32 on a CPU, 512 MiB on a GPU.
CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}


def log_distribution(logits: Tensor, temperature: float) -> Tensor:
    """The one definition of the policy's distribution, for the sampler and the trainer alike."""
    logits = logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def entropy_of(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs.clamp(min=torch.finfo(logprobs.dtype).min)).sum(-1)


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: first the scale, then the cap."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, raw: Tensor) -> Tensor:
        scaled = raw if self.scale == 1 else raw.float() * self.scale
        return scaled if self.softcap is None else (scaled.float() / self.softcap).tanh() * self.softcap

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative, from the result."""
        return self.scale if self.softcap is None else self.scale * (1 - (logits / self.softcap) ** 2)


@dataclass(frozen=True)
class OutputHead:
    """The weights of the layer that makes logits, or one worker's part of their vocabulary."""

    weight: Tensor
    bias: Tensor | None = None
    group: Any = None
    """The process group that divides the vocabulary, if any. Its members' gradients of `hidden` have to be added."""
    first_token: int = 0
    transform: LogitTransform = LogitTransform()


def _chunks(hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields a slice of `hidden`, the targets in `weight` that it predicts, and their rows within the slice."""
    size = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
    held = (targets >= 0) & (targets < len(weight))
    for start in range(0, len(hidden), size):
        chosen = (held & (rows >= start) & (rows < start + size)).nonzero()[:, 0]
        yield slice(start, start + size), chosen, rows[chosen] - start


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor,
        targets: Tensor,
        temperature: float,
        with_entropy: bool,
        group: Any,
        transform: LogitTransform,
    ) -> tuple[Tensor, Tensor]:
        logprobs = hidden.new_zeros(len(targets), dtype=torch.float32)
        entropy, totals = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(2))
        for span, chosen, local in _chunks(hidden, weight, rows, targets):
            logits = transform(linear(hidden[span], weight, bias))
            distribution = log_distribution(logits, temperature)
            logprobs[chosen] = distribution[local, targets[chosen]]
            if with_entropy:
                entropy[span] = entropy_of(distribution)
            if group is not None:
                totals[span] = (logits.float() / temperature).logsumexp(-1)
        share = None
        if group is not None:
            # So far each worker has the distribution given that the token is one of its own. This is log P(that).
            everyones = [torch.empty_like(totals) for _ in range(group.size())]
            dist.all_gather(everyones, totals, group)
            share = torch.stack(everyones).log_softmax(0)[group.rank()]
            logprobs += share[rows] * ((targets >= 0) & (targets < len(weight)))
            entropy = share.exp() * (entropy - share)
            dist.all_reduce(logprobs, group=group)
            dist.all_reduce(entropy, group=group)
        ctx.save_for_backward(hidden, weight, bias, rows, targets, entropy, share)
        ctx.temperature, ctx.with_entropy, ctx.transform = temperature, with_entropy, transform
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        # With z the logits over the temperature: d log p_t / dz = onehot(t) - p, and dH / dz = -p (log p + H).
        hidden, weight, bias, rows, targets, entropy, share = ctx.saved_tensors
        d_logprobs, d_entropy = (gradient / ctx.temperature for gradient in output_grads)
        d_rows = torch.zeros_like(entropy).index_add_(0, rows, d_logprobs)
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for span, chosen, local in _chunks(hidden, weight, rows, targets):
            logits = ctx.transform(linear(hidden[span], weight, bias))
            distribution = log_distribution(logits, ctx.temperature)
            if share is not None:
                distribution += share[span, None]
            factor = d_rows[span, None]
            if ctx.with_entropy:
                factor = factor + (distribution + entropy[span, None]) * d_entropy[span, None]
            d_logits = distribution.exp_().mul_(-factor)
            d_logits.index_put_((local, targets[chosen]), d_logprobs[chosen], accumulate=True)
            if ctx.transform != LogitTransform():
                d_logits *= ctx.transform.slope(logits)
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(weight.dtype)
            d_hidden[span] = d_logits @ weight
            if d_weight is not None and weight.dtype == torch.float32:
                d_weight.addmm_(d_logits.T, hidden[span])
            elif d_weight is not None:
                d_weight += d_logits.T @ hidden[span]
        return d_hidden, d_weight, d_bias, None, None, None, None, None, None


def chunked_logprobs(
    head: nn.Linear | OutputHead,
    hidden: Tensor,
    rows: Tensor,
    targets: Tensor,
    temperature: float,
    with_entropy: bool,
    in_fp32: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """For each i, log p(targets[i] | hidden[rows[i]]) and that distribution's entropy. A row may serve many targets."""
    head = head if isinstance(head, OutputHead) else OutputHead(head.weight, head.bias)
    needed, rows = rows.unique(return_inverse=True)
    inputs = [hidden.index_select(0, needed), head.weight, head.bias]
    inputs = [x.float() if in_fp32 and x is not None else x for x in inputs]
    own = targets - head.first_token
    logprobs, entropy = _ChunkedHead.apply(*inputs, rows, own, temperature, with_entropy, head.group, head.transform)
    return logprobs, entropy.index_select(0, rows) if with_entropy else None
