"""Turns what a data set holds for an image into an upright RGB image file. Nothing is ever fetched."""

import base64
import io
import json
import math
import os
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from rltrain.errors import describe

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
# Pillow knows more, some of which it hands to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def listed(cell: Any) -> list[Any]:
    """A cell's images, of which a blank one has none."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # A CSV cell can hold a list only as JSON.
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            return [cell]
    values = map(_unwrapped, cell if isinstance(cell, list | tuple) else [cell])
    return [value for value in values if not _is_blank(value)]


def _unwrapped(value: Any) -> Any:
    """datasets writes `{bytes, path}`, verl also `{image}`, and OpenAI's client `{url}`."""
    keys = ("bytes", "path", "image", "image_url", "url")
    if isinstance(value, dict) and any(key in value for key in keys):
        return _unwrapped(next((value[key] for key in keys if not _is_blank(value.get(key))), None))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_blank(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_address(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip()[:8].lower().startswith(("http://", "https://"))


def is_embedded(value: Any) -> bool:
    """Whether it is the image itself, rather than its name."""
    return isinstance(value, bytes | bytearray | Image.Image) or (isinstance(value, str) and value.startswith("data:"))


def is_image(value: Any) -> bool:
    """By its looks: it may yet be unreadable."""
    named = isinstance(value, str) and value.strip().lower().endswith(_SUFFIXES) and not is_address(value)
    return named or is_embedded(value)


def encode(value: Any, folder: Path | None, max_side: int | None) -> bytes:
    """`value` is an item of `listed`. A path is looked for in `folder` first. Raises ValueError with the cause."""
    content = value if isinstance(value, Image.Image) else _content(value, folder)
    try:
        if isinstance(content, Image.Image):
            return _as_png(content, max_side)
        Image.init()
        with Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            image.load()
            return content if _is_plain(image, max_side) else _as_png(image, max_side)
    except UnidentifiedImageError:
        cause = "it is no image file, such as PNG or JPEG"
    except Exception as error:  # Pillow's decoders raise many kinds.
        cause = describe(error)
    raise ValueError(f"{'' if is_embedded(value) else f'{value}: '}{cause}")


def _content(value: Any, folder: Path | None) -> bytes:
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if not isinstance(value, str):
        raise ValueError(f"expected a file's path, its bytes or a data: URL, not {value!r:.80}")
    if is_address(value):
        raise ValueError(f"{value:.80} is an address, and none is fetched. Download it, and give the file's path")
    if value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(";base64,")[2])
        except ValueError:
            raise ValueError("its data: URL is not valid base64") from None
    name = os.path.expanduser(value.strip().removeprefix("file://"))
    folders = dict.fromkeys(os.path.abspath(each) for each in (folder or ".", "."))
    for path in (os.path.join(each, name) for each in folders):
        if os.path.isfile(path):
            try:
                return Path(path).read_bytes()
            except OSError as error:
                raise ValueError(describe(error)) from None
    raise ValueError(f"there is no file {name:.200}" + f" in {' or '.join(folders)}" * (not os.path.isabs(name)))


def _is_plain(image: Image.Image, max_side: int | None) -> bool:
    """Whether every reader gets the right pixels from the file as it is."""
    return (
        image.format in ("PNG", "JPEG")
        and image.mode == "RGB"
        and not image.has_transparency_data
        and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        and (max_side is None or max(image.size) <= max_side)
    )


def upright_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it, on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Converting would clip all but the darkest greys to white.
        image = image.convert("I").point(lambda level: level / 257).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _as_png(image: Image.Image, max_side: int | None) -> bytes:
    image = upright_rgb(image)
    if max_side and (scale := max_side / max(image.size)) < 1:
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        image = image.resize(size, Image.Resampling.LANCZOS)
    image.info, file = {}, io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return file.getvalue()
