"""The rollouts that a run has saved, as rows for SFT: those whose reward is high enough, with the sampled tokens."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray
from tokenizers import Tokenizer

from rltrain.data.formats.blocks import RowBlock, batched
from rltrain.data.store import FileRows
from rltrain.errors import InputError, describe
from rltrain.runs import rollout_files
from rltrain.runs.folder import RunFolder
from rltrain.types import Images, StopReason, Trajectory

log = logging.getLogger(__name__)

SampledSegment = tuple[NDArray[np.int32], NDArray[np.bool_], Images]

_STEP_FILE = re.compile(r"step_(\d+)\.parquet")
_SEGMENT = {"token_ids": pyarrow.binary(), "loss_mask": pyarrow.binary(), "images": pyarrow.list_(pyarrow.binary())}
_SCHEMA = pyarrow.schema({"stop_reason": pyarrow.string(), "segments": pyarrow.list_(pyarrow.struct(_SEGMENT))})


def rollout_files_at(source: str) -> list[Path]:
    """In the order of their steps, if `source` is a run's folder, its `rollouts` or one file of that."""
    path = Path(source)
    if _STEP_FILE.fullmatch(path.name):
        return [path] if path.parent.name == "rollouts" and os.path.isfile(path) else []
    run = RunFolder(path)
    is_run = os.path.isfile(run.record)
    if not (is_run or os.path.isdir(path)):
        return []
    files = (run.rollouts if is_run else path).glob("step_*.parquet")
    steps = sorted((int(found[1]), file) for file in files if (found := _STEP_FILE.fullmatch(file.name)))
    if is_run and not steps:
        raise InputError(f"{source} is a run that saved no rollouts. It does with rollout.save=true.")
    return [file for _, file in steps]


class SavedRollouts(FileRows):
    """A row for each trajectory whose reward is at least `min_reward`. It is numbered among those of its file."""

    def __init__(self, source: str, files: list[Path], min_reward: float | None) -> None:
        super().__init__(kinds=())
        if min_reward is None:
            raise InputError(
                f"{source} holds a run's rollouts, good and bad. Set data.min_reward to choose among them."
            )
        self._source, self._run = source, RunFolder(files[0].absolute().parent.parent)
        self._tokenizer_file = self._find_tokenizer()
        rewards: list[float | None] = []
        for file in files:
            trajectories = _read(file)
            rewards += [trajectory.reward for trajectory in trajectories]
            for numbers, rows in batched(_rows(trajectories, min_reward), _size):
                self.add(file, RowBlock(numbers, pyarrow.RecordBatch.from_pylist(rows, _SCHEMA)))
        if not self:
            best = max((reward for reward in rewards if reward is not None), default=None)
            found = "None has a reward." if best is None else f"The best has {best:g}."
            raise InputError(f"{source}: no rollout reaches data.min_reward={min_reward:g}. {found}")
        log.info(f"{source}: {len(self):,} of {len(rewards):,} rollouts have a reward of at least {min_reward:g}.")

    def _find_tokenizer(self) -> Path:
        for file in (self._run.tokenizer, self._run.path / "model" / "tokenizer.json"):
            if file.is_file():
                return file
        raise InputError(
            f"{self._source} holds token ids, and nothing says whose. Copy the tokenizer.json of the model that "
            f"sampled them to {self._run.tokenizer}."
        )

    def check_vocabulary(self, vocabulary: Mapping[str, int]) -> None:
        """Of the model that is to be trained, which may have more tokens than the sampler had."""
        try:
            sampled = Tokenizer.from_file(str(self._tokenizer_file)).get_vocab()
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"Cannot read {self._tokenizer_file}: {describe(error)}") from None
        if differing := sorted((number, token) for token, number in sampled.items() if vocabulary.get(token) != number):
            raise InputError(
                f"{self._source} was sampled with another tokenizer than model.path has: its id {differing[0][0]} is "
                f"{differing[0][1]!r:.40}. Train a model of that tokenizer, or give the responses as text."
            )


def sampled_segments(values: Mapping[str, Any]) -> list[SampledSegment]:
    """Of one of those rows. Raises ValueError."""
    if StopReason(values["stop_reason"]).cut_off:
        raise ValueError("it was cut off by a limit, so it would not teach the model to finish")
    return [
        (np.frombuffer(one["token_ids"], np.int32), np.frombuffer(one["loss_mask"], np.bool_), tuple(one["images"]))
        for one in values["segments"]
    ]


def _read(file: Path) -> list[Trajectory]:
    try:
        return rollout_files.read(file, with_masks=False)
    except InputError as error:
        raise InputError(str(error).replace("rollout.load: cannot", "Cannot")) from None
    except KeyError as error:
        raise InputError(f"{file} is not a file of rollouts: it has no column {error}.") from None


def _rows(trajectories: list[Trajectory], min_reward: float) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, trajectory in enumerate(trajectories, 1):
        # Where the reward failed, the number is a stand-in that the response has not earned.
        if trajectory.reward is not None and trajectory.reward >= min_reward and not trajectory.failure:
            segments = [
                {"token_ids": one.token_ids.tobytes(), "loss_mask": one.loss_mask.tobytes(), "images": list(one.images)}
                for one in trajectory.segments
            ]
            yield number, {"stop_reason": trajectory.stop_reason.value, "segments": segments}


def _size(row: dict[str, Any]) -> int:
    return sum(len(one["token_ids"]) + sum(map(len, one["images"])) for one in row["segments"])
