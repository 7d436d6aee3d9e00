"""Small environments whose every transition is known, and a way to build an algorithm without a run."""

from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from rltrain.config.load import load_config
from rltrain.control.bc import Bc
from rltrain.control.dqn import Dqn
from rltrain.control.sac import Sac
from rltrain.control.stream import Stream
from rltrain.launch.control import open_env

CPU = torch.device("cpu")
NUMBERS = spaces.Box(-np.inf, np.inf, (1,), np.float32)
ACTIONS = {
    "discrete": spaces.Discrete(3, start=5),
    "box": spaces.Box(np.float32([[0, -8]]), np.float32([[0.3, -2]])),
    "unbounded": NUMBERS,
    "huge": spaces.Box(-np.finfo(np.float32).max, np.finfo(np.float32).max, (1,)),
    "whole": spaces.Box(0, 5, (1,), np.int64),
    "pair": spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)]),
}


class Counter(gymnasium.Env):
    """Shows its step and pays ten times that. Episodes last 3 steps, and are cut short and terminate by turns."""

    observation_space = NUMBERS

    def __init__(self, action="discrete", poison=False):
        self.action_space, self.poison, self.episodes = ACTIONS[action], poison, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.episodes = 0, 0 if seed is not None else self.episodes + 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.place += 1
        over, ends = self.place == 3, self.episodes % 2 == 1
        return np.float32([self.place]), np.nan if self.poison else 10.0 * self.place, over and ends, over, {}


def counters(num_envs, mode, action):
    return SyncVectorEnv([lambda: Counter(action)] * num_envs, autoreset_mode=mode)


class Doors(gymnasium.Env):
    """Door i pays i, and one of the three is locked. The last observation locks them all."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(view=NUMBERS, action_mask=spaces.MultiBinary(3))

    def __init__(self, all_locked=False):
        self.all_locked = all_locked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self._observe(), {}

    def _observe(self):
        self.open = (np.arange(3) != self.np_random.integers(3)) & (self.place < 2) & (not self.all_locked)
        return {"view": np.float32([self.place]), "action_mask": self.open.astype(np.int8)}

    def step(self, action):
        assert self.open[action]
        self.place += 1
        return self._observe(), float(action), self.place == 2, False, {}


class Lamp(Counter):
    """Shows a picture too."""

    observation_space = spaces.Dict(picture=spaces.Box(0, 255, (6, 6, 3), np.uint8), place=NUMBERS)

    def reset(self, **arguments):
        return self._observe(super().reset(**arguments)[0]), {}

    def step(self, action):
        place, *rest = super().step(action)
        return self._observe(place), *rest

    def _observe(self, place):
        return {"picture": np.full((6, 6, 3), 80 * self.place, np.uint8), "place": place}


def settings(name, env, changes):
    base = {"kind": "control", "algorithm.name": name, "model.hidden": [16], "algorithm.minibatch_size": 16}
    if env:
        base["env.id"] = env if ":" in env else f"{__file__}:{env}"
    if name != "bc":
        base |= {"env.num_envs": 2, "rollout.steps_per_env": 12, "algorithm.warmup_env_steps": 8}
        base |= {"env.args.action": "box"} if name == "sac" and env in ("Counter", "Lamp", "counters") else {}
    return base | changes


def build(name, env="Counter", **changes):
    config, stream = load_config(settings(name, env, changes)), None
    if env:
        stream = Stream(open_env(config.env, config.env.num_envs or 1, CPU), CPU)
        stream.reset(0)
    torch.manual_seed(0)
    return {"dqn": Dqn, "sac": Sac, "bc": Bc}[name](config, stream, CPU, Path("scratch"))


def advance(algorithm, steps=1):
    """As the loop does. Returns the last step's metrics."""
    for _ in range(steps):
        metrics = algorithm.step()
        algorithm.stream.take_episodes()
    return metrics
