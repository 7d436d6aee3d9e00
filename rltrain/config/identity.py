"""What makes two commands the same run: the settings that the user chose.

The others keep the values that the run began with, so a new key or a changed default orphans no run.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from rltrain.config import secrets
from rltrain.config.control import ControlConfig
from rltrain.config.control.defaults import algorithm_defaults
from rltrain.config.keys import flatten, within
from rltrain.config.objects import object_names
from rltrain.config.schema import Config
from rltrain.config.schema.trainer import MegatronConfig
from rltrain.config.section import Section
from rltrain.config.stored import defaults_of_version_1

MAY_CHANGE = (
    "trainer.steps",
    "trainer.total_env_steps",
    "trainer.threads",
    "buffer.on_disk",
    "trainer.micro_batch_tokens",
    "trainer.device",
    "trainer.backend",
    "trainer.workers",
    "trainer.parallel",
    "trainer.fsdp",
    *(f"trainer.megatron.{key}" for key in MegatronConfig.model_fields if key not in ("train_mtp", "fp8")),
    "data.epochs",
    "chat.date",
    "model.forward",
    "model.flash_attn",
    "model.gradient_checkpointing",
    "rollout.engine",
    "rollout.replicas",
    "rollout.tp",
    "rollout.engine_groups",
    "rollout.vllm",
    "rollout.transport",
    "rollout.cache_tokens",
    "rollout.save",
    "rollout.max_oversampling",
    "algorithm.timeout_s",
    "agent.policy_names",
    "agent.timeout_s",
    "agent.tool_timeout_s",
    "agent.idle_timeout_s",
    "agent.tool_concurrency",
    "reward.timeout_s",
    "reward.workers",
    "reward.on_timeout",
    "reward.on_error",
    "reward.on_truncated",
    "reward.max_failure_rate",
    "reward.patience",
    "cluster",
    "check",
    "eval",
    "run",
    "log",
)
"""A run is still the same run when these differ."""


class Setting(NamedTuple):
    """One setting of a config: the section that holds it, and its name there."""

    section: Section
    name: str

    @property
    def value(self) -> Any:
        return getattr(self.section, self.name)

    @property
    def is_chosen(self) -> bool:
        return self.name in self.section.model_fields_set


def settings_of(section: Section, prefix: str = "") -> dict[str, Setting]:
    """By dotted key. Those in a list go by their place, as in `reward.terms.0.weight`."""
    found: dict[str, Setting] = {}
    for name, field in type(section).model_fields.items():
        key = prefix + (field.alias or name)
        inner = dict(_sections_in(getattr(section, name)))
        for place, item in inner.items():
            found |= settings_of(item, f"{key}.{place}")
        if not inner:
            found[key] = Setting(section, name)
    return found


def _sections_in(value: Any) -> Iterator[tuple[str, Section]]:
    if isinstance(value, Section):
        yield "", value
    elif isinstance(value, list | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{place}.", item) for place, item in items if isinstance(item, Section))


def objects_of(config: Section) -> dict[str, str]:
    """The names of its Python objects, by key. Several in one setting go by their place, as in `env.args.1`."""
    found: dict[str, str] = {}
    for key, setting in settings_of(config).items():
        names = list(object_names(setting.value))
        found |= {f"{key}.{place}" if names[1:] else key: name for place, name in enumerate(names)}
    return found


def chosen_keys(config: Section) -> set[str]:
    return {key for key, setting in settings_of(config).items() if setting.is_chosen}


def chosen_in_version_1(stored: Config | ControlConfig) -> set[str]:
    """That format kept no list, so these are the keys that are not at its defaults."""
    defaults = {key: setting.value for key, setting in settings_of(type(stored)()).items()}
    defaults |= algorithm_defaults()[stored.algorithm.name] if isinstance(stored, ControlConfig) else {}
    defaults |= defaults_of_version_1(stored.model_dump())
    return {
        key
        for key, (section, name) in settings_of(stored).items()
        if getattr(section, name) != defaults.get(key, type(section).model_fields[name].default)
    }


def inherit(config: Section, stored: Section, chosen_then: Collection[str]) -> None:
    """Gives each setting that nobody has chosen, then or now, its stored value."""
    theirs = settings_of(stored)
    for key, setting in settings_of(config).items():
        if key in theirs and key not in chosen_then and not setting.is_chosen:
            setting.section.fill(setting.name, theirs[key].value)


def values_of(config: Section, keys: Collection[str] | None = None) -> dict[str, Any]:
    """As they are compared and shown: flat, and without secrets."""
    values = {key: s.value for key, s in settings_of(config).items() if keys is None or key in keys}
    return flatten({key: secrets.hidden(value) for key, value in values.items()})


def identity(config: Config | ControlConfig, keys: Collection[str] | None = None) -> dict[str, Any]:
    """The values that another command must share to be the same run. Where a secret comes from is not among them."""
    values = {
        key: "a secret" if str(value).startswith("env:") else value
        for key, value in values_of(config, keys).items()
        if not within(key, *MAY_CHANGE) and not key.endswith(".api_key_env")
    }
    if isinstance(config, Config) and (teaching := config.distill.engine_group):
        [group] = (group for group in config.rollout.engine_groups if group.name == teaching)
        values["served teacher"] = group.model or config.model.path
    return values
