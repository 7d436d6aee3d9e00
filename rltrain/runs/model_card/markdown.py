"""Markdown in which a user's text stays text. It only ever appears as code, where no link, image or tag is read."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rltrain.errors import printable


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def as_json(value: Any) -> str:
    return one_line(json.dumps(value, ensure_ascii=False))


def code(value: Any) -> str:
    """It may stand in a table's cell, which a bar would end even here."""
    text = one_line(str(value)).replace("|", "\N{BROKEN BAR}")
    ticks = _more_ticks_than(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text or not text else f"`{text}`"


def block(lines: Iterable[str], language: str) -> str:
    fence = _more_ticks_than(text := "\n".join(lines), 3)
    return f"{fence}{language}\n{text}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def listed(items: Sequence[str]) -> str:
    return " and ".join([", ".join(items[:-1]), items[-1]] if items[1:] else items)


def _more_ticks_than(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
