"""Open X-Embodiment, and other RLDS data: TFRecord shards with a record for each episode, beside `features.json`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlgym.offline import tfds
from rlgym.offline.episode import DataError, Episode
from rlgym.offline.files import reading
from rlgym.trees import map_leaves

KIND = "RLDS data"
SHARD = re.compile(r".*-(?P<split>\w+)\.tfrecord-(?P<index>\d+)-of-(?P<count>\d+)")


def read(path: Path, split: str | None = None) -> Iterator[Episode]:
    if split is not None and not path.is_dir():
        raise DataError(f"{path} is one shard, so there is no split to choose. Give its folder, or remove the option.")
    folder = _version(path) if path.is_dir() else path.parent
    with reading(folder / "features.json", KIND):
        features = json.loads((folder / "features.json").read_bytes())
    for shard in _shards(folder, "train" if split is None else split) if path.is_dir() else [path]:
        expected, count = _episodes_in(shard), 0
        with reading(shard, KIND):
            for fields in tfds.records(shard):
                count += 1
                yield _episode(tfds.decode(features, fields))
            if expected not in (None, count):
                raise ValueError(f"it has {count} episodes, but dataset_info.json says {expected}")


def _version(path: Path) -> Path:
    found = sorted(path.glob("features.json")) or sorted(path.glob("*/features.json"))
    if len(found) != 1:
        choices = f", one of {', '.join(file.parent.name for file in found)}" if found else ""
        raise DataError(f"{path} has no features.json. Give the folder of one version of a data set{choices}.")
    return found[0].parent


def _shards(folder: Path, split: str) -> list[Path]:
    named = [match for file in sorted(folder.iterdir()) if (match := SHARD.fullmatch(file.name))]
    own = [match for match in named if match["split"] == split and not match[0].startswith(".")]
    if not own:
        splits = ", ".join(sorted({match["split"] for match in named})) or "none"
        raise DataError(f'{folder} has no shard of the split "{split}". Its splits, for ?split=, are: {splits}.')
    if len(own) != (count := int(own[0]["count"])):
        raise DataError(f"{folder} has {len(own)} of the {count} {split} shards. Add the rest, or name a shard's file.")
    return [folder / match[0] for match in own]


def _episodes_in(shard: Path) -> int | None:
    """A shard that is cut between two records looks whole."""
    file, name = shard.with_name("dataset_info.json"), SHARD.fullmatch(shard.name)
    if not name or not file.exists():
        return None
    with reading(file, KIND):
        lengths = {split["name"]: split["shardLengths"] for split in json.loads(file.read_bytes())["splits"]}
        return int(lengths[name["split"]][int(name["index"])]) if name["split"] in lengths else None


def _episode(info: dict[str, Any]) -> Episode:
    steps = info["steps"]
    observations, actions = steps.pop("observation"), steps.pop("action")
    rewards = steps.pop("reward", np.zeros(len(steps["is_first"]))).astype(np.float32)
    if not len(rewards):
        return Episode(np.zeros(1), np.zeros(0), rewards, False)
    # RLDS calls the last row's action and reward invalid, yet many robot data sets put the reward for success there.
    info["last_action"], info["last_reward"] = map_leaves(lambda leaf: leaf[-1], actions), float(rewards[-1])
    for place in steps, observations if isinstance(observations, dict) else {}:
        for key in place.keys() & {"language_instruction", "natural_language_instruction"}:
            info["instruction"] = place[key].item(0)
    earned = rewards[:-1].copy()
    if np.isfinite(rewards[-1]):
        earned[-1:] += rewards[-1]
    terminated = bool(np.any(steps.get("is_terminal", False)))
    return Episode(observations, map_leaves(lambda leaf: leaf[:-1], actions), earned, terminated, info)
