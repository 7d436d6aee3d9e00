"""Finds a data set's files, and names the one that cannot be read."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlgym.extras import how_to_install
from rlgym.offline.episode import DataError


@contextmanager
def reading(file: Path | str, kind: str) -> Iterator[None]:
    # h5py, Arrow, protobuf, pickle and the decompressors share no class of error for a damaged file.
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        cause = str(error).rstrip(".") or type(error).__name__
        if isinstance(error, KeyError) and " " not in cause:
            cause = f"it has no {cause}"
        raise DataError(f"{file} cannot be read as {kind}: {cause}.") from error


def find(path: Path, *suffixes: str) -> list[Path]:
    """The file itself, or those anywhere in a folder that have one of the suffixes."""
    if not path.is_dir():
        return [path]
    found = [file for file in path.rglob("*") if is_named(file.name, *suffixes) and not file.is_dir()]
    if not found:
        raise DataError(f"{path} holds no {' or '.join(suffixes)} file.")
    return sorted(found, key=by_number)


def is_named(name: str, *suffixes: str) -> bool:
    """macOS puts a hidden `._name` beside each file that it archives, which is not data."""
    return name.endswith(suffixes) and not name.startswith(".")


def by_number(name: Path | str) -> list[str | int]:
    """Sorts `Trial2` before `Trial10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]


def import_extra(module: str, file: Path) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DataError(f"Reading {file} needs {module}. {how_to_install('offline')}") from error
