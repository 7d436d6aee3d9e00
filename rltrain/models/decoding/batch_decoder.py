"""Decoders for a model without packed attention. Their rows can fork and end from one token to the next."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.models.network import Network
from rltrain.models.tree import Ints
from rltrain.models.vision_encoder import ImagePositions
from rltrain.types import Images


class Decoder(Protocol):
    """A batch of sequences that grow by one token at a time, with their KV cache."""

    def start(self, prompts: Sequence[list[int]], images: Sequence[Images] = ()) -> Tensor:
        """Makes a row of each prompt. Returns the next token's logits, [rows, vocabulary].

        `images` has an entry for each prompt, or none.
        """

    def advance(self, parents: list[int], tokens: list[int]) -> Tensor:
        """Row i becomes the old row `parents[i]` followed by `tokens[i]`."""


class BatchDecoder(Decoder, Protocol):
    """A decoder that no row can join once it has started."""

    def places(self) -> Sequence[Ints]:
        """For each row, which of all the tokens that the model read in the last call were that row's, in order."""


class CachedDecoder:
    """Decodes with the model's own attention and KV cache, on a batch padded on the left."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._accepted = inspect.signature(network.model.forward).parameters
        self._cache: dict[str, Any] = {}

    def start(self, prompts: Sequence[list[int]], images: Sequence[Images] = ()) -> Tensor:
        self._mask = self._network.padded([[1] * len(prompt) for prompt in prompts]).flip(1)
        self._width: int = self._mask.shape[1]
        image_positions = self._network.image_positions(prompts, images, self.places(), self._mask.numel())
        self._lags = self._network.tensor(image_positions.lags if image_positions else [0] * len(prompts))
        return self._forward(self._network.padded([prompt[::-1] for prompt in prompts]).flip(1), image_positions)

    def advance(self, parents: list[int], tokens: list[int]) -> Tensor:
        if parents != list(range(len(self._mask))):
            order = self._network.tensor(parents)
            self._mask, self._lags = self._mask[order], self._lags[order]
            for cache in self._cache.values():
                cache.reorder_cache(order)
        self._mask = nn.functional.pad(self._mask, (0, 1), value=1)
        return self._forward(self._network.tensor(tokens)[:, None])

    def places(self) -> Sequence[Ints]:
        read = self._mask[:, -self._width :].cpu().numpy()
        return [row * self._width + np.flatnonzero(real) for row, real in enumerate(read)]

    def _forward(self, tokens: Tensor, image_positions: ImagePositions | None = None) -> Tensor:
        self._width, model = tokens.shape[1], self._network.model
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        if image_positions:
            output = self._network.read(tokens, positions, image_positions, attention_mask=self._mask, use_cache=True)
        else:
            optional = {"position_ids": positions + self._lags[:, None], "logits_to_keep": 1}
            optional = {name: value for name, value in optional.items() if name in self._accepted}
            output = model(input_ids=tokens, attention_mask=self._mask, use_cache=True, **optional, **self._cache)
        # The cache's name differs between models and between releases of transformers.
        name = next(name for name in ("cache", "past_key_values", "cache_params") if name in output.keys())  # noqa: SIM118
        self._cache = {name: output[name]}
        last: Tensor = output.last_hidden_state[:, -1] if image_positions else output.logits[:, -1]
        return self._network.logits(last) if image_positions else last


class UncachedDecoder:
    """The last resort, for a model whose cache cannot be padded or reordered: reads every row anew for each token."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def start(self, prompts: Sequence[list[int]], images: Sequence[Images] = ()) -> Tensor:
        self._rows, self._images = list(prompts), list(images) or [()] * len(prompts)
        return self._forward()

    def advance(self, parents: list[int], tokens: list[int]) -> Tensor:
        self._rows = [[*self._rows[parent], token] for parent, token in zip(parents, tokens, strict=True)]
        self._images = [self._images[parent] for parent in parents]
        return self._forward()

    def places(self) -> Sequence[Ints]:
        ends = np.cumsum([len(row) for row in self._rows])
        return np.split(np.arange(ends[-1]), ends[:-1])

    def _forward(self) -> Tensor:
        return torch.stack([self._logits(row, images) for row, images in zip(self._rows, self._images, strict=True)])

    def _logits(self, row: list[int], images: Images) -> Tensor:
        network, tokens = self._network, self._network.tensor([row])
        if images:
            image_positions = network.image_positions([row], [images], [np.arange(len(row))], len(row))
            hidden = network.read(tokens, None, image_positions, use_cache=False).last_hidden_state
            logits = network.logits(hidden[:, -1:])
        else:
            logits = network.model(input_ids=tokens, use_cache=False).logits
        return logits[0, -1].clone()
