"""What every reader returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlgym.trees import Tree, map_leaves, named_leaves


class DataError(ValueError):
    """A file is missing, damaged or not in its format. The message names it."""


@dataclass(frozen=True)
class Episode:
    """A recorded episode of T steps: action t, at observation t, earned reward t and led to observation t + 1."""

    observations: Tree
    """NumPy arrays of [T + 1, ...]. Some formats lack the last where `terminated`; it then repeats the one before."""
    actions: Tree
    """[T, ...]"""
    rewards: NDArray[np.float32]
    """[T]"""
    terminated: bool
    """Nothing follows the last step. Otherwise the episode was cut short, by a time limit or by the recording."""
    info: dict[str, Any] = field(default_factory=dict)
    """What else the format holds, such as an instruction."""

    def __post_init__(self) -> None:
        if self.rewards.ndim != 1:
            raise ValueError(f"rewards have the shape {self.rewards.shape}, but a step has one reward")
        for field_name, rows in ("observations", len(self) + 1), ("actions", len(self)):
            for name, leaf in named_leaves(getattr(self, field_name), field_name):
                if len(leaf) != rows:
                    raise ValueError(f"{name} has {len(leaf)} rows, but an episode of {len(self)} steps needs {rows}")

    def __len__(self) -> int:
        return len(self.rewards)


def from_steps(observations: Tree, actions: Tree, rewards: Any, terminated: bool, info: dict[str, Any]) -> Episode:
    """For formats with a row for each action, and none for where the last one led.

    After a termination nobody looks there, so the step stays. Otherwise a learner would bootstrap from an observation
    that never was, so the last row gives only its observation.
    """
    rewards = np.asarray(rewards, np.float32)
    if terminated:
        observations = map_leaves(lambda leaf: np.concatenate([leaf, leaf[-1:]]), observations)
        return Episode(observations, actions, rewards, True, info)
    return Episode(observations, map_leaves(lambda leaf: leaf[:-1], actions), rewards[:-1], False, info)
