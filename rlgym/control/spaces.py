"""Arrays in the shape of Gymnasium's spaces."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlgym.control.checks import cast
from rlgym.trees import Tree, map_leaves, named_leaves

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def leaf_spaces(space: Space[Any]) -> Tree:
    """The tree of the spaces that stand for one array each."""
    if isinstance(space, spaces.Dict):
        return {key: leaf_spaces(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(leaf_spaces(part) for part in space)
    if not isinstance(space, _ARRAYS):
        raise ValueError(
            f"A {type(space).__module__}.{type(space).__name__} cannot be batched. "
            "Use Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
        )
    return space


def caster(space: Space[Any], checks: bool = True) -> Callable[[Tree], Tree]:
    """Copies a value into new arrays of the space's types: many environments give float64 for float32."""
    casts = _casts(space, checks)
    return lambda value: map_leaves(lambda convert, part: convert(part), casts, value)


def stacker(space: Space[Any], checks: bool = True) -> Callable[[Sequence[Tree]], Tree]:
    """The same for several values, along a new first axis."""
    casts = _casts(space, checks)
    if callable(casts):
        return casts  # type: ignore[no-any-return]
    return lambda values: map_leaves(lambda convert, *parts: convert(parts), casts, *values)


def _casts(space: Space[Any], checks: bool) -> Tree:
    leaves = leaf_spaces(space)
    names = (name for name, _ in named_leaves(leaves, "observation"))
    return map_leaves(
        lambda leaf: partial(cast, next(names), leaf) if checks else partial(np.array, dtype=leaf.dtype), leaves
    )


def box_like(example: Any) -> spaces.Box:
    """Of its shape: an image's if it holds bytes, and else one of unbounded floats."""
    if example.dtype == np.uint8:
        return spaces.Box(0, 255, example.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, example.shape, np.float32)


def blank(space: Space[Any]) -> Tree:
    """The value nearest to zero, which stands in for the observation of an agent that is not there."""

    def nearest(leaf: Any) -> Any:
        zeros = np.zeros(leaf.shape, leaf.dtype)
        return zeros.clip(leaf.low, leaf.high) if isinstance(leaf, spaces.Box) else zeros + getattr(leaf, "start", 0)

    return map_leaves(nearest, leaf_spaces(space))
