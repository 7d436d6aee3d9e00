"""The model card: a `README.md` beside exported weights that says how they were made. People publish it.

`history` finds the stages of training, `shown` chooses their settings, `public` takes out what is private, and `page`
writes the text. The stages are also stored as JSON, for the card of a later stage or of a merge.
"""

import zlib
from collections.abc import Sequence
from pathlib import Path

from rltrain.runs.model_card import page
from rltrain.runs.model_card.stage import Record, Stage

CARD = "README.md"


def write_card(folder: Path, stages: Sequence[Stage], auto_class: str | None = None) -> None:
    """Into an export. `auto_class` is the class of transformers that loads a language model, or its base."""
    text = page.render(folder, stages, auto_class).encode(errors="backslashreplace")
    (folder / CARD).write_bytes(text)
    Record(stages=list(stages), card_crc32=zlib.crc32(text)).write(folder)


def has_users_card(folder: Path) -> bool:
    """Whether it holds a card that somebody else wrote, or has edited."""
    if not (folder / CARD).exists():
        return False
    record = Record.read(folder)
    return not record or record.card_crc32 != zlib.crc32((folder / CARD).read_bytes())
