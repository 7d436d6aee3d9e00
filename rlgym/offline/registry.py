"""Finds the reader that `format:path` names."""

import importlib
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rlgym.offline.episode import DataError, Episode

if TYPE_CHECKING:
    from gymnasium import Space

FORMATS = ("atari_dqn", "d4rl", "gen_dgrl", "minari", "openx", "roboset", "vd4rl")


def read_episodes(source: str) -> Iterator[Episode]:
    """The episodes of `format:path` or `format:path?option=value`, each read when it is asked for. None is empty."""
    reader, path, options = _parse(source)
    return _with_steps(reader.read(path, **options), path)


def read_spaces(source: str) -> "tuple[Space[Any], Space[Any]] | None":
    """The observation and action spaces, if the format records them."""
    reader, path, _ = _parse(source)
    return reader.spaces(path) if hasattr(reader, "spaces") else None


def _parse(source: str) -> tuple[ModuleType, Path, dict[str, str]]:
    name, _, location = source.partition(":")
    if name not in FORMATS or not location:
        raise DataError(f'"{source}" should be format:path, where the format is one of {", ".join(FORMATS)}.')
    reader = importlib.import_module(f"rlgym.offline.formats.{name}")
    options = {}
    before, mark, option = location.rpartition("?")
    if mark and "=" in option:
        location, (key, value) = before, option.split("=", 1)
        known = list(inspect.signature(reader.read).parameters)[1:]
        if key not in known:
            raise DataError(f'{source}: {name} has no option "{key}". It has: {", ".join(known) or "none"}.')
        options[key] = value
    path = Path(os.path.expanduser(location))
    if not path.exists():
        raise DataError(f"{path} does not exist. Give the path of {name} data on this machine; nothing is downloaded.")
    return reader, path, options


def _with_steps(episodes: Iterator[Episode], path: Path) -> Iterator[Episode]:
    found = False
    for episode in filter(len, episodes):
        found = True
        yield episode
    if not found:
        raise DataError(f"{path} holds no episode with a step in it.")
