"""Dotted keys, such as `optim.lr`, for nested settings."""

from collections.abc import Iterator, Mapping
from typing import Any


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`a: {b: 1}` and `a.b: 1` give the same."""
    for key, value in values.items():
        yield from leaves(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    return dict(leaves(values, prefix))


def within(key: str, *sections: str) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)
