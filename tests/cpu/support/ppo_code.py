"""Small environments for PPO, each with one property, and a way to build PPO on them without a run."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from rlgym.control.copies import SingleEnv, SingleStep
from rlgym.control.factories import batch
from rltrain.config.load import load_config
from rltrain.control.ppo import Ppo
from rltrain.control.stream import Stream

NUMBER = spaces.Box(-np.inf, np.inf, (1,))


def build(make_env, copies=2, steps=8, **changes):
    config = load_config({"kind": "control", "env.id": "given", "rollout.steps_per_env": steps, **changes})
    stream = Stream(batch("given", make_env, copies), torch.device("cpu"))
    torch.manual_seed(config.seed)
    ppo = Ppo(config, stream, stream.device, None)
    stream.reset(config.seed)
    return ppo, stream


def number(value):
    return np.array([value], np.float32)


class Count(gymnasium.Env):
    """Shows 100, 101 and 102, and ends on 103. Each step pays 5."""

    observation_space, action_space = NUMBER, spaces.Discrete(2)

    def __init__(self, is_cut=True):
        self.is_cut = is_cut

    def reset(self, *, seed=None, options=None):
        self.shown = 100
        return number(self.shown), {}

    def step(self, action):
        self.shown += 1
        ends = self.shown == 103
        return number(self.shown), 5.0, ends and not self.is_cut, ends and self.is_cut, {}


class Glance(gymnasium.Env):
    """Pays for saying which half of a picture has the dot."""

    action_space = spaces.Discrete(2)

    def __init__(self, side=6):
        self.side, self.observation_space = side, spaces.Box(0, 255, (side, side, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (y, x), dot = self.np_random.integers(6, size=2), self.side // 6
        picture, self.half = np.zeros(self.observation_space.shape, np.uint8), x // 3
        picture[y * dot : (y + 1) * dot, x * dot : (x + 1) * dot] = 255
        return picture, {}

    def step(self, action):
        return np.zeros(self.observation_space.shape, np.uint8), float(action == self.half), True, False, {}


class Unruly(SingleEnv):
    """Agents act, earn and leave at random. One that is not active sees NaN, and its mask allows nothing.

    An observation is the number of the agent's next action, by which `earned` has what that action should be credited.
    """

    agents = ("a", "b", "c")
    observation_space = spaces.Dict(dict.fromkeys(agents, spaces.Dict(id=NUMBER, action_mask=spaces.MultiBinary(2))))
    action_space = spaces.Dict(dict.fromkeys(agents, spaces.Discrete(2)))

    def __init__(self, earned):
        self.earned = earned

    def reset(self, seed):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.alive, self.last = np.ones(3, bool), [None] * 3
        return self._next_turn(), self.active

    def step(self, action):
        rewards = self.random.integers(1, 9, 3) * 1.0
        for i, agent in enumerate(self.agents):
            assert not self.active[i] or action[agent] == self.last[i] % 2
            if self.alive[i] and self.last[i] is not None:
                self.earned[self.last[i]] += rewards[i]
        leaves = self.alive & (self.random.random(3) < 0.1)
        self.alive = self.alive & ~leaves
        return SingleStep(self._next_turn(), rewards, leaves, np.zeros(3, bool), self.active)

    def _next_turn(self):
        self.active = np.zeros(3, bool)
        while self.alive.any() and not self.active.any():
            self.active = self.alive & (self.random.random(3) < 0.3)
        seen = {agent: {"id": number(np.nan), "action_mask": np.zeros(2, np.int8)} for agent in self.agents}
        for i in np.flatnonzero(self.active):
            self.last[i] = own = len(self.earned)
            self.earned.append(0.0)
            seen[self.agents[i]] = {"id": number(own), "action_mask": np.eye(2, dtype=np.int8)[own % 2]}
        return seen


class Relay(SingleEnv):
    """Two agents take a turn each, seeing a coin of their own. `first` should repeat its coin, `second` the opposite.

    Both are paid after the second turn. `bonus` adds that much of the other's coin, which no action changes.
    """

    agents = ("first", "second")
    observation_space = action_space = spaces.Dict(dict.fromkeys(agents, spaces.Discrete(2)))

    def __init__(self, bonus=0.0):
        self.bonus = bonus

    def reset(self, seed):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.coins, self.said = self.random.integers(2, size=2), []
        self.seen = dict(zip(self.agents, self.coins, strict=True))
        return self.seen, [True, False]

    def step(self, action):
        self.said.append(action[self.agents[len(self.said)]])
        if len(self.said) == 1:
            return SingleStep(self.seen, [0.0, 0.0], [False, False], [False, False], [False, True])
        rewards = (self.said == self.coins ^ [0, 1]) + self.bonus * self.coins[::-1]
        return SingleStep(self.seen, rewards, [True, True], [False, False], [False, False])
