"""The recorded steps that cloning learns from: read once, checked against their spaces, and kept as one table."""

import hashlib
import io
import logging
import tempfile
from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from rlgym.control.spaces import leaf_spaces
from rlgym.offline.episode import DataError, Episode
from rlgym.offline.registry import read_episodes, read_spaces
from rlgym.trees import Tree, map_leaves, named_leaves
from rltrain.config.control.sections import ControlDataConfig
from rltrain.control import recorded_spaces
from rltrain.errors import InputError

log = logging.getLogger(__name__)

Spaces = tuple[Space[Any], Space[Any]]


class Demonstrations:
    """A table of recorded steps. Its spaces are those given, else a source's, else what the data suggests."""

    def __init__(
        self, config: ControlDataConfig, given: Spaces | None, device: torch.device, folder: Path | None
    ) -> None:
        """Steps are in memory or, with a `folder`, in a mapped file there. Only a mini-batch goes to `device`."""
        self.returns: list[float] = []
        self._device, self._starts, self._places = device, [0], list[str]()
        try:
            episodes = islice(_episodes(config.train), config.max_episodes)
            first = next(episodes)
            known = given or next(filter(None, map(read_spaces, config.train)), None)
            observation_space, self.action_space = known or recorded_spaces.of_episode(first[1])
            self.observation_space = recorded_spaces.without_text(observation_space)
            self._leaves = {
                "observation": leaf_spaces(self.observation_space),
                "action": leaf_spaces(self.action_space),
            }
            owner = "the environment" if given else "the recorded space" if known else "the first episode"
            self._rows = self._read(chain([first], episodes), owner, folder)
        except ValueError as error:
            raise InputError(f"data.train: {error}") from None
        except OSError as error:
            raise InputError(f"data.train: {error.filename or folder}: {error.strerror}.") from None
        self.mean_return = fmean(self.returns)
        if not known:
            self.action_space = recorded_spaces.of_actions(self._tree(self._rows)["action"])
        self._clip()

    def _read(self, episodes: Iterator[tuple[str, Episode]], owner: str, folder: Path | None) -> Any:
        """A row holds all of a step, so that drawing it reads one place on the disk."""
        spaces = dict(named_leaves(self._leaves))
        layout = np.dtype([(name, space.dtype, space.shape) for name, space in spaces.items()])
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        file: Any = tempfile.TemporaryFile(dir=folder) if folder else io.BytesIO()  # noqa: SIM115
        digest = hashlib.sha256()
        for place, episode in episodes:
            try:
                columns = recorded_spaces.fitted(episode, spaces, owner)
            except ValueError as error:
                raise DataError(f"{place}: {error}") from None
            rows = np.empty(len(episode), layout)
            for name, column in columns.items():
                rows[name] = column
            file.write(rows.view(np.uint8).data)
            digest.update(rows.view(np.uint8).data)
            self.returns.append(float(episode.rewards.sum(dtype=np.float64)))
            self._starts.append(self._starts[-1] + len(episode))
            self._places.append(place)
        self.digest = digest.hexdigest()[:16]
        if not folder:
            return np.frombuffer(file.getbuffer(), layout)
        with file:
            file.flush()
            return np.memmap(file, layout, "r+")

    def _clip(self) -> None:
        """Recorders often keep an action as it was before the environment clipped it."""
        for name, space in named_leaves(leaf_spaces(self.action_space), "action"):
            column = self._rows[name]
            if hasattr(space, "low") and (outside := (column < space.low) | (column > space.high)).any():
                log.warning(f"data.train: {outside.mean():.1%} of the values of {name} are clipped to their bounds.")
                column[:] = column.clip(space.low, space.high)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Tensor) -> tuple[Tree, Tree]:
        """Observations and actions."""
        tree = self._tree(self._rows.take(rows.numpy()))
        tree = map_leaves(lambda column: torch.from_numpy(np.array(column)).to(self._device), tree)
        return tree["observation"], tree["action"]

    def action_range(self) -> tuple[Tree, Tree]:
        """The least and the largest value of each entry."""
        actions = self._tree(self._rows)["action"]
        low = map_leaves(lambda column: torch.tensor(np.array(column.min(0), np.float64)), actions)
        return low, map_leaves(lambda column: torch.tensor(np.array(column.max(0), np.float64)), actions)

    def _tree(self, rows: Any) -> Tree:
        names = iter(rows.dtype.names)
        return map_leaves(lambda _: rows[next(names)], self._leaves)

    def place(self, row: int) -> str:
        episode = bisect_right(self._starts, row) - 1
        return f"{self._places[episode]}, step {row - self._starts[episode]},"


def _episodes(sources: list[str]) -> Iterator[tuple[str, Episode]]:
    """Every source's name and path is checked before any is read."""
    for source, episodes in [(source, read_episodes(source)) for source in sources]:
        for number, episode in enumerate(episodes):
            yield f"episode {number} of {source}", episode
