"""Gradient accumulation: how the calls of `forward_backward` before one `optim_step` add up."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rltrain.algorithms.losses import Aggregation
from rltrain.errors import InputError
from rltrain.learning import correction
from rltrain.types import Metrics


@dataclass
class Accumulation:
    """Gradient accumulation: each call's loss is a mean, and the mini-batch's is the weighted mean of those.

    The total is not known until the last call. So gradients are weighted relative to the first call, and `grad_scale`
    corrects for that at the end. A mini-batch of one call is then computed with no scaling at all.
    """

    calls: int = 0
    trajectories: int = 0
    gaps: list[Tensor] = field(default_factory=list)
    """Between the sampler's and the trainer's log-probs, at the tokens that the present weights sampled."""
    of_pairs: bool = False
    """Whether the losses are means over preference pairs, each of which counts as a trajectory."""
    _sizes: list[int] = field(default_factory=list)
    _sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _counts: Counter[str] = field(default_factory=Counter)

    def admit(self, of_pairs: bool) -> None:
        """Refuses a call whose mean is over something else than the earlier calls'."""
        if self.trajectories and of_pairs != self.of_pairs:
            raise InputError("forward_backward and forward_backward_pairs cannot add to the same optim_step.")
        self.of_pairs = of_pairs

    def weight(self, aggregation: Aggregation) -> float:
        """Of the next call's gradient."""
        return _size(aggregation) / self._sizes[0] if self._sizes else 1.0

    def add(self, aggregation: Aggregation, metrics: dict[str, float], computed_tokens: int = 0) -> None:
        """`computed_tokens` are the sampled tokens of the trajectories that were not skipped."""
        self.calls += 1
        self.trajectories += aggregation.trajectories
        self._sizes.append(_size(aggregation))
        for name, value in metrics.items():
            # Metrics other than the losses are means over tokens, whatever the aggregation.
            count = _size(aggregation) if self.of_pairs or name.startswith("loss/") else aggregation.tokens
            if name.startswith(correction.PREFIX):
                count = computed_tokens
            self._sums[name] += value * count
            self._counts[name] += count

    @property
    def grad_scale(self) -> float:
        return self._sizes[0] / sum(self._sizes)

    @property
    def logprob_gap(self) -> float | None:
        return float(torch.cat(self.gaps).mean()) if any(map(len, self.gaps)) else None

    def metrics(self) -> Metrics:
        means = {name: total / self._counts[name] for name, total in self._sums.items()}
        return {"loss/dpo" if self.of_pairs else "loss/policy": None, "grad_norm": 0.0, **means}


def _size(aggregation: Aggregation) -> int:
    """What the loss is a mean over."""
    return aggregation.tokens if aggregation.mode == "token_mean" else aggregation.trajectories
