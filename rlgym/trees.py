"""Nested dicts and tuples of arrays, as composite observations and actions are."""

from collections.abc import Callable, Iterator
from typing import Any

Tree = Any
"""An array, or a dict or tuple of trees."""


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """`others` have at least the branches of `tree`."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, value, *[other[key] for other in others]) for key, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple([map_leaves(function, value, *[other[i] for other in others]) for i, value in enumerate(tree)])
    return function(tree, *others)


def named_leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """With dotted names, such as `arm.0`. A bare array's name is empty."""
    if not isinstance(tree, dict | tuple):
        yield prefix, tree
        return
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from named_leaves(value, f"{prefix}.{key}" if prefix else str(key))


def row(tree: Tree, i: int) -> Tree:
    return map_leaves(lambda leaf: leaf[i], tree)
