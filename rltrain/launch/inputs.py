"""Reads and checks a run's data, environments and functions. Loads no torch, so bad input is refused in a moment."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from rlgym import Task, names
from rlgym.text import tools
from rlgym.text.tools.calls import choose_format
from rlgym.text.tools.tool import tools_of
from rltrain.algorithms.registry import check_algorithm
from rltrain.config.schema import Config
from rltrain.config.schema.evaluation import EvalSetConfig
from rltrain.data.columns import ColumnKeys
from rltrain.data.large import LargeData, is_large, rows_to_check
from rltrain.data.prompts import Prompt, render_prompts
from rltrain.data.rows import read_object, read_rows
from rltrain.data.source import DataRow, RowSource
from rltrain.data.tasks import TaskReader
from rltrain.errors import InputError
from rltrain.launch.environments import Environments
from rltrain.launch.example_rows import ExampleRows, has_responses, prompt_rows, read_examples
from rltrain.rewards.scoring import RewardPlan
from rltrain.rollout.episode_spec import EpisodeSpec, RolloutFunction
from rltrain.rollout.filters import Filter, load_filter
from rltrain.runs import rollout_files
from rltrain.user_code import deadlines
from rltrain.user_code.errors import user_code_errors, user_frames

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """What a run has read and checked before it loads a model."""

    train: list[Prompt]
    """The rows that have been checked: all, unless `large` is set. Empty where nothing is sampled to train on."""
    evaluation: dict[str, list[Prompt]]
    """The sets that are sampled."""
    reward: RewardPlan | None
    """None if nothing is sampled."""
    episodes: EpisodeSpec
    filter: Filter | None
    saved_steps: range | None
    large: LargeData | None = None
    examples: ExampleRows | None = None
    """The training rows of SFT or DPO."""
    held_out: dict[str, ExampleRows] = field(default_factory=dict)
    """The evaluation sets that have a loss."""

    def has_turns(self, prompts: Sequence[Prompt]) -> bool:
        """Whether an episode on one of these may have more than one."""
        episodes = self.episodes
        return bool(episodes.function) or any(
            episodes.runs_tools(item.env) or episodes.replies(item.env) for item in prompts
        )


def read_inputs(config: Config, run_dir: Path | None) -> Inputs:
    """Without a `run_dir` nothing trains, so only the evaluation sets are read."""
    if run_dir and not config.is_supervised:
        check_algorithm(config)
    load = config.rollout.load
    saved_steps, samples = None, run_dir is not None and config.samples_to_train
    if load and run_dir:
        config.enforce(config.rollout.folder_rules(run_dir))
        saved_steps = rollout_files.check_folder(Path(load), config.trainer.steps, config.rollout.temperature)
        log.info(f"Training from {load}. It decides the prompts, the groups and the rewards, whatever else is set.")
    sources = _read(config, None) if samples else []
    examples = read_examples(config.data, paired=config.kind == "dpo") if run_dir and config.is_supervised else None
    held_out = _read_held_out(config, examples) if config.is_supervised else {}
    sampled = config.sampled_sets
    sets = {
        s.name: prompt_rows(config.data, s, config.chat) if config.is_supervised else _read(config, s) for s in sampled
    }
    checked = rows_to_check(sources)

    envs = Environments(config)
    envs.check_column([row for rows in checked for row in rows])
    reader = _PromptReader(config, envs, _episode_spec(config, envs))
    prompts, renderers = reader.render(checked) if samples else ([], [])
    evaluation = {s.name: reader.render([rows[: s.limit] for rows in sets[s.name]], s)[0] for s in sampled}
    envs.closed = True
    everything = [item for items in (prompts, *evaluation.values()) for item in items]
    for key in filter(reader.episodes.may_keep_prompts_state, envs.built):
        envs.check_prompt(key, everything)
    reward = _plan_reward(config, envs, reader.episodes, everything) if everything else None
    episodes = replace(reader.episodes, mixed=len({item.env for item in prompts}) > 1)
    if episodes.function and reward:
        episodes.function.check(reward.columns)

    chosen = load_filter(config.rollout.filter, config.algorithm.timeout_s) if config.rollout.filter else None
    large = LargeData(sources, renderers) if is_large(sources) else None
    inputs = Inputs(prompts, evaluation, reward, episodes, chosen, saved_steps, large, examples, held_out)
    if prompts or (examples and everything):
        _refuse_idle_settings(config, inputs, everything)
    return inputs


def _read_held_out(config: Config, train: ExampleRows | None) -> dict[str, ExampleRows]:
    """A set that is sampled need hold no responses. One that a frozen group samples is not about the policy."""
    data, paired = config.data, config.kind == "dpo"
    return {
        dataset.name: read_examples(data, dataset, paired=paired)
        for dataset in config.eval.datasets
        if dataset not in config.sampled_sets
        or (not dataset.engine_group and has_responses(data, dataset, paired=paired, train=train))
    }


def _keys(config: Config, dataset: EvalSetConfig | None) -> ColumnKeys:
    data, own = config.data, dataset or config.data
    return ColumnKeys(own.prompt_key or data.prompt_key, own.answer_key or data.answer_key, data.env_key)


def _read(config: Config, dataset: EvalSetConfig | None) -> list[RowSource]:
    """The sources of the training data or of an evaluation set. They stay apart, since they may differ in layout."""
    section, sources = (dataset, dataset.path) if dataset else (config.data, config.data.train)
    setting, keys = f"eval.datasets: {dataset.name}" if dataset else "data.train", _keys(config, dataset)

    def read(place: int, source: str) -> RowSource:
        if not isinstance(source, names.NamedObject):
            return read_rows(source, section.split, section.subset, keys)
        name = f"{setting}[{place}]" if sources[1:] else setting
        return read_object(source.value, name, section.split, section.subset, keys)

    return [read(place, source) for place, source in enumerate(sources)]


def _episode_spec(config: Config, envs: Environments) -> EpisodeSpec:
    with user_code_errors("agent.call_format"):
        choose_format(config.agent.call_format, None)
    with user_code_errors("agent.tools"):
        makers = [tools.find(tool.id, tool.args) for tool in config.agent.tools]
        tools_of([make() for make in makers])
    name = config.rollout.function
    function = RolloutFunction(_function("rollout.function", name), config.rollout.args) if name else None
    return EpisodeSpec(envs.built, envs.specs, envs.scores, config.agent, config.reward, makers, function, name)


def _plan_reward(config: Config, envs: Environments, episodes: EpisodeSpec, prompts: Sequence[Prompt]) -> RewardPlan:
    # An evaluation set's own environment is all that sees its rows.
    tasks = [item.task for item in prompts if not (item.env and envs.specs[item.env].alone)] or [prompts[0].task]
    has_answers = all(task.answer is not None for task in tasks)
    if not has_answers and config.reward.function:
        log.info("No column of reference answers was found, so the reward gets None for one. data.answer_key names it.")
    if config.reward.function and any(type(task.answer) in (int, float) for task in tasks):
        log.info("The reference answers are numbers, and the reward gets them as numbers: 4 is not the text 4.")
    columns = frozenset(tasks[0].row).intersection(*(task.row for task in tasks))
    return RewardPlan(envs.specs, columns, has_answers, frozenset(filter(episodes.scores_in_episode, envs.specs)))


def _refuse_idle_settings(config: Config, inputs: Inputs, prompts: Sequence[Prompt]) -> None:
    function = inputs.episodes.function
    agent_rules = config.agent.episode_rules(
        function.takes if function else None,
        has_turns=inputs.has_turns(prompts),
        runs_tools=any(inputs.episodes.runs_tools(item.env) for item in prompts),
        offers_tools=config.is_supervised or any(item.tools for item in prompts),
    )
    has_images = any(message.get("images") for item in prompts for message in item.messages)
    # The rows of SFT and DPO have images too, which are known once they are tokenised.
    config.enforce([*agent_rules, *config.data.image_rules(has_images or config.is_supervised)])
    for name in config.env.named.keys() - {item.env for item in prompts}:
        log.warning(f'env.named.{name} is not used: no row has "{name}" in column "{config.data.env_key}".')


@dataclass(frozen=True)
class _PromptReader:
    """Renders rows as prompts, each by its environment."""

    config: Config
    envs: Environments
    episodes: EpisodeSpec

    def render(
        self, sources: Sequence[list[DataRow]], dataset: EvalSetConfig | None = None
    ) -> tuple[list[Prompt], list[Callable[[DataRow], Prompt]]]:
        """The training data or an evaluation set, and for each source a way to render more of its rows."""
        data, keys, limit = self.config.data, _keys(self.config, dataset), dataset.limit if dataset else None
        own = f"eval/{dataset.name}" if dataset and dataset.env else None
        prompts: list[Prompt] = []
        renderers: list[Callable[[DataRow], Prompt]] = []
        for rows in sources or [self._own_rows(own or self.envs.default, dataset)[:limit]]:
            task_reader = TaskReader.of(rows, keys.prompt, keys.answer, data.image_key)
            encoded: dict[object, bytes] = {}
            tasks = [task_reader.task(row, data.max_image_side, encoded) for row in rows]
            prompts += [self._render(row, task, own) for row, task in zip(rows, tasks, strict=True)]
            renderers.append(partial(self._render_later, task_reader))
        return prompts[:limit], renderers

    def _render_later(self, task_reader: TaskReader, row: DataRow) -> Prompt:
        """While the run trains, so that an environment that hangs on a row must not hold it up."""
        task = task_reader.task(row, self.config.data.max_image_side, {})
        try:
            return deadlines.call(partial(self._render, row, task, None), self.config.agent.idle_limit_s)
        except deadlines.OverdueError as error:
            cause = f"{error}{user_frames(error)}"
            raise InputError(f"{row.place}: the environment could not render it: {cause}.") from None

    def _render(self, row: DataRow, task: Task, own: str | None) -> Prompt:
        key = own or self.envs.key_of(row)
        env = self.envs.built[key] if key else None
        [item] = render_prompts([row], [task], env, bool(key and self.envs.scores(key)))
        with user_code_errors(f"{row.place}: its tools"):
            return replace(item, env=key, tools=self.episodes.schemas(key, task))

    def _own_rows(self, key: str | None, dataset: EvalSetConfig | None) -> list[DataRow]:
        split = (dataset or self.config.data).split
        with user_code_errors("env.id"):
            values = self.envs.own_rows(key, split) if key else []
        rows = [DataRow(f"{split} task {number}", row) for number, row in enumerate(values, 1)]
        if not rows:
            setting = f"eval.datasets: the path of {dataset.name}" if dataset else "data.train"
            raise InputError(f'{setting} is not set, and the environment has no "{split}" tasks of its own.')
        return rows


def _function(key: str, name: str) -> Callable[..., Any]:
    with user_code_errors(key):
        function: Callable[..., Any] = names.load(name)
    if not callable(function):
        raise InputError(f"{key}: {name} is not a function.")
    return function
