"""Prioritized experience replay, in its proportional form (Schaul et al., 2016)."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlgym.trees import Tree
from rltrain.control.replay.buffer import Device, Folder, ReplayBuffer
from rltrain.control.replay.errors import ReplayError
from rltrain.control.replay.layout import Layout
from rltrain.control.replay.sum_tree import SumTree

_ALL_ZERO = "Every priority is 0, so no row can be drawn. Add a small number to the priorities."


class PrioritizedSample(NamedTuple):
    """Rows that were drawn by priority, with their importance weights."""

    batch: Tree
    indices: Tensor
    """For `update_priorities`."""
    weights: Tensor
    """float32 [n]: (the least chance of any row that can be drawn / this row's chance) ** beta."""


class PrioritizedReplayBuffer(ReplayBuffer):
    """Draws rows in proportion to priority ** alpha. A new row gets the largest priority so far, and at least 1."""

    _KIND = "PrioritizedReplayBuffer"

    def __init__(
        self,
        capacity: int,
        alpha: float = 0.6,
        beta: float = 0.4,
        *,
        num_envs: int = 1,
        device: Device | None = None,
        folder: Folder | None = None,
    ) -> None:
        super().__init__(capacity, num_envs=num_envs, device=device, folder=folder)
        if not 0 <= alpha < math.inf:
            raise ReplayError(f"alpha must be 0 or more, but is {alpha}.")
        self._alpha, self.beta = float(alpha), beta

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def beta(self) -> float:
        """Set it to anneal it."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        if not 0 <= beta <= 1:
            raise ReplayError(f"beta must be from 0 to 1, but is {beta}.")
        self._beta = float(beta)

    def _allocate(self, layout: Layout, device: torch.device) -> None:
        super()._allocate(layout, device)
        self._tree = SumTree(self._capacity, self._storage.home)

    def _added(self, slots: Any) -> None:
        self._tree.add(slots)

    def sample(
        self, n: int, *, n_step: int = 1, gamma: float | None = None, length: int | None = None
    ) -> PrioritizedSample:
        """As `ReplayBuffer.sample`. A transition or a slice is drawn by the priority of its first row."""
        self._check_sample(n, n_step, gamma, length)
        slots, weights, has_mass = self._tree.draw(n, self._beta)
        if is_dynamo_compiling():
            torch._assert_async(has_mass, _ALL_ZERO)
        elif not has_mass:
            raise ReplayError(_ALL_ZERO)
        deliver = self._storage.deliver
        return PrioritizedSample(self._read(slots, n_step, gamma, length), deliver(slots), deliver(weights))

    def update_priorities(self, indices: Tensor, priorities: Tensor) -> None:
        """A priority is finite and not negative, such as an absolute error. A row at 0 is never drawn."""
        if not self._is_allocated:
            raise ReplayError("The replay buffer is empty, so it has no priorities to update.")
        indices, priorities = self._at_home(indices), self._at_home(priorities)
        if indices.dtype not in (torch.int64, torch.int32) or indices.dim() != 1:
            raise ReplayError("indices must be integers along one axis, as sample returns them.")
        if priorities.shape != indices.shape:
            raise ReplayError(f"priorities has shape {list(priorities.shape)}, but indices has {list(indices.shape)}.")
        if indices.shape[0] == 0:
            return
        fine = self._tree.update(indices, priorities, self._alpha, self._ring.size())
        if is_dynamo_compiling():
            torch._assert_async(fine, "A priority is negative, NaN or infinite, or an index is not a row's.")
        elif not fine:
            for index in indices.tolist():
                if not 0 <= index < len(self):
                    raise ReplayError(f"Index {index} is not one of the buffer's {len(self)} rows.")
            bad = next(priority for priority in priorities.tolist() if not 0 <= priority < math.inf)
            raise ReplayError(f"A priority is {bad:g}. Each must be finite and not negative.")

    def _at_home(self, values: Any) -> Tensor:
        if isinstance(values, Tensor) and values.device == self._storage.home and not values.requires_grad:
            return values
        return torch.as_tensor(values, device=self._storage.home).detach()

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"alpha": self._alpha, "beta": self._beta}

    def _state(self) -> dict[str, Any]:
        return {"largest": self._tree.largest.item() if self._is_allocated else 1.0}

    def _columns(self, rows: int) -> dict[str, Tensor]:
        return super()._columns(rows) | {"priorities": self._tree.sums[:rows]}

    def _restored(self, facts: dict[str, Any]) -> None:
        super()._restored(facts)
        self._tree.largest.fill_(facts["largest"])
        self._tree.sums[len(self) :] = 0
        self._tree.rebuild()
