"""The settings under which a stock image processor shows images as a run did.

A run never enlarges an image, and may limit its sides. Qwen3-VL's processor can only limit the area, and SmolVLM's
scales every image to one length or none at all. So the run's own images decide.
"""

import math
from collections import Counter
from collections.abc import Iterable
from io import BytesIO
from typing import Any

from PIL import Image

from rltrain.models.vision import VisionProcessor

IMAGE_SETTINGS = "image_processor.json"
"""In a run's folder, for the export of its checkpoints."""


def image_settings(vision: VisionProcessor, images: Iterable[bytes], max_side: int | None) -> dict[str, Any]:
    """`images` are the prompts' images, which `max_side` has scaled."""
    shown = Counter((Image.open(BytesIO(image)).size, vision.grid(image)) for image in set(images))
    processor = vision.processor.image_processor
    if vision.tiled:
        limit, tile = min(max_side or math.inf, processor.size.longest_edge), processor.max_image_size["longest_edge"]
        most = max((max(1, *grid) for _, grid in shown), default=math.ceil(limit / tile))
        fill_that = sum(count for (_, grid), count in shown.items() if max(1, *grid) == most)
        unscaled = sum(count for (size, _), count in shown.items() if max(size) < limit)
        if fill_that < unscaled or not (shown or max_side):
            return {"do_resize": False}
        return {"do_resize": True, "size": {"longest_edge": most * tile}}
    size, side = dict(vision.processor_args["size"]), processor.patch_size * processor.merge_size
    if max_side:
        scaled = any(max(sides) == max_side for sides, _ in shown)
        area = max(_area_for(sides, grid, side) for sides, grid in shown) if scaled else max_side**2
        size["longest_edge"] = min(size["longest_edge"], max(area, size["shortest_edge"]))
    return {"size": size}


def _area_for(size: tuple[int, int], grid: tuple[int, int], side: int) -> int:
    """The limit at which a larger image of this shape gets this grid. The processor rounds down to whole tokens."""
    (width, height), (rows, columns) = size, grid
    least = max(rows / height, columns / width)
    too_much = min((rows + 1) / height, (columns + 1) / width)
    return math.ceil(width * height * (side * max(least, (least + too_much) / 2)) ** 2)
