"""Applies the corrections for the sampler that the settings choose, and warns where they leave little to learn from."""

import logging

import torch
from torch import Tensor

from rltrain.algorithms.corrections import MASKS, truncated_importance
from rltrain.config.schema.algorithm import AlgorithmConfig
from rltrain.runs.sampler_check import REPEAT_WARNING_EVERY
from rltrain.types import Metrics

log = logging.getLogger(__name__)

PREFIX = "correction/"
"""Of the metrics here. Each is a mean over the sampled tokens of the trajectories that were computed."""
_MOSTLY_MASKED = 0.5
_LOW_WEIGHT = 0.1


def correction_weights(
    config: AlgorithmConfig, for_weights: Tensor, for_masks: Tensor, has_sampler: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """What multiplies each token's policy loss, and each metric's value at each token.

    `for_weights` and `for_masks` are log(p_trainer / p_sampler). They count where `has_sampler` is true.
    """
    weights, metrics = torch.ones_like(for_weights), {}
    if config.tis_cap is not None:
        weights, metrics["truncated"] = truncated_importance(for_weights, has_sampler, config.tis_cap, config.tis_level)
    for name, bounds in config.mask:
        if bounds:
            masked = metrics[f"masked_{name}"] = ~MASKS[name](for_masks, has_sampler, *bounds)
            metrics["masked"] = masked | metrics.get("masked", masked)
            weights = weights.masked_fill(masked, 0)
    if metrics:
        metrics["weight"] = weights
    return weights, {PREFIX + name: values for name, values in metrics.items()}


class CorrectionCheck:
    """Warns of an update whose corrections have taken most of its gradient. The next samples may do better."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self._config, self._warned_at = config, -REPEAT_WARNING_EVERY

    def observe(self, step: int, metrics: Metrics) -> None:
        if step >= self._warned_at + REPEAT_WARNING_EVERY and (finding := self._finding(metrics)):
            self._warned_at = step
            log.warning(f"Step {step}: {finding}")

    def _finding(self, metrics: Metrics) -> str | None:
        masked, weight = metrics.get(f"{PREFIX}masked") or 0, metrics.get(f"{PREFIX}weight")
        closer = "bring the sampler closer to the trainer, with fresher samples or a higher precision"
        if masked > _MOSTLY_MASKED:
            name = max(MASKS, key=lambda name: metrics.get(f"{PREFIX}masked_{name}") or 0)
            instead = ", use algorithm.mask.geometric for long responses" * (name == "sequence")
            return (
                f"the masks left {masked:.0%} of an update's tokens out of the policy loss. "
                f"Widen algorithm.mask.{name}{instead}, or {closer}."
            )
        if weight is not None and weight < _LOW_WEIGHT:
            instead = "Set algorithm.tis_level=token, or" if self._config.tis_level == "sequence" else "To learn,"
            return f"an update's importance weights average {weight:.2g}, so little is learnt. {instead} {closer}."
        return None
