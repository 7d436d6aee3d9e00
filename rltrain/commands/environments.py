"""Builds the environments that a run names, and says which one each row belongs to."""

import logging
from collections.abc import Sequence
from typing import Any

from rlgym import TextEnv, registry
from rltrain.config.schema import Config
from rltrain.data.columns import spelling
from rltrain.data.rows import Row
from rltrain.data.tasks import env_of_source, name_in
from rltrain.errors import InputError, suggest
from rltrain.extensions import blame
from rltrain.rollout.env_instances import EnvSpec

log = logging.getLogger(__name__)


class Environments:
    """Each has a key: its id, its name in `env.named`, or `eval/<name>` for an evaluation set's own."""

    def __init__(self, config: Config) -> None:
        self._config, self.default = config, config.env.id
        self.built: dict[str, TextEnv] = {}
        self.specs: dict[str, EnvSpec] = {}
        self.closed = False
        """Set once the reward's processes are planned, after which no other could score."""
        if self.default:
            self._add(self.default, "env.id", self.default, config.env.args)
        for name, part in config.env.named.items():
            self._add(name, f"env.named.{name}", part.id, part.args)
        for dataset in config.eval.datasets:
            if own := dataset.env:
                self._add(f"eval/{dataset.name}", f"eval.datasets: the env of {dataset.name}", own.id, own.args, True)

    def _add(self, key: str, setting: str, env_id: str, args: dict[str, Any], alone: bool = False) -> None:
        if self.closed:
            raise InputError(f"{setting}: {env_id} was not started, since no row that was checked at first names it.")
        with blame(setting):
            factory = registry.find(env_id)
            self.built[key], self.specs[key] = registry.build(factory, args), EnvSpec(factory, args, alone)

    def scores(self, key: str) -> bool:
        reward = self._config.reward
        in_sum = any(not (term.function or term.model or term.judge) for term in reward.terms)
        return self.specs[key].alone or in_sum or not (reward.function or reward.terms)

    def check_column(self, rows: Sequence[Row]) -> None:
        column = self._config.data.env_key
        if column and rows and not any(spelling(column, row.values) for row in rows):
            hint = suggest(column, rows[0].values)
            raise InputError(f'{rows[0].place}: data.env_key is "{column}", but no row has that column.{hint}')

    def key_of(self, row: Row) -> str | None:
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
            what = "the episodes in which rollout.function is cut off" if config.rollout.function else "the answers"
            advice = "Set env.id (gsm8k, math, file.py:Class) or reward.function."
            raise InputError(f"{row.place}: " * bool(self.built) + f"Nothing scores {what}. {advice}")
        if source not in self.built:
            self._add(source, row.place, source, {})
            by = "env_class" if name_in(row, "env_class") else "data_source"
            log.info(f"Scoring with env.id={source}, as the {by} column says.")
        return source
