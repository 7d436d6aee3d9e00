"""Vision-language models: which tokens stand for an image, and which pixels the model gets."""

import hashlib
import math
from collections.abc import Sequence
from functools import lru_cache, wraps
from importlib.util import find_spec
from io import BytesIO
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rltrain.errors import InputError, describe

if TYPE_CHECKING:
    from PIL.Image import Image

_TILED = {"qwen3_vl": False, "idefics3": True, "smolvlm": True}
"""By model type: whether an image is cut into square tiles of one size."""
# Pillow knows more, some of which it hands to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def is_vision_language(config: Any) -> bool:
    """Whether this transformers config is of a vision-language model that rltrain can give images to."""
    return config.model_type in _TILED


class VisionProcessor:
    """A vision-language model's processor, set up so that the sampler and the trainer get the same tokens and pixels.

    An image's tokens depend on its own size and on the model, and on nothing else. It is rounded to whole tiles
    (SmolVLM) or patches (Qwen3-VL), and scaled down where it is over the processor's own limit. It is never enlarged
    further. So `processor_args` is a constant, and whoever runs another copy of the processor passes it with each
    call, along with images from `open`. For vLLM, that is each request's `mm_processor_kwargs`, not the engine's, in a
    process that has made a `VisionProcessor`.
    """

    def __init__(self, path: str, config: Any, trust_remote_code: bool) -> None:
        needed = ["torchvision", *(["num2words"] if config.model_type == "smolvlm" else [])]
        if missing := [name for name in needed if not find_spec(name)]:
            raise InputError(
                f"{path} is a vision-language model, which needs {missing[0]}. "
                "Install the vision extra with `uv sync --extra vision`."
            )
        from transformers import AutoProcessor

        auto: Any = AutoProcessor
        self.processor = auto.from_pretrained(path, trust_remote_code=trust_remote_code)
        self.tiled, self._image_processor = _TILED[config.model_type], self.processor.image_processor
        self.placeholder: str = self.processor.image_token
        self.placeholder_id: int = config.image_token_id
        self.reserved_ids = frozenset({self.placeholder_id, getattr(config, "video_token_id", self.placeholder_id)})
        """The model takes these for images, so one that the policy samples must never become its input."""
        self.processor_args: dict[str, Any] = {"do_resize": False}
        if self.tiled:
            _count_unresized_tiles(type(self._image_processor))
        else:
            least = (self._image_processor.patch_size * self._image_processor.merge_size) ** 2
            self.processor_args = {
                "size": {"shortest_edge": least, "longest_edge": self._image_processor.size.longest_edge}
            }
        self._grids: dict[tuple[int, int], tuple[int, int]] = {}
        self._readable: set[int] = set()

    def expand(self, text: str, images: Sequence[bytes]) -> str:
        """`text` is from the chat template, with one placeholder per image. Each becomes all the image's tokens."""
        first, *rest = text.split(self.placeholder)
        if len(rest) != len(images):
            raise ValueError(f"it has {len(images)} image(s) for {len(rest)} {self.placeholder} placeholder(s)")
        for image in images:
            if (key := fingerprint(image)) not in self._readable:
                self.open(image)
                self._readable.add(key)
        return first + "".join(self._text(image) + after for image, after in zip(images, rest, strict=True))

    def collapse(self, token_ids: list[int], images: Sequence[bytes]) -> list[int]:
        """Undoes `expand`, for an engine that expands placeholders itself."""
        collapsed: list[int] = []
        done = 0
        for image in images:
            own = self.processor.tokenizer.encode(self._text(image), add_special_tokens=False, verbose=False)
            start = token_ids.index(self.placeholder_id, done) - own.index(self.placeholder_id)
            if token_ids[start : start + len(own)] != own:
                raise ValueError("the token ids do not hold the placeholders that the processor writes for the images")
            collapsed += [*token_ids[done:start], self.placeholder_id]
            done = start + len(own)
        return collapsed + token_ids[done:]

    def open(self, image: bytes) -> "Image":
        """The image as the processor is to get it, whether a row, a tool or an agent gave it."""
        from PIL import Image

        from rltrain.data.images import upright_rgb

        size = self._size(image)
        try:
            opened = upright_rgb(Image.open(BytesIO(image), formats=_FORMATS))
        except Exception as error:
            raise _unreadable(error) from None
        return opened.resize(size, Image.Resampling.LANCZOS)

    def grid(self, image: bytes) -> tuple[int, int]:
        """Rows and columns: of tiles, (0, 0) where one holds the whole image, or else of tokens."""
        if (size := self._size(image)) not in self._grids:
            if self.tiled:
                rows, columns = self._image_processor.get_number_of_image_patches(*size[::-1], self.processor_args)[1:]
            else:
                from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

                side = self._image_processor.patch_size * self._image_processor.merge_size
                limits = self.processor_args["size"]
                resized = smart_resize(*size[::-1], side, limits["shortest_edge"], limits["longest_edge"])
                rows, columns = (length // side for length in resized)
            self._grids[size] = rows, columns
        return self._grids[size]

    def length(self, image: bytes) -> int:
        """How many placeholders the image fills."""
        cells = math.prod(self.grid(image))
        return (cells + 1) * int(self.processor.image_seq_len) if self.tiled else cells

    def pixels(self, images: Sequence[bytes]) -> dict[str, Tensor]:
        """The arguments of the model's `get_image_features`."""
        each = [
            self._image_processor([self.open(image)], return_tensors="pt", **self.processor_args) for image in images
        ]
        return {
            name: torch.cat([one[name] for one in each], int(self.tiled))
            for name in self._image_processor.model_input_names
        }

    def _size(self, image: bytes) -> tuple[int, int]:
        width, height = _upright_size(image)
        scale = min(1, self._image_processor.size.longest_edge / max(width, height)) if self.tiled else 1
        return max(1, round(width * scale)), max(1, round(height * scale))

    def _text(self, image: bytes) -> str:
        rows, columns = self.grid(image)
        if not self.tiled:
            return self.placeholder * (rows * columns)
        edge, tile = self.processor.fake_image_token, self.placeholder * self.processor.image_seq_len
        lines = ["".join(f"{edge}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) for r in range(rows)]
        return "\n".join([*lines, *[""] * bool(lines), f"{edge}<global-img>{tile}{edge}"])


@lru_cache(maxsize=256)
def fingerprint(image: bytes) -> int:
    """The same in every process, unlike `hash`."""
    return int.from_bytes(hashlib.blake2b(image, digest_size=16).digest())


@lru_cache(maxsize=256)
def _upright_size(image: bytes) -> tuple[int, int]:
    from PIL import ExifTags, Image

    try:
        opened = Image.open(BytesIO(image), formats=_FORMATS)
        is_on_its_side = opened.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (opened.height, opened.width) if is_on_its_side else opened.size
    except Exception as error:
        raise _unreadable(error) from None


def _unreadable(error: Exception) -> ValueError:
    cause = "It is not an image file." if "cannot identify" in str(error) else describe(error)
    return ValueError(f"an image cannot be read. {cause}")


def _count_unresized_tiles(kind: Any) -> None:
    """In transformers 5.25 `get_number_of_image_patches` ignores `do_resize`, and vLLM counts tiles with it."""
    original = kind.get_number_of_image_patches
    if hasattr(original, "heeds_do_resize"):
        return

    @wraps(original)
    def count(self: Any, height: int, width: int, images_kwargs: dict[str, Any] | None = None) -> Any:
        given = images_kwargs or {}
        if given.get("do_resize") is not False or not self.do_image_splitting:
            return original(self, height, width, given)
        tile = self.max_image_size["longest_edge"]
        long, short = max(height, width), min(height, width)
        along = math.ceil(long / tile)
        # The processor's own arithmetic, so that it rounds the same way.
        across = along * tile / (long / short) if width >= height else along * tile * (short / long)
        rows, columns = (math.ceil(int(across) / tile), along)[:: 1 if width >= height else -1]
        return (rows * columns + 1, rows, columns) if along > 1 else (0, 0, 0)

    vars(count)["heeds_do_resize"] = True
    kind.get_number_of_image_patches = count
