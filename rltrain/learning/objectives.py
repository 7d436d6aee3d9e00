"""The losses that a backend is handed. Each knows its whole mini-batch, and sees one micro-batch at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor

from rltrain.algorithms import losses
from rltrain.algorithms.batch import RaggedTargets
from rltrain.algorithms.function import TensorFunction
from rltrain.algorithms.losses import Aggregation
from rltrain.algorithms.shapes import check_tokens
from rltrain.backends.protocol import Outputs
from rltrain.config.schema.algorithm import AlgorithmConfig
from rltrain.learning.correction import correction_weights
from rltrain.redaction import excerpt
from rltrain.user_code.errors import user_code_errors


def skips_zero_advantages(config: AlgorithmConfig, function: TensorFunction) -> bool:
    """Whether a trajectory with no advantage adds no gradient, and so need not be computed."""
    return function.built_in and not config.entropy_coef and not _kl_in_loss(config)


def _kl_in_loss(config: AlgorithmConfig) -> bool:
    return config.kl.coef > 0 and config.kl.where == "loss"


@dataclass(frozen=True)
class PolicyLoss:
    """The policy's objective: the chosen loss under its corrections, the KL penalty and the entropy bonus."""

    config: AlgorithmConfig
    targets: RaggedTargets
    aggregate: Aggregation
    function: TensorFunction
    step: int = 1
    computed_tokens: int | None = None
    """The sampled tokens of the trajectories that were not skipped. Unset: all."""
    old_is_sampler: bool = False
    """Whether the sampler's log-probs stand in for the old ones. The masks then compare the present policy's."""

    @property
    def needs_entropy(self) -> bool:
        return self.config.entropy_coef > 0 or "entropy" in self.function.takes

    def take(self, rows: list[int]) -> Self:
        """The same loss on some of its rows. The denominators stay the whole mini-batch's."""
        return replace(self, targets=self.targets.take(rows))

    def __call__(self, outputs: Outputs) -> tuple[Tensor, dict[str, Tensor]]:
        config, mask, logprobs = self.config, outputs.mask, outputs.scores
        targets = self.targets.pad(mask)
        old = _or_else(targets.old_logprobs, logprobs.detach())
        sampled = _or_else(targets.sampler_logprobs, old)
        result = self.function(
            logprobs=logprobs,
            old_logprobs=old,
            advantages=targets.advantages,
            mask=mask,
            entropy=outputs.entropy,
            reference_logprobs=targets.reference_logprobs,
            sampler_logprobs=sampled,
            teacher_logprobs=targets.teacher_logprobs,
            token_ids=outputs.token_ids,
            step=self.step,
        )
        with user_code_errors("algorithm.loss"):
            per_token, reported = _unpack(result, mask)
            metrics = {_log_name(name): _token_sum(name, value, mask) for name, value in reported.items()}
        metrics = {name: total / self.aggregate.tokens for name, total in metrics.items()}
        compared = logprobs.detach() if self.old_is_sampler else old
        has_sampler = mask & ~targets.sampler_logprobs.isnan()
        weights, corrected = correction_weights(config, old - sampled, compared - sampled, has_sampler)
        computed = self.computed_tokens or self.aggregate.tokens
        metrics |= {name: _token_sum(name, value, mask) / computed for name, value in corrected.items()}
        loss = metrics["loss/policy"] = self.aggregate(per_token * weights, mask)
        if _kl_in_loss(config):
            assert targets.reference_logprobs is not None
            divergence = losses.kl(logprobs, targets.reference_logprobs, mask, config.kl.estimator, config.kl.cap)
            metrics["loss/kl"] = self.aggregate(divergence, mask)
            loss = loss + config.kl.coef * metrics["loss/kl"]
        if config.entropy_coef > 0:
            assert outputs.entropy is not None
            metrics["loss/entropy"] = self.aggregate(outputs.entropy, mask)
            loss = loss - config.entropy_coef * metrics["loss/entropy"]
        return loss, metrics


@dataclass(frozen=True)
class ValueLoss:
    """The critic's objective: the clipped squared error of its values."""

    clip: float | None
    targets: RaggedTargets
    aggregate: Aggregation
    needs_entropy: bool = False

    def take(self, rows: list[int]) -> Self:
        return replace(self, targets=self.targets.take(rows))

    def __call__(self, outputs: Outputs) -> tuple[Tensor, dict[str, Tensor]]:
        targets = self.targets.pad(outputs.mask)
        assert targets.old_values is not None and targets.returns is not None
        errors = losses.value_loss(outputs.scores, targets.old_values, targets.returns, outputs.mask, self.clip)
        loss = self.aggregate(errors, outputs.mask)
        return loss, {"loss/value": loss}


def _or_else(given: Tensor | None, fallback: Tensor) -> Tensor:
    return fallback if given is None else torch.where(given.isnan(), fallback, given)


def _unpack(result: Any, mask: Tensor) -> tuple[Tensor, Mapping[Any, Any]]:
    """A loss function's per-token losses and its metrics."""
    per_token, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(per_token, Tensor):
        raise ValueError(f"it should return a tensor, or a tensor and a dict of metrics, not {excerpt(result)}")
    if not isinstance(metrics, Mapping):
        raise ValueError(f"its metrics should be a dict, not {excerpt(metrics)}")
    check_tokens(mask, result=per_token)
    if not per_token.requires_grad:
        raise ValueError("its result does not depend on the log-probs, so it has no gradient")
    return per_token, metrics


def _log_name(name: Any) -> str:
    """A loss's metrics have a section of their own, where none can take the place of one of the run's."""
    if not isinstance(name, str) or not name or not name.isprintable():
        raise ValueError(f"the name of a metric should be a line of text, not {excerpt(name)}")
    return name if name == "clip_fraction" else f"policy/{name}"


def _token_sum(name: str, value: Any, mask: Tensor) -> Tensor:
    """A metric's sum over the sampled tokens. One number stands for each of them, as their mean does."""
    if not isinstance(value, Tensor | Real):
        raise ValueError(f'its metric "{name}" should be a number or a tensor, not {excerpt(value)}')
    values = torch.as_tensor(value).detach().to(mask.device, torch.float32)
    if values.dim() and values.shape != mask.shape:
        raise ValueError(
            f'its metric "{name}" should be one number or one per token, {list(mask.shape)}, not {list(values.shape)}'
        )
    return values.where(mask, 0).sum()
