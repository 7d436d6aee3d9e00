"""The defaults that depend on a control run's algorithm, from its file in `algorithms/`."""

from collections.abc import Iterator
from copy import deepcopy
from functools import cache, reduce
from importlib import resources
from typing import Any

import yaml

from rltrain.config.section import Section
from rltrain.errors import InputError

ALGORITHMS = ("ppo", "dqn", "sac", "bc")


@cache
def algorithm_defaults() -> dict[str, dict[str, Any]]:
    """By algorithm and dotted key. An algorithm reads the settings that it lists, and those that none lists."""
    folder = resources.files(__package__) / "algorithms"
    files = {name: yaml.safe_load((folder / f"{name}.yaml").read_text(encoding="utf-8")) for name in ALGORITHMS}
    return {name: dict(_settings(values)) for name, values in files.items()}


def _settings(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _settings(value, f"{prefix}{key}.") if value and isinstance(value, dict) else [(prefix + key, value)]


def fill_algorithm_defaults(config: Section, name: str) -> None:
    """Gives a `ControlConfig` the defaults of the algorithm `name`, and refuses settings that only others read."""
    table = algorithm_defaults()
    for key in sorted({key for defaults in table.values() for key in defaults}):
        *path, field = key.split(".")
        section: Any = reduce(getattr, path, config)
        if key in table[name]:
            if field not in section.model_fields_set:
                section.fill(field, deepcopy(table[name][key]))
            elif getattr(section, field) == "auto":
                setattr(section, field, deepcopy(table[name][key]))
        elif getattr(section, field) is not None:
            readers = " and ".join(other for other in table if key in table[other])
            raise InputError(f"{key} has no effect with algorithm.name={name}. It is for {readers}.")
