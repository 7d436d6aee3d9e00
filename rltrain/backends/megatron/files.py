"""A Hugging Face model's safetensors files, read a tensor at a time under the names that it has in memory."""

import torch
from torch import Tensor

from rltrain.backends.tensor_files import Piece
from rltrain.errors import InputError
from rltrain.models.experts import names_apart, slice_of
from rltrain.models.files import open_weights

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class ModelFiles:
    """The tensors in a model's folder, and any that are added in memory, such as a new adapter's."""

    def __init__(self, path: str) -> None:
        self._files = open_weights(path)
        if not self._files:
            raise InputError(f"{path} has no model.safetensors. trainer.backend=megatron reads only safetensors files.")
        self._added: dict[str, Tensor] = {}
        self._renamed: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for key, file in self._files.items():
            shape = tuple(file.get_slice(key).get_shape())
            if place := slice_of(key):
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
