"""Writes that are complete or absent, whenever the process or the machine dies."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL, TRASH = ".partial", ".trash"


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write a file or a folder to, and renames it to `path` once it is on disk."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    path.parent.mkdir(parents=True, exist_ok=True)
    erase(partial)
    try:
        yield partial
        for written in [*partial.rglob("*"), partial] if partial.is_dir() else [partial]:
            _flush(written)
        if path.is_dir():
            remove(path)
        partial.replace(path)
        _flush(path.parent)
    finally:
        erase(partial)


def write_text(path: Path, text: str) -> None:
    with staged(path) as partial:
        partial.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    """Renames first, so that a half-deleted folder never has a real name."""
    trash = path.with_name(f".{path.name}{TRASH}")
    erase(trash)
    erase(path.rename(trash))


def erase(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
