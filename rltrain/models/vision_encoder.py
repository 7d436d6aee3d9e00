"""Puts images among the tokens that a vision-language model's language model reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from io import BytesIO
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.errors import InputError
from rltrain.models.attention import varied_shapes
from rltrain.models.tree import Ints, Keys
from rltrain.models.upload import upload
from rltrain.models.vision import VisionProcessor
from rltrain.types import Images, TokenIds


@dataclass(frozen=True)
class ImagePositions:
    """Where the images are among the tokens of one forward pass, however those are packed or padded."""

    images: list[bytes]
    """Each image once."""
    lengths: list[int]
    """How many rows of features each has."""
    sources: Ints
    """For each token, its row among all the images' features, or -1."""
    shifts: Ints
    """[3, tokens]: how far M-RoPE's time, row and column are from a token's index in its sequence."""
    lags: list[int]
    """For each sequence, the shift of text that follows it."""

    def part(self, own: Ints) -> "ImagePositions":
        """For those tokens, and only the images that they show."""
        sources, owners = self.sources[own], np.repeat(np.arange(len(self.images)), self.lengths)
        filled = sources >= 0
        shown = np.unique(owners[sources[filled]])
        sources[filled] = np.cumsum(np.isin(owners, shown))[sources[filled]] - 1
        images, lengths = [self.images[i] for i in shown], [self.lengths[i] for i in shown]
        return ImagePositions(images, lengths, sources, self.shifts[:, own], self.lags)


class VisionEncoder:
    """A model's vision tower, run apart from its language model so that an image is encoded once for all its uses."""

    def __init__(self, model: Any, vision: VisionProcessor) -> None:
        self.vision, self._model = vision, model
        self.language = model.base_model.text_model if vision.tiled else model.base_model.language_model
        self.always_runs = False
        """Sharded workers gather the tower's weights together, so each must run it, with or without an image."""

    def keys(self, sequences: Sequence[TokenIds], images: Sequence[Images]) -> list[Keys]:
        """Equal only where the model's input is: placeholders of different images cannot share a prefix."""
        key_of = cache(_image_key)
        keys: list[Keys] = []
        for tokens, shown in zip(sequences, images, strict=True):
            own = np.array(tokens, np.int64)
            for image, places in self._placeholders(tokens, shown):
                own[places[0]] = key_of(image)
            keys.append(own)
        return keys

    def image_positions(
        self, sequences: Sequence[TokenIds], images: Sequence[Images], places: Sequence[Ints], size: int
    ) -> ImagePositions:
        """Sequence i's tokens are at `places[i]` among `size`."""
        sources, shifts = np.full(size, -1, np.int64), np.zeros((3, size), np.int64)
        starts: dict[bytes, int] = {}
        lags, total = [], 0
        for tokens, shown, place in zip(sequences, images, places, strict=True):
            lag = 0
            for image, own in self._placeholders(tokens, shown):
                if image not in starts:
                    starts[image], total = total, total + len(own)
                count = np.arange(len(own))
                sources[place[own]] = starts[image] + count
                if not self.vision.tiled:
                    # An image takes as many positions as its longer side has tokens.
                    rows, columns = self.vision.grid(image)
                    shifts[:, place[own]] = lag + np.stack([0 * count, count // columns, count % columns]) - count
                    lag += max(rows, columns) - len(own)
                    shifts[:, place[own[-1] + 1 :]] = lag
            lags.append(lag)
        return ImagePositions(list(starts), np.diff([*starts.values(), total]).tolist(), sources, shifts, lags)

    def read(self, tokens: Tensor, positions: Tensor, image_positions: ImagePositions, **arguments: Any) -> Any:
        """The language model's output for `tokens` at `positions`, both [rows, columns]."""
        embeddings = self.language.get_input_embeddings()(tokens)
        if image_positions.images or self.always_runs:
            filled = np.flatnonzero(image_positions.sources >= 0)
            places, sources = (upload(x, tokens.device) for x in (filled, image_positions.sources[filled]))
            # Even an empty selection ties the tower into the graph, so every worker has gradients for it to reduce.
            first, *deeper = (
                x.index_select(0, sources) for x in self._features(image_positions.images or [_blank()], tokens)
            )
            embeddings = embeddings.flatten(0, 1).index_copy(0, places, first.to(embeddings.dtype)).view_as(embeddings)
            if deeper:
                mask = upload(image_positions.sources >= 0, tokens.device).view(tokens.shape)
                arguments |= {"visual_pos_masks": mask, "deepstack_visual_embeds": deeper}
        if not self.vision.tiled:
            positions = positions + upload(image_positions.shifts, tokens.device).reshape(3, *tokens.shape)
        return self.language(inputs_embeds=embeddings, position_ids=positions, **arguments)

    def _features(self, images: Sequence[bytes], like: Tensor) -> list[Tensor]:
        """[placeholders, width]: for the input, and then for each layer to which deepstack adds."""
        pixels = {name: upload(value, like.device) for name, value in self.vision.pixels(images).items()}
        with varied_shapes(like):
            output = self._model.base_model.get_image_features(**pixels, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return [level.flatten(0, -2) if isinstance(level, Tensor) else torch.cat(level) for level in levels]

    def _placeholders(self, tokens: TokenIds, images: Images) -> list[tuple[bytes, Ints]]:
        """Images that come after the end of `tokens` are left out."""
        places = np.flatnonzero(np.asarray(tokens) == self.vision.placeholder_id)
        bounds = np.cumsum([0, *map(self.vision.length, images)]).tolist()
        if len(places) not in bounds:
            raise InputError(
                f"A sequence has {len(places)} {self.vision.placeholder} tokens, and its {len(images)} image(s) fill "
                f"{bounds[-1]}. Its tokens must come from this model's processor, for these images."
            )
        return [(images[i], places[bounds[i] : bounds[i + 1]]) for i in range(bounds.index(len(places)))]


def _image_key(image: bytes) -> int:
    """Negative, unlike any token, and the same in every call, as the prefix cache needs."""
    return -1 - (int.from_bytes(sha256(image).digest()[:8]) >> 1)


@cache
def _blank() -> bytes:
    from PIL import Image

    file = BytesIO()
    Image.new("RGB", (8, 8)).save(file, "PNG")
    return file.getvalue()
