"""The trajectories that a step trains on, with the per-token tensors that its losses need."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from rltrain.types import Trajectory


def padded(rows: Sequence[ArrayLike], dtype: torch.dtype = torch.float32) -> Tensor:
    """[rows, the longest's length], with 0 past each row's end."""
    arrays = [np.asarray(row) for row in rows]
    result = torch.zeros(len(arrays), max(map(len, arrays), default=0), dtype=dtype)
    for target, array in zip(result.numpy(), arrays, strict=True):
        target[: len(array)] = array
    return result


@dataclass
class Targets:
    """What a loss needs beside the model's outputs. Each is [trajectories, sampled tokens], and 0 past a row's end."""

    mask: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    old_logprobs: Tensor | None = None
    """The policy's before the step's first update. None: it has not changed, so the loss's own forward pass serves."""
    reference_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None

    def take(self, rows: list[int]) -> "Targets":
        """Those rows, cut to the longest of them."""
        width = np.count_nonzero(self.mask.numpy()[rows].any(0))
        return Targets(**{name: torch.from_numpy(t.numpy()[rows, :width]) for name, t in self._tensors().items()})

    def to(self, device: torch.device) -> "Targets":
        return Targets(**{name: tensor.to(device) for name, tensor in self._tensors().items()})

    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def __getstate__(self) -> dict[str, NDArray[Any]]:
        """Each micro-batch takes its own to a worker, and an array pickles many times faster than a small tensor."""
        return {name: tensor.numpy() for name, tensor in self._tensors().items()}

    def __setstate__(self, arrays: dict[str, NDArray[Any]]) -> None:
        vars(self).update(vars(Targets(**{name: torch.from_numpy(array) for name, array in arrays.items()})))


@dataclass
class Batch:
    """A step's trajectories, with their targets."""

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
