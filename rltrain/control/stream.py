"""A batched environment as an algorithm sees it: in tensors on one device, with its episodes counted."""

import math
from collections.abc import Callable
from time import monotonic, perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlgym.control.env import BatchedEnv, ContractError, Score, Step
from rlgym.control.usage import DEFAULT, Usage
from rlgym.trees import Tree, map_leaves
from rltrain.control.receiver import Receiver, not_finite
from rltrain.errors import AbandonedError, RunStoppedError
from rltrain.user_code.deadlines import Interrupt
from rltrain.user_code.errors import locate


class EpisodeStats(NamedTuple):
    """One agent's episode, as the game itself counts it."""

    copy: int
    agent: int
    total_reward: float
    length: int
    """In the agent's own actions."""
    wrapped_reward: float | None = None
    """The total that the algorithm was given, where wrappers have changed a reward."""


class Stream:
    """A `BatchedEnv` in tensors, which keeps each episode's return and length."""

    def __init__(self, env: BatchedEnv, device: torch.device, usage: Usage = DEFAULT, unwrapped: bool = True) -> None:
        """Without `unwrapped`, episodes are counted as the wrappers give them."""
        self.env, self.device, self._unwrapped = env, device, unwrapped
        self._receiver = Receiver(env, device, checks=not usage.is_original)
        self.env_steps = 0
        """Those in which somebody acted, up to the last `take_episodes`."""
        self.seconds = 0.0
        """Spent inside the environment."""
        self.call_began_at = math.inf
        """By `time.monotonic`, while the environment is being called."""
        self._steps: list[Step] = []
        self._scores: list[Score | None] = []
        self._changes_rewards = False

    def reset(self, seed: int) -> None:
        self.current = self._call(self.env.reset, seed % 2**31, self._receiver.first)
        """The last step, whose observation comes next."""
        self._totals = np.zeros((self.env.num_envs, len(self.env.agents) or 1, 3))
        """Of each episode under way: the game's rewards, the actions, and the wrappers' rewards."""
        self._steps, self._scores = [self.current], []

    def step(self, action: Tree) -> Step:
        """`action` is in the action space, bounds and types included. The environment gets a copy to keep."""
        where = self.env.device
        action = map_leaves(lambda leaf: leaf.to(where, copy=True) if where else leaf.numpy(force=True).copy(), action)
        self.current = self._call(self.env.step, action, self._receiver.next)
        self._steps.append(self.current)
        score = self.env.score if self._unwrapped else None
        self._scores.append(score if isinstance(score, Score) else None)
        return self.current

    def _call(self, method: Callable[[Any], Step], argument: Any, receive: Callable[[Step], Step]) -> Step:
        started = perf_counter()
        try:
            self.call_began_at = monotonic()
            step = method(argument)
            self.seconds += perf_counter() - started
            return receive(step)
        except Interrupt:
            raise AbandonedError from None
        except ContractError as error:
            raise RunStoppedError(f"The environment does not do what it declares. {error}") from error
        except (Exception, SystemExit) as error:
            raise RunStoppedError(f"The environment's {method.__name__} failed. {locate(error)}.") from error
        finally:
            self.call_began_at = math.inf

    def take_episodes(self) -> list[EpisodeStats]:
        """The episodes that have ended since the last call. Only this and `fault` wait for a simulator's device."""
        steps, self._steps = self._steps, self._steps[-1:]
        scores, self._scores = self._scores, []
        if len(steps) == 1:
            return []
        shape = self._totals.shape[:2]

        def column(values: list[Tensor]) -> Any:
            return torch.stack(values).reshape(-1, *shape).numpy(force=True)

        wrapped = column([step.reward for step in steps[1:]]).astype(np.float64)
        ends = column([step.terminated for step in steps[1:]]) | column([step.truncated for step in steps[1:]])
        acted, rewards = column([step.active for step in steps[:-1]]), wrapped.copy()
        for t, score in enumerate(scores):
            if score is not None:
                rewards[t], ends[t] = np.reshape(score.reward, shape), np.reshape(score.game_over, shape)
        self._changes_rewards |= not np.array_equal(rewards.astype(np.float32), wrapped)
        self.env_steps += int(acted.any(2).sum())
        totals = self._totals + np.stack([rewards, acted, wrapped], -1).cumsum(0)
        counted, ended = np.zeros_like(self._totals), []
        for t, copy, agent in np.argwhere(ends).tolist():
            ended.append(self._ended(copy, agent, totals[t, copy, agent] - counted[copy, agent]))
            counted[copy, agent] = totals[t, copy, agent]
        self._totals = totals[-1] - counted
        return ended

    def unfinished(self) -> list[EpisodeStats]:
        """Every episode as it stood at the last `take_episodes`."""
        places = np.ndindex(*self._totals.shape[:2])
        return [self._ended(copy, agent, self._totals[copy, agent]) for copy, agent in places]

    def _ended(self, copy: int, agent: int, totals: Any) -> EpisodeStats:
        reward, length, wrapped = totals.tolist()
        return EpisodeStats(copy, agent, reward, int(length), wrapped if self._changes_rewards else None)

    def fault(self) -> str | None:
        """What is wrong with the values that came since the last `take_episodes`, if anything."""
        if name := not_finite(self._steps):
            return f"the environment's {name} was NaN or infinite."
        try:
            self._receiver.check_choices(self._steps)
        except ContractError as error:
            return f"the environment did not do what it declares. {error}"
        return None
