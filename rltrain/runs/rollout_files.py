"""`rollouts/step_N.parquet`: a step's trajectories, a row per segment."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rltrain.errors import InputError, describe
from rltrain.runs import atomic
from rltrain.trajectory import Failure, Segment, StopReason, Trajectory

FORMAT_VERSION = 1

_REQUIRED = {
    "token_ids": pa.list_(pa.int32()),
    "loss_mask": pa.list_(pa.bool_()),
    "logprobs": pa.list_(pa.float32()),
    "versions": pa.list_(pa.int32()),
    "trajectory": pa.int64(),
    "reward": pa.float64(),
    "group": pa.int64(),
    "row": pa.int64(),
    "stop_reason": pa.string(),
}
_OPTIONAL = {
    "advantage": pa.float64(),
    "token_rewards": pa.list_(pa.float64()),
    "failure": pa.string(),
    "reward_parts": pa.map_(pa.string(), pa.float64()),
}


def path_for(folder: Path, step: int) -> Path:
    return folder / f"step_{step}.parquet"


def write(
    path: Path, trajectories: Sequence[Trajectory], advantages: Sequence[float] | None, temperature: float
) -> None:
    """`advantages`, where they were estimated, has an entry for each trajectory that has a reward."""
    remaining, rows = iter(advantages or ()), []
    for number, trajectory in enumerate(trajectories):
        shared = {
            "trajectory": number,
            "reward": trajectory.reward,
            "advantage": None if trajectory.reward is None or advantages is None else next(remaining),
            "group": trajectory.group,
            "row": trajectory.row,
            "stop_reason": trajectory.stop_reason,
            "failure": trajectory.failure,
            "reward_parts": trajectory.reward_parts,
        }
        rows += [{**vars(segment), "token_rewards": segment.rewards, **shared} for segment in trajectory.segments]
    schema = pa.schema(_REQUIRED | _OPTIONAL, {"format_version": str(FORMAT_VERSION), "temperature": repr(temperature)})
    with atomic.staged(path) as partial:
        pq.write_table(pa.Table.from_pylist(rows, schema), partial, compression="zstd")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, pa.ArrowException) as error:
        raise InputError(f"rollout.load: cannot read {path}: {describe(error)}") from None


def check_folder(folder: Path, steps: int | None, temperature: float) -> range:
    """The steps that the folder holds, after a look at each file's header. It must reach `steps`, if that is given."""
    numbers = [path.stem.removeprefix("step_") for path in folder.glob("step_*.parquet")]
    saved = sorted(int(number) for number in numbers if number.isdigit())
    if not saved:
        raise InputError(
            f"rollout.load: {folder} has no step_N.parquet. Name the `rollouts` folder of a run with rollout.save."
        )
    if steps and steps > saved[-1]:
        raise InputError(f"rollout.load: {folder} ends at step {saved[-1]}, before trainer.steps={steps}.")
    held = range(saved[0], (steps or saved[-1]) + 1)
    for path in (path_for(folder, step) for step in held):
        with _reading(path):
            schema = pq.read_schema(path)
            metadata = schema.metadata or {}
            if int(metadata.get(b"format_version", 1)) > FORMAT_VERSION:
                raise InputError(f"rollout.load: {path} has a newer format version. Upgrade rltrain to open it.")
            if (used := float(metadata.get(b"temperature", temperature))) != temperature:
                raise InputError(
                    f"rollout.load: {path} was sampled at temperature {used}. Set rollout.temperature={used}."
                )
        if missing := [name for name in _REQUIRED if name not in schema.names]:
            raise InputError(f'rollout.load: {path} has no column "{missing[0]}".')
    return held


def read(path: Path) -> list[Trajectory]:
    trajectories: dict[int, Trajectory] = {}
    with _reading(path):
        for number, row in enumerate(pq.ParquetFile(path).read().to_pylist()):
            if row["reward"] is not None and not math.isfinite(row["reward"]):
                raise ValueError(f"row {number} has the reward {row['reward']}; an unscored one is null")
            failure = Failure(row["failure"]) if row.get("failure") else None
            parts = dict(row.get("reward_parts") or ())
            new = Trajectory(
                [], row["reward"], StopReason(row["stop_reason"]), int(row["group"]), row["row"], failure, parts
            )
            trajectories.setdefault(row["trajectory"], new).segments.append(_segment(number, row))
        if not trajectories:
            raise ValueError("it has no rows")
    return list(trajectories.values())


def _segment(number: int, row: dict[str, Any]) -> Segment:
    mask = [bool(flag) for flag in row["loss_mask"]]
    segment = Segment(row["token_ids"], mask, row["logprobs"], row["versions"], row.get("token_rewards"))
    if any(len(values) != len(mask) or None in values for values in vars(segment).values() if values is not None):
        raise ValueError(f"the lists of row {number} differ in length or have gaps")
    if not any(mask) or mask[0]:
        raise ValueError(f"row {number} should start with a prompt and hold a sampled token")
    return segment
