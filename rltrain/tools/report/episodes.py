"""Reads a step's episodes from a run's folder: its samples, its saved rollouts and its evaluations' responses."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rltrain.runs import answers, rollout_files, samples, turns
from rltrain.tools.report.run import Json, ReportedRun

_FACTS = ("group", "row", "reward", "advantage", "stop_reason", "failure")


@dataclass(frozen=True)
class SavedEpisode:
    """One episode from a run's folder: its figures, and its turns."""

    facts: Json
    turns: Callable[[], Sequence[turns.Turn]]
    """Only those that are chosen get decoded."""
    is_shortened: bool = False


@dataclass(frozen=True)
class StepEpisodes:
    """The episodes that a step saved, and the figures of all that it sampled."""

    episodes: list[SavedEpisode]
    total: int
    unscored: int
    mean: float | None
    has_extremes: bool = True

    @classmethod
    def whole(cls, episodes: list[SavedEpisode]) -> "StepEpisodes":
        rewards = [episode.facts["reward"] for episode in episodes]
        return cls(episodes, len(episodes), rewards.count(None), samples.mean_reward(rewards))


def rollout_steps(run: ReportedRun) -> list[int]:
    return _steps(run.folder.rollouts, "parquet")


def training_steps(run: ReportedRun) -> list[int]:
    return sorted({*rollout_steps(run), *_steps(run.folder.samples, "json")})


def evaluation_steps(run: ReportedRun) -> list[int]:
    return _steps(run.folder.answers, "jsonl")


def _steps(folder: Path, suffix: str) -> list[int]:
    names = (re.fullmatch(r"step_(0|[1-9][0-9]*)", path.stem) for path in folder.glob(f"step_*.{suffix}"))
    return sorted(int(name[1]) for name in names if name)


def training(run: ReportedRun, decode: turns.Decode, step: int) -> dict[str, StepEpisodes]:
    """Saved rollouts have all that was trained on. Only the samples have groups that a filter rejected."""
    row, rollouts = run.row(step), rollout_files.path_for(run.folder.rollouts, step)
    if not (path := samples.path_for(run.folder.path, step)).exists():
        batch = StepEpisodes.whole(_rollouts(rollouts, decode))
        if row.get("filter/groups") and row.get("samples", 0) > batch.total:
            figures = int(row["samples"]), int(row.get("reward/unscored", 0)), row.get("reward/mean")
            batch = StepEpisodes(batch.episodes, *figures, has_extremes=False)
        return {"Training": batch}
    whole, saved = samples.read(path)
    episodes = [_sample(**episode) for episode in saved]
    if rollouts.exists() and row.get("filter/groups") != 0:
        episodes = _rollouts(rollouts, decode) + [episode for episode in episodes if episode.facts["rejected"]]
    return {"Training": StepEpisodes(episodes, whole["episodes"], whole["unscored"], whole["mean_reward"])}


def _sample(turns: list[turns.Turn], rejected: bool, **facts: Any) -> SavedEpisode:
    return SavedEpisode(_plain(facts) | {"rejected": rejected or None}, lambda: turns, is_shortened=True)


def _rollouts(path: Path, decode: turns.Decode) -> list[SavedEpisode]:
    """Leaves log-probs, images and experts on disk."""
    with pq.ParquetFile(path) as file:
        if int((file.schema_arrow.metadata or {}).get(b"format_version", 1)) > rollout_files.FORMAT_VERSION:
            raise ValueError("it has a newer format version, so upgrade rltrain")
        rows = file.read([*_FACTS, "trajectory", "reward_parts"]).to_pylist()
        tokens = file.read(["token_ids", "loss_mask"])
    segments: defaultdict[int, list[int]] = defaultdict(list)
    for place, row in enumerate(rows):
        segments[row["trajectory"]].append(place)

    def episode(places: list[int]) -> SavedEpisode:
        row = rows[places[0]]
        facts = {name: row.get(name) for name in _FACTS} | {"parts": dict(row.get("reward_parts") or ()) or None}
        facts["tokens"] = sum(tokens["loss_mask"][place].values.cast(pa.bool_()).true_count for place in places)
        lists = ((tokens["token_ids"][place].as_py(), tokens["loss_mask"][place].as_py()) for place in places)
        return SavedEpisode(_plain(facts), partial(turns.split, lists, decode))

    return [episode(places) for places in segments.values()]


def evaluation(run: ReportedRun, step: int) -> dict[str, StepEpisodes]:
    by_set: defaultdict[str, list[SavedEpisode]] = defaultdict(list)
    for answer in answers.read(run.folder.answers, step):
        bare = [{"role": "prompt", "text": answer.question}, {"role": "policy", "text": answer.response}]
        facts = {"group": answer.row} | {name: getattr(answer, name) for name in _FACTS if name in answer._fields}
        by_set[f"Evaluation: {answer.dataset}"].append(SavedEpisode(_plain(facts), partial(list, answer.turns or bare)))
    return {name: StepEpisodes.whole(episodes) for name, episodes in by_set.items()}


def _plain(value: Any) -> Any:
    """With numbers that are short, and that JSON can hold."""
    if isinstance(value, dict):
        return {name: _plain(inner) for name, inner in value.items()}
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value
