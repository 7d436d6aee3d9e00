"""A Hugging Face model's safetensors files, read a tensor at a time under the names that it has in memory."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from rltrain.backends.tensor_files import Piece
from rltrain.errors import InputError
from rltrain.models.experts import names_apart, place_of
from rltrain.models.loading import loading

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def find_file(path: str, name: str) -> Path | None:
    """In a folder or on the Hub."""
    with loading(path):
        found = cached_file(path, name, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


class ModelFiles:
    def __init__(self, path: str) -> None:
        self._files: dict[str, Any] = {}
        with loading(path):
            index = None if find_file(path, SAFE_WEIGHTS_NAME) else find_file(path, SAFE_WEIGHTS_INDEX_NAME)
            for name in set(json.loads(index.read_text())["weight_map"].values()) if index else [SAFE_WEIGHTS_NAME]:
                if not (found := find_file(path, name)):
                    raise InputError(f"{path} has no {name}. trainer.backend=megatron reads only safetensors files.")
                file = safe_open(found, "pt")
                self._files |= dict.fromkeys(file.keys(), file)
        self._added: dict[str, Tensor] = {}
        self._renamed: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for key, file in self._files.items():
            shape = tuple(file.get_slice(key).get_shape())
            if place := place_of(key):
                key, shape = place.fused, (place.expert + 1, place.parts * shape[0], shape[1])
            self.shapes[key] = max(shape, self.shapes.get(key, ()))
        self.stored = set(self.shapes)

    def tie(self) -> bool:
        """As in transformers: embedding or head may stand for both, and two that differ are not tied after all."""
        if EMBEDDING not in self.stored and HEAD in self.stored:
            self._renamed[EMBEDDING], self.shapes[EMBEDDING] = HEAD, self.shapes[HEAD]
            self.stored.add(EMBEDDING)
            return True
        return not {EMBEDDING, HEAD} <= self.stored or torch.equal(self.rows(EMBEDDING), self.rows(HEAD))

    def add(self, tensors: dict[str, Tensor]) -> None:
        """Those that a run puts on top of the model."""
        self._added |= tensors
        self.shapes |= {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def read(self, name: str, into: Piece) -> None:
        added = self._added.get(name)
        into.tensor.copy_(self.rows(name, into.start, into.start + len(into.tensor)) if added is None else added)

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        if (name := self._renamed.get(name, name)) in self._files:
            tensor: Tensor = self._files[name].get_tensor(name)
            return tensor[start:stop] if tensor.ndim else tensor
        experts = range(self.shapes[name][0])[start:stop]
        if missing := [key for expert in experts for key in names_apart(name, expert) if key not in self._files]:
            raise InputError(f"The model's files lack {missing[0]}.")
        return torch.stack([torch.cat([self.rows(key) for key in names_apart(name, expert)]) for expert in experts])
