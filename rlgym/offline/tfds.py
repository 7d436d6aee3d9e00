"""Reads what TensorFlow Datasets writes, without TensorFlow: TFRecord files whose fields `features.json` describes."""

import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlgym.offline import images
from rlgym.offline.files import import_extra
from rlgym.trees import Tree


def records(path: Path) -> Iterator[Any]:
    """The fields of each `tf.train.Example`. Framed here, since the reader of tfrecord 1.14 ignores checksums."""
    tfrecord = import_extra("tfrecord", path)

    def checked(stream: io.BufferedReader, size: int) -> bytes:
        if size + 4 > path.stat().st_size - stream.tell():
            raise ValueError("it ends within a record")
        content = stream.read(size)
        if tfrecord.TFRecordWriter.masked_crc(content) != stream.read(4):
            raise ValueError("a checksum is wrong, so it is damaged or not a TFRecord file")
        return content

    with path.open("rb") as stream:
        while stream.peek(1):
            size = int.from_bytes(checked(stream, 8), "little")
            yield tfrecord.example_pb2.Example.FromString(checked(stream, size)).features.feature


def decode(feature: dict[str, Any], fields: Any, name: str = "", in_sequence: bool = False) -> Tree:
    """`feature` is a node of `features.json`. Arrays within a sequence have a first axis of its items."""
    if "featuresDict" in feature:
        parts = feature["featuresDict"].get("features", {}).items()
        return {key: decode(part, fields, f"{name}/{key}" if name else key, in_sequence) for key, part in parts}
    if "sequence" in feature and not in_sequence:
        return decode(feature["sequence"]["feature"], fields, name, True)
    if not feature.keys() & {"tensor", "image", "text", "classLabel"}:
        kind = feature.get("pythonClassName", "unknown").rpartition(".")[2]
        raise ValueError(f"{name or 'the record'} is of the kind {kind}, which this reader cannot decode there")
    if name not in fields:
        raise ValueError(f"a record lacks {name}, which features.json lists")
    stored = fields[name].WhichOneof("kind")
    values = list(getattr(fields[name], stored).value) if stored else []
    if "image" in feature:
        items = _images(feature["image"], values, name)
    elif "tensor" in feature:
        items = _tensors(feature["tensor"], values, in_sequence)
    else:
        items = _texts(values) if "text" in feature else np.array(values, np.int64)
    return items if in_sequence else items[0]


def _shape(spec: dict[str, Any]) -> list[int]:
    """A size that varies is -1."""
    return [int(size) for size in spec.get("shape", {}).get("dimensions", [])]


def _tensors(spec: dict[str, Any], values: list[Any], in_sequence: bool) -> Any:
    shape, encoding = _shape(spec), spec.get("encoding", "none")
    if encoding != "none":
        raw = map(zlib.decompress, values) if encoding == "zlib" else values
        return np.array([np.frombuffer(item, spec["dtype"]).reshape(shape) for item in raw])
    flat = _texts(values) if spec["dtype"] == "string" else np.array(values).astype(spec["dtype"])
    return flat.reshape(-1 if in_sequence else 1, *shape)


def _texts(values: list[bytes]) -> Any:
    try:
        return np.array([value.decode() for value in values], str)
    except UnicodeDecodeError:  # TensorFlow's strings may hold any bytes.
        return np.array(values, object)


def _images(spec: dict[str, Any], values: list[bytes], name: str) -> Any:
    channels, dtype = _shape(spec)[-1], spec["dtype"]
    if dtype == "float32":  # Depth, with each float's four bytes as a pixel's channels.
        return images.decode(values).view("<f4")
    if dtype != "uint8" and channels != 1:
        raise ValueError(f"{name} has {channels} channels of {dtype}, which Pillow would cut to 8 bits")
    frames = images.decode(values, {1: "L", 3: "RGB", 4: "RGBA"}.get(channels) if dtype == "uint8" else None)
    return frames.astype(dtype, copy=False).reshape(*frames.shape[:3], channels)
