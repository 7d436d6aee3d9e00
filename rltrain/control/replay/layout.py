"""The keys, types and shapes of a buffer's rows, which its first batch fixes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from rlgym.trees import Tree, map_leaves, named_leaves
from rltrain.control.replay.errors import ReplayError

Description = Any
"""`("dict", ((key, part), ...))`, `("tuple", (part, ...))` or `("tensor", dtype, shape)`. Saves hold it as JSON."""


class Field(NamedTuple):
    """The type and shape of one of a row's tensors."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    """Of one row."""


def describe(batch: Tree, name: str = "batch") -> Description:
    """All constants, even under `torch.compile`."""
    if isinstance(batch, dict):
        if not all(isinstance(key, (str, int)) for key in batch):
            raise ReplayError(f"The keys of {name} must be strings or integers.")
        return "dict", tuple([(key, describe(part, f"{name}.{key}")) for key, part in batch.items()])
    if isinstance(batch, tuple):
        return "tuple", tuple([describe(part, f"{name}.{i}") for i, part in enumerate(batch)])
    if not isinstance(batch, Tensor):
        raise ReplayError(f"{name} is of type {type(batch).__name__}. Use tensors, in dicts and tuples.")
    if batch.dim() == 0:
        raise ReplayError(f"{name} is a single number. Give it a first axis of rows.")
    return "tensor", str(batch.dtype).removeprefix("torch."), tuple([guard_scalar(size) for size in batch.shape[1:]])


def count_rows(batch: Tree) -> int:
    leaves = list(named_leaves(batch, "batch"))
    if not leaves:
        raise ReplayError("The batch holds no tensor.")
    first, rows = leaves[0][0], leaves[0][1].shape[0]
    for name, leaf in leaves:
        if leaf.shape[0] != rows:
            raise ReplayError(f"{name} has {leaf.shape[0]} rows, but {first} has {rows}. They must be equal.")
    return int(rows)


class Layout:
    """The structure of a buffer's rows."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self.fields: list[Field] = []
        self.numbers = self._number(description)
        """A row's tree, with each leaf's place in `fields`."""

    def _number(self, description: Description) -> Tree:
        match description:
            case "dict", parts:
                return {key: self._number(part) for key, part in parts}
            case "tuple", parts:
                return tuple(map(self._number, parts))
            case "tensor", name, shape if isinstance(dtype := vars(torch).get(name), torch.dtype):
                self.fields.append(Field(dtype, tuple(shape)))
                return len(self.fields) - 1
        raise ValueError(f"{description} describes no row")

    def flatten(self, batch: Tree) -> list[Tensor]:
        """The leaves in the order of `fields`. Raises unless the batch fits."""
        leaves: list[Tensor] = []
        if collect(self.numbers, batch, leaves) and all(isinstance(leaf, Tensor) and leaf.dim() for leaf in leaves):
            rows = leaves[0].shape[0]
            pairs = zip(leaves, self.fields, strict=True)
            if all(leaf.dtype == dtype and leaf.shape == (rows, *shape) for leaf, (dtype, shape) in pairs):
                return leaves
        given = Layout(describe(batch))
        count_rows(batch)
        raise ReplayError(f"The batch does not fit the buffer: {self.difference(given)}.")

    def difference(self, given: "Layout") -> str | None:
        ours, theirs = self._named(), given._named()
        for name in ours | theirs:
            if name not in theirs:
                return f"{name} is missing"
            if name not in ours:
                return f"{name} is not in the buffer's rows"
            if ours[name] != theirs[name]:
                return f"{name} has rows of {theirs[name]}, and the buffer's are {ours[name]}"
        if map_leaves(lambda _: 0, self.numbers) != map_leaves(lambda _: 0, given.numbers):
            return "its dicts and tuples are nested in another way"
        return None

    def _named(self) -> dict[str, str]:
        fields = [f"{str(dtype).removeprefix('torch.')} {list(shape)}" for dtype, shape in self.fields]
        return {name or "the tensor": fields[number] for name, number in named_leaves(self.numbers)}


def collect(numbers: Tree, tree: Tree, leaves: list[Any]) -> bool:
    """Whether `tree` has the branches of `numbers`. Appends what it has in the leaves' places."""
    if type(numbers) is int:
        leaves.append(tree)
        return True
    if type(numbers) is tuple:
        fits = isinstance(tree, tuple) and len(tree) == len(numbers)
        return fits and all(collect(part, tree[i], leaves) for i, part in enumerate(numbers))
    if not isinstance(tree, dict) or len(tree) != len(numbers):
        return False
    for key, part in numbers.items():
        if type(part) is int:
            leaves.append(tree.get(key))
        elif not collect(part, tree.get(key), leaves):
            return False
    return True
