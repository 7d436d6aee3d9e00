"""The trajectories that a step trains on, with the per-token tensors that its losses need."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rltrain.types import Trajectory


def padded(rows: Sequence[ArrayLike], dtype: torch.dtype = torch.float32) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], batch_first=True)


@dataclass
class Targets:
    """Each is [trajectories, sampled tokens], and 0 past a trajectory's end."""

    mask: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    old_logprobs: Tensor | None = None
    """The policy's before the step's first update. None: it has not changed, so the loss's own forward pass serves."""
    reference_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None

    def take(self, indices: list[int], device: torch.device | None = None) -> "Targets":
        """Those rows, cut to the longest of them."""
        width = int(self.mask[indices].sum(1).max()) if indices else 0
        tensors = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{k: v[indices, :width].to(device) for k, v in tensors.items() if v is not None})


@dataclass
class Batch:
    trajectories: list[Trajectory]
    targets: Targets

    @property
    def groups(self) -> int:
        return len({trajectory.group for trajectory in self.trajectories})

    @property
    def mean_advantages(self) -> list[float]:
        """Of the trajectories that have a reward, as `rollout_files.write` takes them."""
        means = (self.targets.advantages.double().sum(1) / self.targets.mask.sum(1)).tolist()
        return [mean for mean, t in zip(means, self.trajectories, strict=True) if t.reward is not None]
