"""Opens a text file that a person saved, a config or data."""

import logging
from pathlib import Path
from typing import TextIO

log = logging.getLogger(__name__)

_EXAMINED_BYTES = 2**22
# Unicode, and the code pages of Windows. Among all that chardet knows, a short file often fits an obscure one best.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))),
    *("gb18030", "big5hkscs"),
)


def open_text(path: Path) -> TextIO:
    import chardet

    with path.open("rb") as file:
        head = file.read(_EXAMINED_BYTES + 1)
    found = chardet.detect(head, max_bytes=_EXAMINED_BYTES, include_encodings=_ENCODINGS, compat_names=False)
    encoding = "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])
    if not encoding.startswith("utf"):
        log.warning(f"{path.name} is not UTF-8, and is read as {encoding}. That is a guess: save it as UTF-8.")
    return path.open(encoding=encoding)
