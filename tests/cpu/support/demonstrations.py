"""Recorded episodes for behaviour cloning."""

from pathlib import Path

import numpy as np


def record(name, *episodes):
    """Each is T + 1 observations and T actions. V-D4RL's layout takes arrays of any shape."""
    Path(name).mkdir(exist_ok=True)
    for i, (observations, actions) in enumerate(episodes):
        actions, ones = np.asarray(actions), np.ones(len(observations), np.float32)
        arrays = {"image": observations, "action": np.concatenate([actions[:1], actions])}
        np.savez(f"{name}/{i}.npz", **arrays, reward=ones, discount=ones)
    return f"vd4rl:{name}"


PLACES = np.float32([[0], [1], [2], [3]])
COUNTED = PLACES, [5, 7, 6]
