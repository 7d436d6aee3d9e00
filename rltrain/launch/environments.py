"""Builds the environments that a run names, and says which one each row belongs to."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlgym import TextEnv, registry
from rltrain.config.schema import Config
from rltrain.data.columns import spelling
from rltrain.data.prompts import Prompt
from rltrain.data.source import DataRow
from rltrain.data.tasks import env_of_source, name_in
from rltrain.errors import InputError, suggest
from rltrain.user_code.env_copies import state_of
from rltrain.user_code.env_instances import EnvSpec
from rltrain.user_code.errors import user_code_errors

log = logging.getLogger(__name__)

_TRIED_ROWS, _TRIED_DRAWS = 64, 16


class Environments:
    """A run's environments, as the driver holds them.

    Each has a key: its id, its name in `env.named`, or `eval/<name>` for an evaluation set's own.
    """

    def __init__(self, config: Config) -> None:
        # A key goes with every prompt, so it is plain text, without the object that an id may carry.
        self._config, self.default = config, config.env.id and str(config.env.id)
        self.built: dict[str, TextEnv] = {}
        self.specs: dict[str, EnvSpec] = {}
        self.closed = False
        """Set once the reward's processes are planned, after which no other could score."""
        if config.env.id:
            self._add(str(config.env.id), "env.id", config.env.id, config.env.args)
        for name, part in config.env.named.items():
            self._add(name, f"env.named.{name}", part.id, part.args)
        for dataset in config.eval.datasets:
            if own := dataset.env:
                self._add(f"eval/{dataset.name}", f"eval.datasets: the env of {dataset.name}", own.id, own.args, True)

    def _add(self, key: str, setting: str, env_id: str, args: dict[str, Any], alone: bool = False) -> None:
        if self.closed:
            raise InputError(f"{setting}: {env_id} was not started, since no row that was checked at first names it.")
        with user_code_errors(setting):
            factory = registry.find(env_id)
            self.built[key], self.specs[key] = registry.build(factory, args), EnvSpec(factory, args, alone)

    def own_rows(self, key: str, split: str) -> list[dict[str, Any]]:
        env, spec = self.built[key], self.specs[key]
        state = state_of(env)
        rows = [dict(row) for row in env.tasks(split) or ()]
        if state_of(env) != state:
            self.specs[key] = replace(spec, splits=(*spec.splits, split))
        return rows

    def check_prompt(self, key: str, prompts: Sequence[Prompt]) -> None:
        """Each episode calls `prompt` again. Refuses one that would then keep another draw than the policy has read."""
        env, own = self.built[key], [item for item in prompts if item.env == key]

        def again(item: Prompt) -> object:
            with user_code_errors(f"{item.place}: prompt, which each episode calls again"):
                return copy.deepcopy(env.prompt(copy.deepcopy(item.task)))

        for item in own[:: len(own) // _TRIED_ROWS + 1]:
            if (messages := again(item)) == item.messages:
                continue
            state = state_of(env)
            if any(again(item) != messages for _ in range(_TRIED_DRAWS)) and state_of(env) != state:
                raise InputError(
                    f"{item.place}: prompt keeps something in the environment, and gives other messages each time, so "
                    "an episode's state would not match what the policy reads. Keep what it draws in task.row instead."
                )
            return

    def scores(self, key: str) -> bool:
        reward = self._config.reward
        in_sum = any(not (term.function or term.model or term.judge) for term in reward.terms)
        return self.specs[key].alone or in_sum or not (reward.function or reward.terms)

    def check_column(self, rows: Sequence[DataRow]) -> None:
        column = self._config.data.env_key
        if column and rows and not any(spelling(column, row.values) for row in rows):
            hint = suggest(column, rows[0].values)
            raise InputError(f'{rows[0].place}: data.env_key is "{column}", but no row has that column.{hint}')

    def key_of(self, row: DataRow) -> str | None:
        """None where the reward needs no environment."""
        config, column = self._config, self._config.data.env_key
        if column and (named := name_in(row, column)):
            if named not in self.built and ":" in named:  # A data file must not choose code to run.
                raise InputError(f'{row.place}: column "{column}" names {named}. Give that a name in env.named.')
            if named not in self.built:
                self._add(named, f'{row.place}: column "{column}"{suggest(named, config.env.named)}', named, {})
            return named
        needs_one = not (config.reward.function or config.reward.terms or config.distill.only)
        if self.default or not needs_one:
            return self.default
        if (source := env_of_source(row)) is None:
            if column:
                raise InputError(f'{row.place}: column "{column}" is empty. Fill it in, or set env.id for such rows.')
            if env_class := name_in(row, "env_class"):
                raise InputError(
                    f'{row.place}: no environment here is the same as env_class "{env_class}". Set env.id or '
                    f"reward.function, or data.env_key=env_class and env.named.{env_class}=file.py:Class."
                )
            what = "the episodes in which rollout.function is cut off" if config.rollout.function else "the responses"
            advice = "Set env.id (gsm8k, math, file.py:Class) or reward.function."
            raise InputError(f"{row.place}: " * bool(self.built) + f"Nothing scores {what}. {advice}")
        if source not in self.built:
            self._add(source, row.place, source, {})
            by = "env_class" if name_in(row, "env_class") else "data_source"
            log.info(f"Scoring with env.id={source}, as the {by} column says.")
        return source
