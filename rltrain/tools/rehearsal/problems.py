"""Generated problems that stand in for the public data sets that `examples/` names."""

import io
import json
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet
from PIL import Image, ImageDraw


def write_word_problems(folder: Path) -> str:
    """In GSM8K's layout, as `train.jsonl` and `test.jsonl`."""
    folder.mkdir(parents=True, exist_ok=True)
    draw = random.Random(0)
    for split, count in [("train", 512), ("test", 64)]:
        lines = []
        for _ in range(count):
            boxes, each, sold = draw.randint(3, 40), draw.randint(4, 30), draw.randint(1, 11)
            things, left = draw.choice(["pears", "candles", "postcards", "screws"]), boxes * each - sold
            question = f"A shop has {boxes} boxes of {each} {things}, and sells {sold}. How many {things} are left?"
            lines.append(json.dumps({"question": question, "answer": f"{boxes} * {each} - {sold}\n#### {left}"}))
        (folder / f"{split}.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return str(folder)


def write_triangles(folder: Path) -> str:
    """In Geometry3K's layout, as `train.parquet` and `test.parquet`. The images differ in size, as its do."""
    folder.mkdir(parents=True, exist_ok=True)
    draw = random.Random(0)
    for split, count in [("train", 128), ("test", 16)]:
        rows = [_triangle(draw.randint(30, 70), draw.randint(30, 70), draw.randint(64, 160)) for _ in range(count)]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{split}.parquet")
    return str(folder)


def _triangle(left: int, right: int, base: int) -> dict[str, Any]:
    """From the angles at its base, in degrees."""
    runs, margin = [1 / math.tan(math.radians(angle)) for angle in (left, right)], 16
    height = base / sum(runs)
    corners = [(margin, margin + height), (margin + base, margin + height), (margin + height * runs[0], margin)]
    image, file = Image.new("RGB", (base + 2 * margin, round(height) + 2 * margin), "white"), io.BytesIO()
    pen = ImageDraw.Draw(image)
    pen.polygon(corners, outline="black", width=2)
    for (x, y), label, down in zip(corners, (str(left), str(right), "x"), (2, 2, -14), strict=True):
        pen.text((x - 5, y + down), label, fill="black")
    image.save(file, "PNG")
    images = [{"bytes": file.getvalue(), "path": None}]
    return {"images": images, "problem": "<image>Find x, in degrees.", "answer": str(180 - left - right)}


class PublicData(NamedTuple):
    """A data set on the Hub, and how to write made-up rows in its layout."""

    hub_name: str
    subset: str | None
    write_stand_in: Callable[[Path], str]


DATA = {
    "gsm8k": PublicData("openai/gsm8k", "main", write_word_problems),
    "geo3k": PublicData("hiyouga/geometry3k", None, write_triangles),
}
"""By the names that `rltrain prepare` has for them."""
