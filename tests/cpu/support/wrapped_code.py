"""Environments that hide something behind a wrapper or a method, or that do not do what they declare."""

import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

import rlgym

NUMBER = spaces.Box(-np.inf, np.inf, (1,))


class Once(gymnasium.Env):
    """Shows -1 or 1, and ends after one action."""

    observation_space, action_space = NUMBER, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = int(self.np_random.choice([-1, 1]))
        return self.shown(), {}

    def shown(self):
        return np.float32([self.sign])

    def step(self, action):
        return self.shown(), self.pay(action), True, False, {}

    def pay(self, action):
        return float(action == (self.sign > 0))


class Dial(Once):
    """The best action is at 70% of its range."""

    def __init__(self, high):
        self.high, self.action_space = high, spaces.Box(0, high, (1,))

    def pay(self, action):
        return -abs(float(action[0]) / self.high - 0.7)


class Faint(Once):
    """The sign is in tiny numbers, or in a picture whose bounds say nothing of its values."""

    def __init__(self, size, pays=1.0, shape=(1,), high=np.inf):
        self.size, self.pays, self.observation_space = size, pays, spaces.Box(-high, high, tuple(shape))

    def shown(self):
        values = np.full(self.observation_space.shape, self.sign * self.size, np.float32)
        values[: len(values) // 2] *= -1
        return values

    def pay(self, action):
        return super().pay(action) * self.pays


LIES = {
    "choice": (spaces.Discrete(2), 1, 5),
    "picture": (spaces.Box(0, 255, (6, 6, 3), np.uint8), np.zeros((6, 6, 3), np.uint8), np.full((6, 6, 3), 0.5)),
    "byte": (spaces.Box(0, 255, (2,), np.uint8), np.zeros(2, np.uint8), np.array([3, 300])),
    "shape": (spaces.Box(0, 1, (2,)), np.zeros(2, np.float32), np.zeros(4, np.float32)),
    "mask": (
        spaces.Dict(x=NUMBER, action_mask=spaces.Box(-1e9, 1, (2,))),
        {"x": np.zeros(1), "action_mask": np.ones(2)},
        {"x": np.zeros(1), "action_mask": np.array([0, -1e9])},
    ),
}


class Liar(gymnasium.Env):
    """Leaves its space after so many moves."""

    action_space = spaces.Discrete(2)

    def __init__(self, lie, after=0):
        self.observation_space, self.right, self.wrong = LIES[lie]
        self.left = after

    def reset(self, *, seed=None, options=None):
        return self.right if self.left > 0 else self.wrong, {}

    def step(self, action):
        self.left -= 1
        return self.reset()[0], 0.0, False, False, {}


def liar(num_envs, form, **args):
    if form == "batched":
        return Reusing(num_envs, lambda: Liar(**args))
    return SyncVectorEnv([lambda: wrappers.FlattenObservation(Liar(**args))] * num_envs)


class Reusing(rlgym.BatchedEnv):
    """Writes each step into the same arrays, and overwrites its action."""

    def __init__(self, num_envs, build=lambda: gymnasium.make("CartPole-v1", max_episode_steps=12)):
        self.num_envs, self.envs, self.arrays = num_envs, [build() for _ in range(num_envs)], {}
        self.observation_space, self.action_space = self.envs[0].observation_space, self.envs[0].action_space

    def into(self, name, values):
        array = self.arrays.setdefault(name, np.array(values))
        array[:] = values
        return array

    def reset(self, seed=None):
        seen = [env.reset(seed=seed + i)[0] for i, env in enumerate(self.envs)]
        return rlgym.Step.first(self.into("observation", seen), np.ones(self.num_envs, bool))

    def step(self, action):
        rows = []
        for env, own in zip(self.envs, action, strict=True):
            last, reward, terminated, truncated, _ = env.step(own)
            seen = env.reset()[0] if terminated or truncated else last
            rows.append((seen, reward, terminated, truncated and not terminated, last, True))
        action[:] = 0
        return rlgym.Step(*map(self.into, rlgym.Step._fields, zip(*rows, strict=True)))


class Doors(gymnasium.Env):
    """One door of four is open, and taking another is an error."""

    action_space = spaces.Discrete(4)

    def __init__(self, where="method", shuts_after=None):
        self.where, self.left = where, shuts_after or np.inf
        self.observation_space = NUMBER
        if where == "method":
            self.action_masks = lambda: self.mask().astype(bool).tolist()
        else:
            self.observation_space = spaces.Dict(x=NUMBER, action_mask=spaces.MultiBinary(4))

    def mask(self):
        return np.eye(4, dtype=np.int8)[self.open] * (self.left > 0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.next(), {}

    def next(self):
        self.open, x = self.np_random.integers(4), np.float32([self.time])
        return x if self.where == "method" else {"x": x, "action_mask": self.mask()}

    def step(self, action):
        assert action == self.open or not self.left > 0, "that door is shut"
        self.time, self.left = self.time + 1, self.left - 1
        return self.next(), 1.0, False, self.time == 5, {}


def doors(num_envs, form):
    if form == "batched":
        env = Reusing(num_envs, Doors)
        env.action_masks = lambda: [one.mask() for one in env.envs]
        return env
    if form == "flattened vector":
        return wrappers.vector.FlattenObservation(SyncVectorEnv([lambda: Doors("observation")] * num_envs))
    return {"sync": SyncVectorEnv, "async": AsyncVectorEnv}[form]([Doors] * num_envs)


class Game(Once):
    """Three moves, each of which pays 25 and costs a life."""

    def reset(self, *, seed=None, options=None):
        self.lives = 3
        return super().reset(seed=seed)

    def step(self, action):
        self.lives -= 1
        return self.shown(), 25.0, not self.lives, False, {"lives": self.lives}


class EpisodicLife(gymnasium.Wrapper):
    """As Atari's customary wrapper: an episode for each life."""

    over = True

    def step(self, action):
        observation, reward, self.over, truncated, info = self.env.step(action)
        return observation, reward, True, truncated, info

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed) if self.over or seed is not None else (self.unwrapped.shown(), {})


def games(num_envs, mode="NextStep"):
    copies = SyncVectorEnv([lambda: EpisodicLife(Game())] * num_envs, autoreset_mode=mode)
    return wrappers.vector.ClipReward(copies, -1, 1)


class Offset(Once):
    """Shows 999 or 1001. One episode alone does not tell which of the two is the higher."""

    def shown(self):
        return np.float32([1000 + self.sign])


class Centre(gymnasium.ObservationWrapper):
    """A user's own running mean."""

    def __init__(self, env):
        super().__init__(env)
        self.total, self.count = np.zeros(1), 0

    def observation(self, observation):
        self.total, self.count = self.total + observation, self.count + 1
        return np.float32(observation - self.total / self.count)


class Undeclared(VectorEnv):
    """Counts to 3 and starts again in the same step, without saying so."""

    single_observation_space, single_action_space = NUMBER, spaces.Discrete(2)

    def __init__(self, num_envs, gives_last=True, mode=None):
        self.num_envs, self.gives_last = num_envs, gives_last
        self.metadata = {"autoreset_mode": mode} if mode else {}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((self.num_envs, 1), np.float32), {}

    def step(self, actions):
        self.time += 1
        seen, ends = np.full((self.num_envs, 1), self.time, np.float32), np.full(self.num_envs, self.time == 3)
        info = {"final_obs": seen} if ends.all() and self.gives_last else {}
        return self.reset()[0] if ends.all() else seen, np.ones(self.num_envs), np.zeros_like(ends), ends, info


class Steep(Once):
    """Pays an amount that is finite, but whose square is not, in the move `at`."""

    def __init__(self, at):
        self.left = at

    def pay(self, action):
        self.left -= 1
        return super().pay(action) if self.left else 1e38


for kind in Doors, Game, Offset:
    if f"{kind.__name__}-v0" not in gymnasium.registry:
        gymnasium.register(f"{kind.__name__}-v0", kind, disable_env_checker=True)


class OnABoard(Once):
    """Pays for each mark on the board that the settings give, and wipes it when an episode begins."""

    def __init__(self, marks):
        self.marks = marks

    def reset(self, *, seed=None, options=None):
        self.marks.clear()
        return super().reset(seed=seed)

    def pay(self, action):
        self.marks.append(action)
        return len(self.marks)


class Hangs(Once):
    """Its 40th move hangs, and a scheduler then asks the run to stop."""

    moves = 0

    def pay(self, action):
        self.moves += 1
        if self.moves == 40:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(10)
            Path("waited").touch()
        return super().pay(action)
