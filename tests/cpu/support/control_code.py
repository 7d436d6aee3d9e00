"""Environments that a user might write, some of them faulty."""

import os
import signal

import gymnasium
import numpy as np


class Corridor(gymnasium.Env):
    """An episode lasts `length` steps, and each pays 1. `fault` happens once, in the step `at`."""

    observation_space = gymnasium.spaces.Box(0, 100, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=5, fault=None, at=0):
        self.length, self.fault, self.at, self.steps = length, fault, at, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return np.full(1, np.nan if self.fault == "reset" and self.steps > self.at else 0, np.float32), {}

    def step(self, action):
        self.place, self.steps = self.place + 1, self.steps + 1
        fault = self.fault if self.steps == self.at else None
        if fault == "raise":
            raise KeyError("no such door")
        if fault == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        if fault == "group signal":
            os.killpg(0, signal.SIGTERM)
        seen = {"observation": np.nan, "infinity": np.inf}.get(fault, min(self.place, 100))
        observation = np.full(1, seen, np.float32)
        return observation, np.inf if fault == "reward" else 1.0, self.place == self.length, False, {}


class Flags(Corridor):
    """Its observation has nothing to normalise, and is nested under `key`."""

    def __init__(self, key="flags"):
        super().__init__()
        self.key, inner = key, gymnasium.spaces.Dict({key: gymnasium.spaces.MultiBinary(2)})
        self.observation_space = gymnasium.spaces.Dict(inner=inner, other=gymnasium.spaces.MultiBinary(1))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


if "Corridor-v0" not in gymnasium.registry:
    gymnasium.register("Corridor-v0", Corridor)
