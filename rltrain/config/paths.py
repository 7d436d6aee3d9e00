"""The settings that name files and models, and their paths made to work from any folder."""

import os
from pathlib import Path

from rltrain.config.control import ControlConfig
from rltrain.config.schema import Config
from rltrain.config.section import Section

Place = tuple[Section, str]
"""A section, and the name of one of its settings."""


def model_places(config: Config) -> list[Place]:
    return [
        (config.model, "path"),
        (config.model.lora, "init"),
        *((group, "model") for group in config.rollout.engine_groups),
        (config.critic, "path"),
        (config.distill, "teacher"),
        *((term, "model") for term in config.reward.terms),
    ]


def text_places(config: Config) -> list[Place]:
    """Each holds a text, or names a file that does."""
    return [(config.chat, "template"), *((term.judge, "prompt") for term in config.reward.terms if term.judge)]


def code_places(config: Config | ControlConfig) -> list[Place]:
    """Each may hold `file.py:name` or `module:name`."""
    if isinstance(config, ControlConfig):
        return [(config.env, "id")]
    return [
        (config.env, "id"),
        *((part, "id") for part in [*config.env.named.values(), *config.agent.tools]),
        *((dataset.env, "id") for dataset in config.eval.datasets if dataset.env),
        (config.agent, "call_format"),
        *((section, "function") for section in [config.reward, config.rollout, *config.reward.terms]),
        (config.rollout, "filter"),
        (config.algorithm, "advantage"),
        (config.algorithm, "loss"),
    ]


def named_in(places: list[Place]) -> list[str]:
    return [value for section, name in places if (value := getattr(section, name))]


def make_paths_absolute(config: Config | ControlConfig) -> None:
    for section, name in code_places(config):
        if (value := getattr(section, name)) and absolute_code(value) != value:
            setattr(section, name, absolute_code(value))
    if config.run.resume not in ("auto", "never"):
        config.run.resume = absolute(config.run.resume)
    if isinstance(config, ControlConfig):
        if config.data.train:
            sources = (source.partition(":") for source in config.data.train)
            config.data.train = [form + colon + (path and absolute(path)) for form, colon, path in sources]
        return
    for section, name in [*model_places(config), *text_places(config), (config.rollout, "load")]:
        if value := getattr(section, name):
            setattr(section, name, absolute(value))
    for paths in [config.data.train, *(dataset.path for dataset in config.eval.datasets)]:
        paths[:] = map(absolute, paths)


def absolute_code(name: str) -> str:
    file, _, attribute = name.rpartition(":")
    return f"{absolute(file)}:{attribute}" if file.endswith(".py") else name


def absolute(name: str) -> str:
    """A path that exists, made to work from any folder. Anything else, such as a Hub name, stays as it is."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) and not is_uploaded(Path(path).resolve()) else name


def is_uploaded(path: Path) -> bool:
    """Whether it is in the copy that `ray job submit --working-dir` makes: elsewhere for each job, and soon deleted."""
    return {"runtime_resources", "working_dir_files"} <= set(path.parts)
