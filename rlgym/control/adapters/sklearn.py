"""The data sets inside scikit-learn's package as contextual bandits: see a row, guess its target."""

from typing import Any

import numpy as np
from gymnasium import spaces
from sklearn import datasets

from rlgym.control.adapters import check_known
from rlgym.control.env import BatchedEnv, Step
from rlgym.control.usage import Usage
from rlgym.trees import Tree

_CLASSES = ("breast_cancer", "digits", "iris", "wine")
_NUMBERS = ("diabetes", "linnerud")


class Bandit(BatchedEnv):
    """A data set as a bandit. An episode is one row: the right class earns 1, a number minus its MSE."""

    def __init__(self, name: str, num_envs: int, standardize: bool, split: str) -> None:
        features, targets = getattr(datasets, f"load_{name}")(return_X_y=True)
        held_out = _held_out(features, targets) if split != "all" else np.zeros(len(features), bool)
        if standardize:
            deviation = features[~held_out].std(0)
            features = (features - features[~held_out].mean(0)) / np.where(deviation > 0, deviation, 1)
        if name in _CLASSES:
            self.action_space = spaces.Discrete(targets.max() + 1)
        else:
            targets = targets.reshape(len(targets), -1)
            targets = 2 * (targets - targets.min(0)) / np.ptp(targets, axis=0) - 1
            self.action_space = spaces.Box(-1, 1, targets.shape[1:])
        self.num_envs, self.observation_space = num_envs, spaces.Box(-np.inf, np.inf, features.shape[1:])
        shown = held_out if split == "test" else ~held_out
        self._features, self._targets = features[shown].astype(np.float32), targets[shown]
        self._rng = np.random.default_rng()

    def reset(self, seed: int | None = None) -> Step:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        return Step.first(self._draw(), np.ones(self.num_envs, bool))

    def step(self, action: Tree) -> Step:
        final, targets = self._features[self._rows], self._targets[self._rows]
        reward = action == targets if targets.ndim == 1 else -np.square(action - targets).mean(1)
        always = np.ones(self.num_envs, bool)
        return Step(self._draw(), reward.astype(np.float32), always, ~always, final, always)

    def _draw(self) -> Tree:
        self._rows = self._rng.integers(len(self._features), size=self.num_envs)
        return self._features[self._rows]


def _held_out(features: Any, targets: Any) -> Any:
    """Every fifth row in the order of the targets, so that both parts cover them alike. Equal rows stay together."""
    _, first, kind = np.unique(features, axis=0, return_index=True, return_inverse=True)
    by_target = np.lexsort([first, targets.reshape(len(targets), -1)[first, 0]])
    return np.isin(kind.ravel(), by_target[2::5])


def make(name: str, num_envs: int, device: str, render: bool, args: dict[str, Any], usage: Usage) -> BatchedEnv:
    check_known("sklearn", [name], _CLASSES + _NUMBERS, "bundled data set")
    check_known(f"sklearn:{name}", args, ["standardize", "split"], "argument")
    if not isinstance(standardize := args.get("standardize", True), bool):
        raise ValueError(f"standardize is {standardize!r}, but should be true or false.")
    split = args.get("split", "all" if usage.is_original else "test" if usage.evaluation else "train")
    if split not in ("train", "test", "all"):
        raise ValueError(f"split is {split!r}, but should be train, test or all.")
    if render:
        raise ValueError(f"sklearn:{name} cannot be drawn.")
    return Bandit(name, num_envs, standardize, split)
