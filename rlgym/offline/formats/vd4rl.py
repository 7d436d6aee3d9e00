"""V-D4RL: an npz for each episode, or shards of HDF5. Row 0 is the reset, and row t's action led to image t."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rlgym.offline import hdf5, npy
from rlgym.offline.episode import DataError, Episode
from rlgym.offline.files import find, reading

KIND = "V-D4RL data"
FIRST = 0
"""dm_env's step type at a reset."""


def read(path: Path) -> Iterator[Episode]:
    files = find(path, ".npz", ".hdf5")
    if len({file.suffix for file in files}) > 1:
        raise DataError(f"{path} holds both npz and HDF5 files. Give the folder of one kind, such as 64px or 84px.")
    for file in files:
        if file.suffix == ".npz":
            with reading(file, KIND):
                rows = npy.read_arrays(file.read_bytes())
                yield _episode(rows.pop("image"), rows)
        else:
            yield from _read_shard(file)


def _read_shard(path: Path) -> Iterator[Episode]:
    with hdf5.opened(path, KIND) as file:
        columns = {
            name: hdf5.child(file, name) for name in ("observation", "action", "reward", "discount", "step_type")
        }
        length = hdf5.common_length(columns)
        # A shard that was split may begin and end within an episode.
        edges = {0, length, *np.flatnonzero(columns.pop("step_type")[()] == FIRST).tolist()}
        for start, end in pairwise(sorted(edges)):
            rows = hdf5.load(columns, slice(start, end))
            yield _episode(rows.pop("observation").transpose(0, 2, 3, 1).copy(), rows)


def _episode(images: Any, rows: dict[str, Any]) -> Episode:
    terminated = rows["is_terminal"][-1] if "is_terminal" in rows else rows["discount"][-1] == 0
    actions, rewards = rows.pop("action")[1:], rows.pop("reward")[1:].reshape(-1).astype(np.float32)
    return Episode(images, actions, rewards, bool(terminated), rows)
