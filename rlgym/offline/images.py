"""Decodes the images in an episode."""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError


def decode(files: Iterable[Any], mode: str | None = None) -> NDArray[Any]:
    """From the bytes of each, to one array. `mode` is Pillow's, such as `RGB`."""
    frames = []
    for encoded in files:
        try:
            # Pillow would otherwise try every format that it knows, and it hands EPS to Ghostscript to run.
            image = Image.open(io.BytesIO(encoded), formats=("JPEG", "PNG"))
        except UnidentifiedImageError:
            raise ValueError("an image is neither JPEG nor PNG") from None
        frames.append(np.asarray(image.convert(mode) if mode else image))
    return np.array(frames)
