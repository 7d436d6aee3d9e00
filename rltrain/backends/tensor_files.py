"""Tensors that are stored in pieces, a safetensors file per shard, and are read back in any other pieces.

Shard 0 is `<stem>.safetensors`, and shard n `<stem>-n.safetensors`. A piece is a run of a tensor's rows. The metadata
`starts` maps names to first rows, as JSON, where that is not 0. A scalar is whole in every shard.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor


@dataclass(frozen=True)
class Piece:
    tensor: Tensor
    start: int = 0

    def on_host(self) -> "Piece":
        return replace(self, tensor=self.tensor.to("cpu", copy=True))


def write_pieces(folder: Path, stem: str, shard: int, pieces: dict[str, Piece]) -> None:
    starts = {name: piece.start for name, piece in pieces.items() if piece.start}
    save_file(
        {name: piece.tensor.contiguous() for name, piece in pieces.items()},
        folder / (f"{stem}-{shard}.safetensors" if shard else f"{stem}.safetensors"),
        {"starts": json.dumps(starts)} if starts else None,
    )


class PieceReader:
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
