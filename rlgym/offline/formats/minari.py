"""Minari: `metadata.json`, beside one HDF5 file or a folder of Arrow or Parquet for each episode."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from rlgym.offline import hdf5, images
from rlgym.offline.episode import DataError, Episode
from rlgym.offline.files import find, reading
from rlgym.trees import Tree

KIND = "a Minari data set"
Spaces = tuple[Space[Any], Space[Any]]


def read(path: Path) -> Iterator[Episode]:
    file = _metadata_file(path)
    with reading(file, KIND):
        metadata = json.loads(file.read_bytes())
        storage, count = metadata["data_format"], metadata["total_episodes"]
        if storage == "hdf5":
            yield from _read_hdf5(file.with_name("main_data.hdf5"), count, spaces(path))
        elif storage in ("arrow", "parquet"):
            yield from _read_tables(file.parent, storage, count, spaces(path))
        else:
            raise ValueError(f'its data_format is "{storage}", not hdf5, arrow or parquet')


def spaces(path: Path) -> Spaces:
    # Without these keys Minari builds the environment from `env_spec`, which imports whatever module that names.
    with reading(file := _metadata_file(path), KIND):
        metadata = json.loads(file.read_bytes())
        return _space(json.loads(metadata["observation_space"])), _space(json.loads(metadata["action_space"]))


def _metadata_file(path: Path) -> Path:
    for file in path / "data" / "metadata.json", path / "metadata.json":
        if file.is_file():
            return file
    raise DataError(f"{path} has no data/metadata.json. Give the folder of a Minari data set.")


def _space(saved: dict[str, Any]) -> Space[Any]:
    match saved["type"]:
        case "Box":
            low, high = (np.array(saved[bound], saved["dtype"]) for bound in ("low", "high"))
            return Box(low, high, saved["shape"], saved["dtype"])
        case "Discrete":
            return Discrete(saved["n"], start=saved["start"])
        case "MultiDiscrete":
            return MultiDiscrete(saved["nvec"], saved["dtype"], start=saved["start"])
        case "MultiBinary":
            return MultiBinary(saved["n"])
        case "Text":
            return Text(saved["max_length"], min_length=saved["min_length"], charset=saved["charset"])
        case "Dict":
            return Dict([(key, _space(part)) for key, part in saved["subspaces"].items()])
        case "Tuple":
            return Tuple([_space(part) for part in saved["subspaces"]])
    raise ValueError(f'"{saved["type"]}" is not a space that Minari saves')


def _read_hdf5(path: Path, count: int, both: Spaces) -> Iterator[Episode]:
    with hdf5.opened(path, KIND) as file:
        for i in range(count):
            group = hdf5.child(file, f"episode_{i}")
            info = {key: int(group.attrs[key]) for key in ("id", "seed") if str(group.attrs.get(key)).isdigit()}
            if "infos" in group:
                info["infos"] = hdf5.load(hdf5.datasets(hdf5.child(group, "infos")))
            yield Episode(
                _from_hdf5(hdf5.child(group, "observations"), both[0]),
                _from_hdf5(hdf5.child(group, "actions"), both[1]),
                hdf5.child(group, "rewards")[()].astype(np.float32).reshape(-1),
                bool(hdf5.child(group, "terminations")[()][-1:].any()),
                info,
            )


def _from_hdf5(node: Any, space: Space[Any]) -> Tree:
    if isinstance(space, Dict):
        return {key: _from_hdf5(hdf5.child(node, key), part) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(_from_hdf5(hdf5.child(node, f"_index_{i}"), part) for i, part in enumerate(space.spaces))
    values = hdf5.load(node)
    # The shape tells a JPEG's bytes from pixels, also in data sets from before the `jpeg_encoding` key.
    if space.dtype == np.uint8 and len(space.shape or ()) >= 2 and values.ndim <= 2:
        values = images.decode(values)
    return _shaped(values, space)


def _read_tables(folder: Path, storage: str, count: int, both: Spaces) -> Iterator[Episode]:
    for i in range(count):
        file = find(folder / str(i), f".{storage}")[0]
        with reading(about := folder / str(i) / "metadata.json", KIND):
            info = {key: value for key, value in json.loads(about.read_bytes()).items() if key in ("id", "seed")}
        with reading(file, KIND), file.open("rb") as stream:
            table = pa.ipc.open_file(stream).read_all() if storage == "arrow" else pq.ParquetFile(stream).read()
            table.validate(full=True)
            columns = {name: table[name].combine_chunks() for name in table.column_names}
            if "infos" in columns:
                info["infos"] = _infos(columns["infos"], table.field("infos"))
            # Every column is as long as the observations, so the others end in a row of padding.
            yield Episode(
                _from_arrow(columns["observations"], both[0]),
                _from_arrow(columns["actions"][:-1], both[1]),
                _numpy(columns["rewards"][:-1]).astype(np.float32),
                bool(_numpy(columns["terminations"])[-2:-1].any()),
                info,
            )


def _from_arrow(column: Any, space: Space[Any]) -> Tree:
    if isinstance(space, Dict):
        return {key: _from_arrow(column.field(key), part) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(_from_arrow(column.field(str(i)), part) for i, part in enumerate(space.spaces))
    return _shaped(images.decode(column.to_pylist()) if pa.types.is_binary(column.type) else _numpy(column), space)


def _infos(column: Any, field: Any) -> Tree:
    if pa.types.is_struct(column.type):
        return {part.name: _infos(column.field(part.name), part) for part in column.type}
    if field.metadata and b"shape" in field.metadata:
        return _numpy(column).reshape(len(column), *(int(n) for n in field.metadata[b"shape"].split(b",") if n))
    return _numpy(column)


def _numpy(column: Any) -> Any:
    if pa.types.is_fixed_size_list(column.type):
        return _numpy(column.flatten()).reshape(len(column), column.type.list_size)
    return np.array(column.to_numpy(zero_copy_only=False), str if pa.types.is_string(column.type) else None)


def _shaped(values: Any, space: Space[Any]) -> Any:
    return values.reshape(len(values), *(space.shape or ()))
