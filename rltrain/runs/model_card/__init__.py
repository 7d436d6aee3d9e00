"""The model card: a `README.md` beside exported weights that says how they were made. People publish it.

`history` finds the stages of training, `shown` chooses their settings, `public` takes out what is private, and `page`
writes the text. The stages are also stored as JSON, for the card of a later stage or of a merge.
"""

import itertools
import logging
import os
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path

from rltrain.runs import atomic
from rltrain.runs.model_card import page
from rltrain.runs.model_card.stage import Record, Stage

log = logging.getLogger(__name__)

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


def keep_users_card(folder: Path) -> None:
    """Before a run replaces that export. The copy is beside it, since it describes other weights than the new ones."""
    if has_users_card(folder):
        places = (folder.with_name(f"{folder.name}_card_{number}.md") for number in itertools.count(1))
        kept = next(place for place in places if not os.path.lexists(place))
        with atomic.staged(kept) as partial:
            shutil.copyfile(folder / CARD, partial)
        log.warning(f"The new weights get a new {folder / CARD}. The one that was there is kept as {kept}.")
