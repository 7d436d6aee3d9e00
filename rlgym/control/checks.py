"""Compares what an environment returns with the spaces that it declares."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlgym.control.env import MASK, ContractError
from rlgym.trees import Tree

_FIX = "Declare the space that it returns, or convert what it returns."


def check_parts(space: Space[Any], value: Tree, batch: tuple[int, ...] = (), name: str = "observation") -> None:
    """The keys and shapes. A wrong shape would otherwise surface deep inside a network, or be broadcast."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            try:
                own = value[key]
            except (LookupError, TypeError):
                raise ContractError(f"The {name} does not have the parts of its space, {space!s:.200}.") from None
            check_parts(part, own, batch, f"{name}.{key}")
    elif (shape := tuple(np.shape(value))) != (expected := (*batch, *(space.shape or ()))):
        raise ContractError(f"The {name} has shape {shape}, but its space has {expected}.")


def check_declared(space: Space[Any], value: Tree, name: str = "observation") -> None:
    """No network would see a part that the space leaves out, and no policy would follow such a mask."""
    if isinstance(space, spaces.Dict) and isinstance(value, Mapping):
        for key, part in value.items():
            if key in space.spaces:
                check_declared(space[key], part, f"{name}.{key}")
            elif not isinstance(part, str):
                raise ContractError(f"The {name} has {key!r}, which its space lacks. Declare it, or move it to info.")


def holds_whole_numbers(leaf: Space[Any]) -> bool:
    return leaf.dtype is not None and leaf.dtype.kind in "biu"


def is_binary(leaf: Space[Any]) -> bool:
    is_box = isinstance(leaf, spaces.Box) and holds_whole_numbers(leaf)
    return isinstance(leaf, spaces.MultiBinary) or bool(is_box and (leaf.low >= 0).all() and (leaf.high <= 1).all())  # type: ignore[attr-defined]


def cast(name: str, leaf: Space[Any], values: Any) -> Any:
    """A new array of the space's type. Floats may lose precision, but a whole number must stay what it is."""
    if not holds_whole_numbers(leaf):
        return np.array(values, leaf.dtype)
    values = np.array(values)
    if values.dtype == leaf.dtype:
        return values
    with np.errstate(invalid="ignore"):
        converted = values.astype(leaf.dtype)
    if (changed := converted != values).any():
        raise ContractError(f"The {name} holds {values[changed][0]!s}, but its space is of type {leaf.dtype}. {_FIX}")
    return converted


def choices_of(name: str, leaf: Any) -> tuple[Any, Any] | None:
    """The first and the last value of a choice or a flag. None for an amount, which may overstep its bounds."""
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return leaf.start, leaf.start + (leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec) - 1
    return (0, 1) if is_binary(leaf) or MASK in name.split(".") else None


def check_choices(name: str, leaf: Space[Any], values: Any) -> None:
    """`values` may have more axes in front."""
    if (bounds := choices_of(name, leaf)) is None:
        return
    values = np.asarray(values)
    outside = (values < bounds[0]) | (values > bounds[1])
    if values.dtype.kind == "f":
        outside |= values != values.round()
    if outside.any():
        expected = "a mask holds only 0 and 1" if MASK in name.split(".") else f"its space is {leaf!s:.100}"
        raise ContractError(f"The {name} holds {values[outside][0]!s}, but {expected}. {_FIX}")
