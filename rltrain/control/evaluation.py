"""Runs whole episodes with the most likely actions, and sums up episodes as metrics."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rlgym.control.env import MASK
from rlgym.trees import Tree
from rltrain.control.stream import EpisodeStats, Stream
from rltrain.errors import RunStoppedError
from rltrain.types import Metrics


def run_episodes(
    policy: Callable[[Tree], Tree], stream: Stream, episodes: int, max_steps: int, seed: int
) -> list[EpisodeStats]:
    """Each copy runs a fixed number. Taking the first to finish would favour short episodes."""
    copies, finished = stream.env.num_envs, list[EpisodeStats]()
    for first in range(0, episodes, copies):
        stream.reset(seed + first)
        waiting = {(c, a) for c in range(min(copies, episodes - first)) for a in range(len(stream.env.agents) or 1)}
        for step in range(1, max_steps + 1):
            _check_masks(stream)
            with torch.no_grad():
                stream.step(policy(stream.current.observation))
            if fault := stream.fault():
                raise RunStoppedError(f"In an evaluation, {fault}")
            for ended in stream.take_episodes() + (stream.unfinished() if step == max_steps else []):
                if (ended.copy, ended.agent) in waiting:
                    waiting.remove((ended.copy, ended.agent))
                    finished.append(ended)
            if not waiting:
                break
    return finished


def _check_masks(stream: Stream) -> None:
    """The policy would have to take a forbidden action. Only it knows whether a composite action's head is on."""
    env, step = stream.env, stream.current
    space: Any = env.action_space
    for column, agent in enumerate(env.agents or [None]):
        seen, action = (step.observation[agent], space[agent]) if agent else (step.observation, space)
        if isinstance(seen, dict) and MASK in seen and isinstance(action, spaces.Discrete | spaces.MultiDiscrete):
            sizes = np.ravel(action.n if isinstance(action, spaces.Discrete) else action.nvec).tolist()
            mask = seen[MASK].reshape(env.num_envs, -1)[step.active.reshape(env.num_envs, -1)[:, column]]
            if not all(part.any(1).all() for part in mask.split(sizes, 1)):
                raise RunStoppedError(f"In an evaluation, {MASK} allowed no action. Allow one, or end the episode.")


def summarize(episodes: Sequence[EpisodeStats], agents: Sequence[str], prefix: str) -> Metrics:
    """Each agent's episode counts as one."""
    returns = [ended.total_reward for ended in episodes]
    metrics: Metrics = {
        f"{prefix}/return": fmean(returns) if episodes else None,
        f"{prefix}/return_std": float(np.std(returns)) if episodes else None,
        f"{prefix}/length": fmean(ended.length for ended in episodes) if episodes else None,
        f"{prefix}/count": len(episodes),
    }
    if any(ended.wrapped_reward is not None for ended in episodes):
        metrics[f"{prefix}/wrapped_return"] = fmean(ended.wrapped_reward or 0.0 for ended in episodes)
    for index, agent in enumerate(agents):
        own = [ended.total_reward for ended in episodes if ended.agent == index]
        metrics[f"{prefix}/return/{agent}"] = fmean(own) if own else None
    return metrics
