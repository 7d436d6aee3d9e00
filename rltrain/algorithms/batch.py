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
    """NaN at a token that no engine sampled: the old log-prob stands in."""
    advantages: Tensor
    old_logprobs: Tensor | None = None
    """The policy's before the step's first update. Where None or NaN, the loss's own forward pass gives them."""
    reference_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None

    def take(self, rows: list[int]) -> "Targets":
        """Those rows, cut to the longest of them. All rows in order are not copied."""
        chosen = slice(None) if rows == list(range(len(self.mask))) else rows
        width = np.count_nonzero(self.mask.numpy()[chosen].any(0))
        return Targets(**{name: torch.from_numpy(array[chosen, :width]) for name, array in self._arrays().items()})

    def ragged(self) -> "RaggedTargets":
        arrays = self._arrays()
        ends = [np.count_nonzero(row) for row in arrays.pop("mask")]
        return RaggedTargets({name: [a[row, :end] for row, end in enumerate(ends)] for name, a in arrays.items()})

    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {name: tensor.numpy() for name, tensor in vars(self).items() if tensor is not None}


@dataclass(frozen=True)
class RaggedTargets:
    """`Targets` as a loss carries them to the workers: each row without its padding, and not copied."""

    rows: dict[str, list[NDArray[Any]]]

    def take(self, rows: list[int]) -> "RaggedTargets":
        return RaggedTargets({name: [own[row] for row in rows] for name, own in self.rows.items()})

    def pad(self, mask: Tensor) -> Targets:
        """On the device of `mask`, which is that of these rows."""
        # From pinned memory, the copy to a GPU does not wait for the forward pass.
        tensors = {name: padded(own).pin_memory() if mask.is_cuda else padded(own) for name, own in self.rows.items()}
        return Targets(mask, **{name: x.to(mask.device, non_blocking=True) for name, x in tensors.items()})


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
        means = (self.targets.advantages.numpy().sum(1, np.float64) / self.targets.mask.numpy().sum(1)).tolist()
        return [mean for mean, t in zip(means, self.trajectories, strict=True) if t.reward is not None]
