"""The worker's side of a pass: what every backend does with its share, and with a micro-batch's flat scores."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rltrain.backends.protocol import Outputs, T
from rltrain.backends.shares import InputSpec, MicroBatch, Share, ShareResult, run_pass
from rltrain.errors import RunStoppedError
from rltrain.models.upload import upload
from rltrain.types import Trajectory

if TYPE_CHECKING:
    from rltrain.config.schema.model import Recomputation


class ModelPart(ABC):
    """One worker's part of a model. Where that is the whole model, it is a `Scorer`."""

    @abstractmethod
    def input_spec(self) -> InputSpec:
        """What the driver needs to know to make this worker's share."""

    @abstractmethod
    def score_share(self, share: Share) -> ShareResult:
        """All of the model's workers must call it together."""

    @abstractmethod
    def offload(self) -> None:
        """Gives up its GPU memory until the next call."""

    def refit(self, micro_batch_tokens: int, recomputation: Recomputation) -> None:  # noqa: B027
        """Takes a changed memory plan, between passes. All of the model's workers must call it together."""

    def score(self, trajectories: Sequence[Trajectory]) -> Tensor:
        return run_pass([self.input_spec()], lambda shares: [self.score_share(shares[0])], trajectories).scores


class AdapterOff(ModelPart):
    """The reference model of a LoRA run: the policy's own base weights."""

    def __init__(self, policy: ModelPart, without_adapter: Callable[[], AbstractContextManager[object]]) -> None:
        self._policy, self._without_adapter = policy, without_adapter

    def input_spec(self) -> InputSpec:
        return replace(self._policy.input_spec(), replays_experts=False)

    def score_share(self, share: Share) -> ShareResult:
        with self._without_adapter():
            return self._policy.score_share(share)

    def offload(self) -> None:
        self._policy.offload()


class ShareRecorder:
    """Takes each micro-batch's flat scores, one per sampled token, and builds a worker's `ShareResult`.

    They stay on the device until that is asked for, so that no micro-batch waits for it.
    """

    def __init__(self, reports: bool) -> None:
        """Of the workers that divide a micro-batch, only one `reports` it."""
        self._reports = reports
        self._scores: list[tuple[MicroBatch, Tensor]] = []
        self._losses: list[Tensor] = []
        self._metrics: list[tuple[int, dict[str, Tensor]]] = []

    def record(self, batch: MicroBatch, scores: Tensor, entropy: Tensor | None) -> Tensor:
        """Returns the micro-batch's share of the loss, which is 0 where it has no loss."""
        loss = batch.loss
        share, metrics = (scores.sum() * 0, {}) if loss is None else loss(_outputs(batch, scores, entropy))
        if self._reports and batch.rows:
            self._scores.append((batch, scores.detach()))
            self._losses.append(share.detach())
            self.record_metrics(batch, metrics)
        return share

    def record_metrics(self, batch: MicroBatch, metrics: dict[str, Tensor]) -> None:
        if self._reports:
            self._metrics.append((sum(batch.sampled_counts), {name: x.detach() for name, x in metrics.items()}))

    @property
    def loss(self) -> float:
        """The sum of the losses that it has reported."""
        return sum((share.item() for share in self._losses), 0.0)

    @property
    def result(self) -> ShareResult:
        result = ShareResult()
        for batch, scores in self._scores:
            by_row = np.split(scores.float().cpu().numpy(), np.cumsum(batch.sampled_counts[:-1], dtype=int))
            result.scores.update(zip(batch.rows, by_row, strict=True))
        for tokens, metrics in self._metrics:
            result.metrics.update({name: value.item() for name, value in metrics.items()})
            result.metric_tokens.update(dict.fromkeys(metrics, tokens))
        return result


def _outputs(batch: MicroBatch, scores: Tensor, entropy: Tensor | None) -> Outputs:
    counts, device = np.array(batch.sampled_counts), scores.device
    mask = np.arange(counts.max()) < counts[:, None]
    places = upload(np.flatnonzero(mask), device)
    sampled_ids = np.concatenate([given.token_ids[given.loss_mask] for given in batch.inputs])

    def padded(flat: Tensor) -> Tensor:
        return flat.new_zeros(mask.size).index_copy(0, places, flat).view(mask.shape)

    token_ids = padded(upload(sampled_ids, device, torch.long))
    return Outputs(upload(mask, device), padded(scores), None if entropy is None else padded(entropy), token_ids)


def gather(value: T) -> list[T]:
    """Each worker's `value`, by rank."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def check_finite(role: str, loss: float, grad_norm: float) -> None:
    if not math.isfinite(loss + grad_norm):
        raise RunStoppedError(
            f"The {role}'s loss or gradient is not finite (loss {loss:.3g}, gradient norm "
            f"{grad_norm:.3g}), so the update was not applied. In RL, check the rewards' scale. "
            "To go on with a lower optim.lr, set a new run.dir, and run.resume to a checkpoint."
        )
