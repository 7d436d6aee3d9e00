"""What every backend does with a micro-batch's flat scores, and with the workers' shares of a step."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rltrain.backends.protocol import Loss, Outputs
from rltrain.errors import RunStoppedError
from rltrain.types import Segment, StopReason, Trajectory

# Every worker takes part in every round's collectives. One that has no share computes this, and drops the result.
FILLER = Trajectory([Segment.from_turn([3], [4], [0.0], [0])], 0.0, StopReason.STOP, group=0, row=0)


def members_of(trajectories: Sequence[Trajectory], indices: list[int]) -> list[Trajectory]:
    return [trajectories[index] for index in indices] or [FILLER]


def outputs_of(indices: list[int], members: Sequence[Trajectory], scores: Tensor, entropy: Tensor | None) -> Outputs:
    counts = torch.tensor([trajectory.sampled_count for trajectory in members])
    mask = (torch.arange(int(counts.max())) < counts[:, None]).to(scores.device)
    zeros = scores.new_zeros(mask.shape)
    entropy = None if entropy is None else zeros.masked_scatter(mask, entropy)
    return Outputs(indices, mask, zeros.masked_scatter(mask, scores), entropy)


@dataclass
class WorkerResult:
    """One worker's share of a call's results. Of the workers that divide a micro-batch, only one `reports` it."""

    scores: Tensor
    reports: bool
    loss: float = 0.0
    metrics: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory], reports: bool) -> "WorkerResult":
        return cls(torch.zeros(len(trajectories), max((t.sampled_count for t in trajectories), default=0)), reports)

    def place(self, outputs: Outputs) -> None:
        if outputs.indices and self.reports:
            self.scores[outputs.indices, : outputs.scores.shape[1]] = outputs.scores.detach().cpu()

    def apply(self, loss: Loss, outputs: Outputs) -> Tensor:
        """Counts the micro-batch, and returns its share of the loss."""
        share, shares = loss(outputs) if outputs.indices else (outputs.scores.sum() * 0, {})
        self.place(outputs)
        if self.reports:
            self.loss += share.item()
            self.metrics.update({name: value.item() for name, value in shares.items()})
        return share


def add_metrics(shares: Iterable[Counter[str]]) -> dict[str, float]:
    total = Counter[str]()
    for share in shares:
        total.update(share)
    return dict(total)


def check_finite(role: str, loss: float, grad_norm: float) -> None:
    if not math.isfinite(loss + grad_norm):
        raise RunStoppedError(
            f"The {role}'s loss or gradient is not finite (loss {loss:.3g}, gradient norm "
            f"{grad_norm:.3g}), so the update was not applied. Check the rewards' scale. "
            "To go on with a lower optim.lr, set a new run.dir, and run.resume to a checkpoint."
        )
