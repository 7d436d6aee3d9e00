"""Reads and checks a run's data, environment and functions. Loads no torch, so bad input is refused in a moment."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlgym import TextEnv, names, registry
from rltrain.config.schema import Config, DataConfig
from rltrain.data.prompts import Posed, pose
from rltrain.data.rows import Row, read_rows
from rltrain.data.tasks import env_named_by, to_tasks
from rltrain.errors import InputError
from rltrain.extensions import blame
from rltrain.rollout.reward_worker import RewardSpec
from rltrain.runs import rollout_files

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    train: list[Posed]
    """Empty when training from saved rollouts."""
    evaluation: dict[str, list[Posed]]
    reward: RewardSpec | None
    """None if nothing is sampled."""
    saved_steps: range | None
    custom_advantage: Callable[..., Any] | None
    custom_loss: Callable[..., Any] | None


def read_inputs(config: Config, run_dir: Path) -> Inputs:
    data, load = config.data, config.rollout.load
    saved_steps = None
    if load:
        if Path(load).resolve().is_relative_to(run_dir.resolve()):
            raise InputError(
                "rollout.load is inside run.dir, where this run would write over it. Choose another run.dir."
            )
        saved_steps = rollout_files.check_folder(Path(load), config.trainer.steps, config.rollout.temperature)
        log.info(f"Training from {load}. It decides the prompts, the groups and the rewards, whatever else is set.")
    # A list of rows for each source, since two files may differ in layout.
    train = [] if load else [read_rows(source, data.split, data.subset) for source in data.train]
    sets = {s.name: [read_rows(source, s.split, s.subset) for source in s.path] for s in config.eval.datasets}

    env_id = config.env.id
    if not (env_id or config.reward.function) and (sets or not load):
        env_id = env_named_by([row for sources in (train, *sets.values()) for rows in sources for row in rows])
        if env_id is None:
            raise InputError("Nothing scores the answers. Set env.id (gsm8k, math, file.py:Class) or reward.function.")
        log.info(f"Scoring with env.id={env_id}, as the data_source column says.")
    with blame("env.id"):
        factory = registry.find(env_id) if env_id else None
        env = registry.build(factory, config.env.args) if factory else None

    reader = _Reader(data, env, env_scores=not config.reward.function)
    posed = [] if load else reader.pose(train, data.split, "data.train")
    evaluation = {
        s.name: reader.pose(sets[s.name], s.split, f"eval.datasets: the path of {s.name}")[: s.limit]
        for s in config.eval.datasets
    }
    tasks = [item.task for items in (posed, *evaluation.values()) for item in items]
    reward = None
    if tasks:
        function, has_answers = config.reward.function, all(task.answer is not None for task in tasks)
        if not has_answers:
            log.info("No column of answers was found, so the reward gets None for one. data.answer_key names it.")
        reward = RewardSpec(
            function=function,
            env=None if function else factory,
            args=config.reward.args if function else config.env.args,
            timeout_s=config.reward.timeout_s,
            columns=frozenset(tasks[0].row).intersection(*(task.row for task in tasks)),
            has_answers=has_answers,
        )
    algorithm = config.algorithm
    custom = _function("algorithm.advantage", algorithm.advantage), _function("algorithm.loss", algorithm.loss)
    return Inputs(posed, evaluation, reward, saved_steps, *custom)


@dataclass(frozen=True)
class _Reader:
    data: DataConfig
    env: TextEnv | None
    env_scores: bool

    def pose(self, sources: Sequence[list[Row]], split: str, setting: str) -> list[Posed]:
        posed = []
        for rows in sources or [self._own_rows(split, setting)]:
            posed += pose(rows, to_tasks(rows, self.data.prompt_key, self.data.answer_key), self.env, self.env_scores)
        return posed

    def _own_rows(self, split: str, setting: str) -> list[Row]:
        with blame("env.id"):
            values = (self.env.tasks(split) if self.env else None) or []
            rows = [Row(f"{split} task {number}", dict(row)) for number, row in enumerate(values, 1)]
        if not rows:
            raise InputError(f'{setting} is not set, and the environment has no "{split}" tasks of its own.')
        return rows


def _function(key: str, name: str) -> Callable[..., Any] | None:
    if ":" not in name:
        return None
    with blame(key):
        function: Callable[..., Any] = names.load(name)
    if not callable(function):
        raise InputError(f"{key}: {name} is not a function.")
    return function
