"""A loss that gives each token a weight of its own."""

from dataclasses import dataclass, replace

import torch


@dataclass
class Weighted:
    """Gives each trajectory its own weight, so that a mix-up between rows shows."""

    needs_entropy: bool = False
    scale: float = 0.01
    rows: list | None = None

    def take(self, rows):
        return replace(self, rows=rows)

    def __call__(self, outputs):
        per_token = outputs.scores + (outputs.entropy if self.needs_entropy else 0)
        loss = self.scale * (per_token.where(outputs.mask, 0).sum(1) * (torch.tensor(self.rows) - 4.5)).sum()
        return loss, {"loss": loss}
