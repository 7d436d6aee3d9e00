"""Finds a row's values by their columns' names, which may differ in case, and in which dots reach into an object."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from rltrain.data.columns import spelling
from rltrain.data.source import DataRow
from rltrain.errors import InputError

ABSENT = object()


def column_names(row: DataRow) -> str:
    return ", ".join(f'"{name!s:.60}"' for name in list(row.values)[:30])


def lookup(values: Any, key: str) -> Any:
    if key in values:
        return values[key]
    for part in key.split("."):
        values = values.get(part, ABSENT) if isinstance(values, dict) else ABSENT
    return values


def present(row: DataRow, setting: str, names: Sequence[str]) -> list[str]:
    """Those of these columns that the row has, as it spells them."""
    found, columns = [], tuple(row.values)
    for name in names:
        spelt = alike(name, columns)
        key = spelt[0] if len(spelt) == 1 else name
        if lookup(row.values, key) is not ABSENT:
            found.append(key)
        elif len(spelt) > 1 and not found:
            raise InputError(f'{row.place}: both "{spelt[0]}" and "{spelt[1]}" could be meant. Set {setting} to one.')
    return found


@lru_cache(maxsize=1024)  # Most rows have the same columns.
def alike(name: str, columns: tuple[str, ...]) -> list[str]:
    return [column for column in columns if spelling(name, [column])]


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is ABSENT or value is None or (isinstance(value, float) and math.isnan(value))


def is_filled(row: DataRow, key: str) -> bool:
    return not is_blank(lookup(row.values, key))


def replaced(values: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    if key in values:
        return {**values, key: value}
    first, _, rest = key.partition(".")
    return {**values, first: replaced(values[first], rest, value)}
