"""Tensors that are stored in pieces, a safetensors file per shard, and are read back in any other pieces.

Shard 0 is `<stem>.safetensors`, and shard n `<stem>-n.safetensors`. A piece is a run of a tensor's rows. The metadata
`starts` maps names to first rows, as JSON, where that is not 0. A scalar is whole in every shard.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rltrain.errors import InputError
from rltrain.models.architecture import TOWERS, named_for_multimodal
from rltrain.models.nf4.weights import without_codes

_FROZEN = "frozen.crc32"


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a tensor, from row `start` on."""

    tensor: Tensor
    start: int = 0

    def on_host(self) -> "Piece":
        return replace(self, tensor=self.tensor.to("cpu", copy=True))


class PieceReader:
    """Reads any rows of the tensors in all shards of one stem."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._stored: dict[str, list[tuple[int, int, Any]]] = defaultdict(list)
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Of the whole tensors."""
        for path in [folder / f"{stem}.safetensors", *folder.glob(f"{stem}-*.safetensors")]:
            file = safe_open(path, "pt")
            starts = json.loads((file.metadata() or {}).get("starts", "{}"))
            for name in file.keys():  # noqa: SIM118
                shape, start = file.get_slice(name).get_shape(), starts.get(name, 0)
                stop = start + shape[0] if shape else 0
                self._stored[name].append((start, stop, file))
                self.shapes[name] = max(self.shapes.get(name, ()), (stop, *shape[1:]) if shape else ())

    def read(self, name: str, into: Piece) -> None:
        if not self.shapes[name]:
            into.tensor.copy_(self._stored[name][0][2].get_tensor(name))
            return
        for start, stop, file in self._stored[name]:
            first, last = max(start, into.start), min(stop, into.start + len(into.tensor))
            if first < last:
                into.tensor[first - into.start : last - into.start] = file.get_slice(name)[first - start : last - start]


def frozen_checksum(tensors: Iterable[Tensor]) -> int:
    """Of a sample of each tensor that a checkpoint leaves out. Checksums add up, and the dtype does not matter."""
    # One expert stands for its layer's.
    parts = (tensor[0] if tensor.ndim == 3 else tensor for tensor in without_codes(tensors))
    samples = (part.detach().flatten()[:: part.numel() // 4096 + 1] for part in parts)
    return sum(zlib.crc32(sample.bfloat16().float().cpu().numpy().tobytes()) for sample in samples)


def write_shard(shard: int, frozen: int, files: Mapping[str, dict[str, Piece]], folder: Path) -> None:
    """`files` are a worker's pieces of a model's checkpoint, by stem."""
    folder.mkdir(parents=True, exist_ok=True)
    for stem, pieces in files.items():
        tensors = {name: piece.tensor.contiguous() for name, piece in pieces.items()}
        starts = {name: piece.start for name, piece in pieces.items() if piece.start}
        path = folder / (f"{stem}-{shard}.safetensors" if shard else f"{stem}.safetensors")
        save_file(tensors, path, {"starts": json.dumps(starts)} if starts else None)
    if shard == 0:
        (folder / _FROZEN).write_text(f"{frozen % 2**32:08x}")


def open_shards(folder: Path, shapes: Mapping[str, tuple[int, ...]], frozen: int) -> tuple[PieceReader, PieceReader]:
    """The weights and the optimizer's state, if they are those of a model that trains these tensors."""
    weights, state = PieceReader(folder, "weights"), PieceReader(folder, "optimizer")
    # Earlier releases gave adapters to towers that text never reaches, where they stayed at zero.
    untrained = weights.shapes.keys() - shapes.keys() if named_for_multimodal(shapes) else ()
    idle = {name for name in untrained if ".lora_" in name and TOWERS.match(name)}
    for reader in (weights, state):
        reader.shapes = {key: shape for key, shape in reader.shapes.items() if key.partition("/")[0] not in idle}
    if differing := weights.shapes.items() ^ shapes.items():
        raise InputError(
            f"{folder} comes from another model, or LoRA, freeze or train_mtp setting: "
            f"they differ at {min(differing)[0]}."
        )
    if (folder / _FROZEN).read_text() != f"{frozen % 2**32:08x}":
        raise InputError(
            f"{folder} was trained on top of other frozen weights than the {folder.name} now loads. "
            "Check model.path and model.quantization."
        )
    return weights, state
