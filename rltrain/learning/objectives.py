"""The losses that a backend is handed. Each knows its whole mini-batch, and sees one micro-batch at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rltrain.algorithms import losses
from rltrain.algorithms.batch import Targets
from rltrain.algorithms.custom import TensorFunction
from rltrain.algorithms.losses import Aggregation
from rltrain.algorithms.shapes import check_tokens
from rltrain.backends.protocol import Outputs
from rltrain.config.schema.algorithm import AlgorithmConfig
from rltrain.redaction import excerpt
from rltrain.user_code.errors import user_code_errors


@dataclass(frozen=True)
class PolicyLoss:
    config: AlgorithmConfig
    targets: Targets
    aggregate: Aggregation
    custom: TensorFunction | None = None

    @property
    def needs_entropy(self) -> bool:
        return self.config.entropy_coef > 0

    def __call__(self, outputs: Outputs) -> tuple[Tensor, dict[str, Tensor]]:
        config, mask, logprobs = self.config, outputs.mask, outputs.scores
        targets = self.targets.take(outputs.indices, mask.device)
        old = logprobs.detach() if targets.old_logprobs is None else targets.old_logprobs
        per_token, clipped = self._surrogate(logprobs, old, targets.advantages, mask)
        if config.tis_cap is not None:
            per_token = per_token * losses.truncated_importance(old, targets.sampler_logprobs, mask, config.tis_cap)
        loss = self.aggregate(per_token, mask)
        clipped = clipped & mask & (targets.advantages != 0)
        metrics = {"loss/policy": loss, "clip_fraction": clipped.sum() / self.aggregate.tokens}
        if targets.reference_logprobs is not None and config.kl.where == "loss":
            divergence = losses.kl(logprobs, targets.reference_logprobs, mask, config.kl.estimator, config.kl.cap)
            metrics["loss/kl"] = self.aggregate(divergence, mask)
            loss = loss + config.kl.coef * metrics["loss/kl"]
        if outputs.entropy is not None:
            metrics["loss/entropy"] = self.aggregate(outputs.entropy, mask)
            loss = loss - config.entropy_coef * metrics["loss/entropy"]
        return loss, metrics

    def _surrogate(self, logprobs: Tensor, old: Tensor, advantages: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config
        if self.custom is not None:
            per_token = self.custom.compute(logprobs=logprobs, old_logprobs=old, advantages=advantages, mask=mask)
            with user_code_errors("algorithm.loss"):
                if not isinstance(per_token, Tensor):
                    raise ValueError(f"it should return a tensor, not {excerpt(per_token)}")
                check_tokens(mask, result=per_token)
                if not per_token.requires_grad:
                    raise ValueError("its result does not depend on the log-probs, so it has no gradient")
            return per_token, torch.zeros_like(mask)
        low, high = config.clip, config.clip_high or config.clip
        if config.loss == "cispo":
            return losses.cispo(logprobs, old, advantages, mask, low, high)
        function = losses.gspo if config.loss == "gspo" else losses.ppo
        return function(logprobs, old, advantages, mask, low, high, config.dual_clip)


@dataclass(frozen=True)
class ValueLoss:
    clip: float | None
    targets: Targets
    aggregate: Aggregation
    needs_entropy: bool = False

    def __call__(self, outputs: Outputs) -> tuple[Tensor, dict[str, Tensor]]:
        targets = self.targets.take(outputs.indices, outputs.mask.device)
        assert targets.old_values is not None and targets.returns is not None
        errors = losses.value_loss(outputs.scores, targets.old_values, targets.returns, outputs.mask, self.clip)
        loss = self.aggregate(errors, outputs.mask)
        return loss, {"loss/value": loss}
