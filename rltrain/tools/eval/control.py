"""Scores a control run's exported policy."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from rlgym.trees import Tree, map_leaves
from rltrain.config.control import ControlConfig
from rltrain.control import export
from rltrain.control.env_state import EnvState
from rltrain.control.evaluation import run_episodes, summarize
from rltrain.control.stream import EpisodeStats, Stream
from rltrain.data.order import derive_seed
from rltrain.errors import InputError
from rltrain.evaluation.estimates import mean_interval
from rltrain.launch.control import choose_device, open_env
from rltrain.types import Metrics


def score_policy(config: ControlConfig, folder: Path) -> tuple[Metrics, list[dict[str, Any]]]:
    """The metrics of a run's evaluation, with an interval, and a row for each agent's episode."""
    policy, description = export.load(folder)
    device, episodes = choose_device(config.trainer.device), config.eval.episodes
    usage = export.usage_of(description)

    def act(observation: Tree) -> Tree:
        return policy(map_leaves(torch.Tensor.cpu, observation))

    with closing(open_env(config.env, min(episodes, config.env.num_envs), device, usage=usage)) as env:
        for name in ("observation_space", "action_space"):
            theirs, ours = _unbounded(export.describe_space(getattr(env, name))), _unbounded(description[name])
            if theirs != ours:
                raise InputError(f"env.id: the {name} of {config.env.id} is {theirs!s:.200}, not {ours!s:.200}.")
        EnvState().load(folder).give(env)
        stream = Stream(env, device, usage)
        finished = run_episodes(act, stream, episodes, config.eval.max_steps, derive_seed(config.seed, "eval"))
    numbered = _by_episode(finished)
    # The agents of one episode are not independent, so it gives one value to the interval.
    low, high = mean_interval([fmean(ended.total_reward for ended in agents) for agents in numbered]) or (None, None)
    rows = [
        {"episode": number, "agent": env.agents[one.agent] if env.agents else None}
        | {"return": one.total_reward, "length": one.length}
        for number, agents in enumerate(numbered)
        for one in agents
    ]
    return summarize(finished, env.agents, "eval") | {"eval/return_low": low, "eval/return_high": high}, rows


def _unbounded(space: Any) -> Any:
    """A clone that was trained without an environment knows only the bounds that its data showed."""
    if isinstance(space, list):
        return list(map(_unbounded, space))
    if not isinstance(space, dict):
        return space
    bounds = ("low", "high") if space.get("type") == "Box" else ()
    return {key: _unbounded(part) for key, part in space.items() if key not in bounds}


def _by_episode(finished: Sequence[EpisodeStats]) -> list[list[EpisodeStats]]:
    """`run_episodes` goes in rounds, and each agent of a copy ends once in a round."""
    rounds, episodes = defaultdict[tuple[int, int], int](int), defaultdict(list)
    for ended in finished:
        episodes[rounds[ended.copy, ended.agent], ended.copy].append(ended)
        rounds[ended.copy, ended.agent] += 1
    return [sorted(agents) for _, agents in sorted(episodes.items())]
