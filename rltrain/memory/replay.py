"""Adds the gradient of earlier `forward_backward` calls once more, after a later call has spoilt their sum."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rltrain.backends.protocol import Loss, Outputs

RowGradients = dict[int, Tensor]
"""By trajectory: a loss's derivative by a value of each sampled token."""


@dataclass(frozen=True)
class RecordedLoss:
    """A linear loss with the gradient that another has had. The user's function might give another one by now."""

    by_scores: RowGradients = field(default_factory=dict)
    by_entropy: RowGradients = field(default_factory=dict)
    rows: Sequence[int] | None = None

    @property
    def needs_entropy(self) -> bool:
        return bool(self.by_entropy)

    def take(self, rows: list[int]) -> "RecordedLoss":
        return replace(self, rows=rows if self.rows is None else [self.rows[row] for row in rows])

    def __call__(self, outputs: Outputs) -> tuple[Tensor, dict[str, Tensor]]:
        loss, nothing = outputs.scores.new_zeros(()), outputs.scores.new_zeros(0)
        for values, recorded in ((outputs.scores, self.by_scores), (outputs.entropy, self.by_entropy)):
            if values is not None:
                # Each row has the padding of the micro-batch that it was in.
                width = values.shape[1]
                gradient = pad_sequence([recorded.get(row, nothing)[:width] for row in self.rows or ()], True)
                gradient = torch.nn.functional.pad(gradient, (0, width - gradient.shape[1]))
                loss = loss + (values * gradient.where(outputs.mask, 0)).sum()
        return loss, {}


@dataclass(frozen=True)
class RecordingLoss:
    """A loss that notes its derivatives in `recorded` as the backward pass finds them."""

    loss: Loss
    recorded: RecordedLoss

    @property
    def needs_entropy(self) -> bool:
        return self.loss.needs_entropy

    def take(self, rows: list[int]) -> "RecordingLoss":
        return RecordingLoss(self.loss.take(rows), self.recorded.take(rows))

    def __call__(self, outputs: Outputs) -> tuple[Tensor, dict[str, Tensor]]:
        for values, into in ((outputs.scores, self.recorded.by_scores), (outputs.entropy, self.recorded.by_entropy)):
            if values is not None and values.requires_grad:
                values.register_hook(partial(_note, into, self.recorded.rows or ()))
        return self.loss(outputs)


def _note(into: RowGradients, rows: Sequence[int], gradient: Tensor) -> None:
    into.update(zip(rows, gradient.detach().clone(), strict=True))
