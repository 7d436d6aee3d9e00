"""A hash of rows' columns, any of which a reward or an environment may read."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from numbers import Number
from pathlib import PurePath
from typing import Any


def of_rows(rows: Iterable[Mapping[str, Any]]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(_plain(row)).encode())
    return digest.hexdigest()[:16]


def _plain(value: Any) -> Any:
    """The same in every process, which the order of a set and the address in an object's repr are not."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return sorted(([str(key), _plain(item)] for key, item in value.items()), key=lambda entry: entry[0])
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(_plain(item)) for item in value)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return str(value) if isinstance(value, Number | date | time | timedelta | PurePath) else type(value).__name__
