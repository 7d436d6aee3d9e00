"""How evenly a mixture of experts spreads the sampled tokens over its experts."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rltrain.backends.model_part import gather


class ExpertLoad:
    """For each layer, how many sampled tokens each expert has helped to predict, in this worker's passes.

    Prompts and padding do not count, so the total does not depend on how the passes were packed or divided.
    """

    def __init__(self, experts: int) -> None:
        self._experts = experts
        self._counts: dict[int, Tensor] = {}

    def add(self, choices: Mapping[int, Tensor]) -> None:
        """`choices` are by layer, [sampled tokens, top-k]. It does not wait for the device, as `bincount` would."""
        for layer, chosen in choices.items():
            # One more count takes the numbers past the last expert, by which some routers choose none.
            bins = chosen.flatten().long().clamp(max=self._experts)
            if layer not in self._counts:
                self._counts[layer] = bins.new_zeros(self._experts + 1)
            self._counts[layer].scatter_add_(0, bins, torch.ones_like(bins))

    def clear(self) -> None:
        self._counts = {}

    def metrics(self, over_workers: bool) -> dict[str, float]:
        """Means over the layers. With `over_workers`, all workers must call it together."""
        own = {layer: counts[:-1].cpu().numpy() for layer, counts in self._counts.items()}
        totals: dict[int, NDArray[np.int64]] = {}
        for found in gather(own) if over_workers else [own]:
            totals |= {layer: totals.get(layer, 0) + counts for layer, counts in found.items()}
        if not (layers := [counts for _, counts in sorted(totals.items()) if counts.any()]):
            return {}
        counts = np.stack(layers)
        busiest = counts.max(1) / counts.mean(1)
        return {"experts/max_load": float(busiest.mean()), "experts/idle": float((counts == 0).mean())}
