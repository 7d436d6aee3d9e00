"""The outermost wrapper of a Gymnasium environment, which reports in `info` what the other wrappers hide."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces, wrappers

from rlgym.control import normalizers
from rlgym.control.checks import cast, check_choices, holds_whole_numbers
from rlgym.control.layers import Tap, layers
from rlgym.control.masks import CURRENT_MASK, find_mask
from rlgym.control.usage import Usage
from rlgym.control.wrapper_state import WrapperState
from rlgym.trees import Tree

Env = gymnasium.Env[Any, Any]

UNWRAPPED_REWARD = "rlgym_unwrapped_reward"
GAME_GOES_ON = "rlgym_game_goes_on"
"""At a reset: only a life was lost."""

_PLAIN = wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.TimeLimit
"""`gymnasium.make` adds them, and they change no reward or observation."""
_KEEP_ARRAYS = wrappers.DelayObservation, wrappers.FrameStackObservation
_TRUST_THE_SPACE = (
    *_KEEP_ARRAYS,
    wrappers.FlattenObservation,
    wrappers.GrayscaleObservation,
    wrappers.MaxAndSkipObservation,
    wrappers.ResizeObservation,
    wrappers.TimeAwareObservation,
)


def monitored(env: Env, usage: Usage, masks: bool = True, in_vector: bool = False) -> Env:
    """`env` itself where nothing is hidden. A vector environment casts observations, and holds on to the last."""
    stack = layers(env)
    mask = find_mask(stack) if masks and not usage.is_original else None
    is_wrapped = any(type(layer) not in _PLAIN for layer in stack[:-1])
    return Monitor(env, usage, mask, is_wrapped, in_vector) if is_wrapped or mask or in_vector else env


def build_monitored(build: Callable[[], Env], usage: Usage, masks: bool = True) -> Env:
    """A copy for a vector environment."""
    return monitored(build(), usage, masks, in_vector=True)


class Monitor(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The wrapper that reports the game's own rewards, its lost lives and its action mask."""

    def __init__(
        self, env: Env, usage: Usage, mask: Callable[[], Any] | None, is_wrapped: bool, in_vector: bool
    ) -> None:
        super().__init__(env)
        self._stack, self.mask, self._has_lives = layers(env), mask, False
        self._game = Tap(self._stack[-1]) if is_wrapped else None
        self._convert = partial(_own, env.observation_space) if in_vector and not usage.is_original else None
        self.needs_normalization = usage.for_policy and normalizers.hand_over(self._stack)
        self._state = WrapperState(self._stack[:-1], freezes=usage.evaluation)
        if usage.is_original:
            return
        for layer in self._stack:
            if isinstance(layer, _TRUST_THE_SPACE):
                Tap(layer.env, partial(_own, layer.env.observation_space))
            if isinstance(layer, wrappers.AtariPreprocessing) and layer.terminal_on_life_loss:
                _Lives(layer)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Tree, dict[str, Any]]:
        resets = self._game and self._game.resets
        if self._game and seed is not None:
            self._game.take_rewards()  # They belong to a game that is abandoned.
        observation, info = as_pair(self.env.reset(seed=seed, **{"options": options} if options else {}))
        info = self._with_mask(info)
        if self._game:
            info |= {GAME_GOES_ON: self._has_lives and self._game.resets == resets}
        return self._convert(observation, False) if self._convert else observation, info

    def step(self, action: Tree) -> tuple[Tree, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = dict(info) if terminated else self._with_mask(info)
        if self._game:
            info[UNWRAPPED_REWARD] = np.asarray(self._game.take_rewards()).item()
            self._has_lives = bool(terminated) and ("lives" in info or hasattr(self._stack[-1], "lives"))
        if self._convert:
            observation = self._convert(observation, terminated)
            info = deepcopy(info) if terminated or truncated else info
        return observation, reward, terminated, truncated, info

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        return {**info, CURRENT_MASK: self.mask()} if self.mask else dict(info)

    @property
    def wrapper_state(self) -> dict[str, Any]:
        """A property, since that is what a vector environment can get and set in its copies."""
        return self._state.read()

    @wrapper_state.setter
    def wrapper_state(self, state: dict[str, Any]) -> None:
        self._state.write(state)


def as_pair(result: Any) -> tuple[Tree, dict[str, Any]]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise ValueError("An environment's reset should return (observation, info), where info is a dict.")
    return result


def _own(space: Space[Any], value: Tree, terminated: bool, name: str = "observation") -> Tree:
    """A copy that fits the space. Nothing reads the choices of an observation in which an episode terminated."""
    if isinstance(space, spaces.Dict):
        return {**value} | {key: _own(part, value[key], terminated, f"{name}.{key}") for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_own(part, value[i], terminated, f"{name}.{i}") for i, part in enumerate(space.spaces))
    if not holds_whole_numbers(space):
        return value.copy() if isinstance(value, np.ndarray) else value
    if not terminated:
        check_choices(name, space, value)
    return cast(name, space, value)[()]


class _Lives:
    """Ends an episode at a lost life and plays on from there, where `AtariPreprocessing` would restart the game."""

    def __init__(self, layer: Any) -> None:
        self._step, self._reset, self._emulator = layer.step, layer.reset, layer.unwrapped.ale
        layer.step, layer.reset, layer.terminal_on_life_loss = self.step, self.reset, False
        self._resumes_at: Sequence[Any] | None = None

    def step(self, action: Any) -> Any:
        lives = self._emulator.lives()
        observation, reward, terminated, truncated, info = self._step(action)
        # Some games show no lives for a few frames before they end.
        is_lost = 0 < self._emulator.lives() < lives and not (terminated or truncated)
        self._resumes_at = (observation, info) if is_lost else None
        return observation, reward, terminated or is_lost, truncated, info

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        resumes_at, self._resumes_at = self._resumes_at, None
        return resumes_at if resumes_at and seed is None else self._reset(seed=seed, options=options)
