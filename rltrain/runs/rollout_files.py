"""`rollouts/step_N.parquet`: a step's trajectories, a row per segment."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rltrain.errors import InputError, check_version, describe
from rltrain.runs import atomic
from rltrain.types import Experts, Failure, Metrics, Routing, Segment, StopReason, Trajectory

FORMAT_VERSION = 2
"""Only of a file with sampling masks, which a reader of version 1 would leave out in silence."""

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
_MASKS = pa.list_(pa.large_binary())
_PER_TOKEN = ("token_ids", "loss_mask", "logprobs", "versions", "token_rewards")
# A reader holds a row group's experts in one array, whose length must fit 32 bits.
_ROWS_WITH_EXPERTS = 32
# While a column's dictionary stays below this, the file holds an image once, however many responses saw it.
_DICTIONARY_BYTES = 2**29
# On the columns of tokens, a dictionary would slow writing down and save no space.
_DICTIONARY_COLUMNS = ["images.list.element", "experts.list.element.list.element.list.element"]


def path_for(folder: Path, step: int) -> Path:
    return folder / f"step_{step}.parquet"


def write(
    path: Path,
    trajectories: Sequence[Trajectory],
    advantages: Sequence[float] | None,
    temperature: float,
    metrics: Metrics | None = None,
) -> None:
    """`advantages`, where they were estimated, has an entry for each trajectory that has a reward.

    `metrics` are for a filtered step, where the groups that were kept cannot give them.
    """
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
    has_masks = any(row["sampling_masks"] is not None for row in rows)
    metadata = {"format_version": str(FORMAT_VERSION if has_masks else 1), "temperature": repr(temperature)}
    schema = pa.schema(_REQUIRED | _OPTIONAL, metadata | ({"metrics": json.dumps(metrics)} if metrics else {}))
    table, group = pa.Table.from_pylist(rows, schema), None
    if any(row["images"] for row in rows):
        table = table.append_column("images", pa.array([row["images"] for row in rows], pa.list_(pa.large_binary())))
    if has_masks:
        masks = [None if row["sampling_masks"] is None else row["sampling_masks"].tolist() for row in rows]
        table = table.append_column("sampling_masks", pa.array(masks, _MASKS))
    if shape := next((row["experts"].shape[1:] for row in rows if row["experts"] is not None), None):
        column = pa.chunked_array([_experts_cell(row["experts"], *shape) for row in rows])
        table, group = table.append_column("experts", column), _ROWS_WITH_EXPERTS
    with atomic.staged(path) as partial:
        pq.write_table(
            table,
            partial,
            row_group_size=group,
            compression="zstd",
            use_dictionary=_DICTIONARY_COLUMNS,
            dictionary_pagesize_limit=_DICTIONARY_BYTES,
        )


def _experts_type(layers: int, top_k: int) -> pa.DataType:
    return pa.list_(pa.list_(pa.list_(pa.int16(), top_k), layers))


def _experts_cell(experts: Experts | None, layers: int, top_k: int) -> pa.Array:
    if experts is None:
        return pa.nulls(1, _experts_type(layers, top_k))
    nest = pa.FixedSizeListArray.from_arrays
    return pa.ListArray.from_arrays([0, len(experts)], nest(nest(pa.array(experts.ravel(), pa.int16()), top_k), layers))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, pa.ArrowException) as error:
        raise InputError(f"rollout.load: cannot read {path}: {describe(error)}") from None


def _metadata(path: Path, schema: pa.Schema) -> dict[bytes, bytes]:
    """A file that another program has written may have none."""
    metadata: dict[bytes, bytes] = schema.metadata or {}
    check_version(path, int(metadata.get(b"format_version", 1)), FORMAT_VERSION)
    return metadata


def read_metrics(path: Path) -> Metrics:
    """Empty for a step that was not filtered."""
    with _reading(path):
        metrics = json.loads(_metadata(path, pq.read_schema(path)).get(b"metrics", b"{}"))
        if not isinstance(metrics, dict) or not all(isinstance(each, int | float | None) for each in metrics.values()):
            raise ValueError("the metrics in its metadata should be an object of numbers")
    return metrics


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
            metadata = _metadata(path, schema)
            if (used := float(metadata.get(b"temperature", temperature))) != temperature:
                raise InputError(
                    f"rollout.load: {path} was sampled at temperature {used}. Set rollout.temperature={used}."
                )
        if missing := [name for name in _REQUIRED if name not in schema.names]:
            raise InputError(f'rollout.load: {path} has no column "{missing[0]}".')
    return held


def check_experts(path: Path, routing: Routing) -> None:
    """As far as the file's footer tells."""
    with _reading(path):
        schema, footer = pq.read_schema(path), pq.read_metadata(path)
        if "experts" not in schema.names:
            raise InputError(
                f"rollout.load: {path} has no experts. Sample with rollout.routing_replay=true, or train without it."
            )
        kind, sizes = schema.field("experts").type, []
        while kind := getattr(kind, "value_type", None):
            sizes += [kind.list_size] if pa.types.is_fixed_size_list(kind) else []
        if sizes and sizes != [routing.layers, routing.top_k]:
            raise InputError(
                f"rollout.load: {path} has experts for [routed layers, top-k] = {sizes}, but the model has "
                f"{[routing.layers, routing.top_k]}. Another model sampled it."
            )
        for group in map(footer.row_group, range(footer.num_row_groups)):
            for column in map(group.column, range(group.num_columns)):
                if column.path_in_schema.startswith("experts.") and column.is_stats_set:
                    _check_ids(path, column.statistics.max or 0, routing)


def _check_ids(path: Path, highest: int, routing: Routing) -> None:
    if highest >= routing.experts:
        raise InputError(
            f"rollout.load: {path} names expert {highest}, but the model has {routing.experts}, counted from 0. "
            "Another model sampled it."
        )


def _array(number: int, column: str, cell: pa.ListScalar) -> NDArray[Any] | None:
    if not cell.is_valid and column in _OPTIONAL:
        return None
    if not cell.is_valid or cell.values.null_count:
        raise ValueError(f"the lists of row {number} differ in length or have gaps")
    values: NDArray[Any] = cell.values.to_numpy(zero_copy_only=False, writable=True)
    return values


def _rows(path: Path, routing: Routing | None, with_masks: bool) -> Iterator[dict[str, Any]]:
    with pq.ParquetFile(path) as file:
        _metadata(path, file.schema_arrow)
        unread = {"experts"} if with_masks else {"experts", "sampling_masks"}
        table = file.read([name for name in file.schema_arrow.names if name not in unread])
        per_token = [name for name in _PER_TOKEN if name in table.column_names]
        rows = table.drop_columns(per_token).to_pylist()
        for name in per_token:
            for number, cell in enumerate(table[name].cast((_REQUIRED | _OPTIONAL)[name])):
                rows[number][name] = _array(number, name, cell)
        if routing is None:
            yield from rows
            return
        kind = _experts_type(routing.layers, routing.top_k)
        batches = file.iter_batches(_ROWS_WITH_EXPERTS, columns=["experts"])
        cells = (cell for batch in batches for cell in batch["experts"].cast(kind))
        for number, (row, cell) in enumerate(zip(rows, cells, strict=True)):
            if not cell.is_valid or (ids := cell.values.flatten().flatten()).null_count:
                raise ValueError(f"row {number} lacks experts")
            experts = ids.to_numpy().copy().reshape(-1, routing.layers, routing.top_k)
            _check_ids(path, experts.max(initial=0), routing)
            recorded = np.sort(experts[(experts != -1).any((1, 2))])
            if len(experts) != len(row["token_ids"]) or (recorded < 0).any() or not np.diff(recorded).all():
                raise ValueError(f"row {number} should have, for each token, distinct experts in every layer or all -1")
            yield {**row, "experts": experts}


def read(path: Path, routing: Routing | None = None, with_masks: bool = True) -> list[Trajectory]:
    """Experts are read only for a `routing`, which they must fit.

    Without their sampling masks, tokens are scored over the whole vocabulary, as supervised training needs.
    """
    trajectories: dict[int, Trajectory] = {}
    seen: dict[bytes, bytes] = {}
    with _reading(path):
        for number, row in enumerate(_rows(path, routing, with_masks)):
            if row["reward"] is not None and not math.isfinite(row["reward"]):
                raise ValueError(f"row {number} has the reward {row['reward']}; an unscored one is null")
            failure = Failure(row["failure"]) if row.get("failure") else None
            parts = dict(row.get("reward_parts") or ())
            new = Trajectory(
                [], row["reward"], StopReason(row["stop_reason"]), int(row["group"]), row["row"], failure, parts
            )
            trajectories.setdefault(row["trajectory"], new).segments.append(_segment(number, row, seen))
        if not trajectories:
            raise ValueError("it has no rows")
    return list(trajectories.values())


def _segment(number: int, row: dict[str, Any], seen: dict[bytes, bytes]) -> Segment:
    """`seen` lets segments share one copy of each image."""
    arrays, mask, images = [row.get(name) for name in _PER_TOKEN], row["loss_mask"], row.get("images") or ()
    if any(len(values) != len(mask) for values in [*arrays, row.get("sampling_masks")] if values is not None):
        raise ValueError(f"the lists of row {number} differ in length or have gaps")
    if not mask.any() or mask[0]:
        raise ValueError(f"row {number} should start with a prompt and hold a sampled token")
    if not all(isinstance(image, bytes) for image in images):
        raise ValueError(f"the images of row {number} should be the bytes of image files")
    shared = tuple(seen.setdefault(image, image) for image in images)
    optional = row.get("token_rewards"), row.get("experts"), shared, row.get("sampling_masks")
    segment = Segment(row["token_ids"], mask, row["logprobs"], row["versions"], *optional)
    if (position := segment.first_disallowed()) is not None:
        raise ValueError(f"token {position} of row {number} is not in its own sampling mask")
    return segment
