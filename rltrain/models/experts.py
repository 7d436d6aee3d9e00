"""A layer's experts under their two kinds of name.

In memory, transformers 5 makes them the rows of `gate_up_proj` and `down_proj`. Files, and vLLM, keep them apart.
"""

import re
from typing import NamedTuple

from torch import Tensor

_PARTS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
_APART = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class ExpertSlice(NamedTuple):
    """Where one expert's tensor is in the fused one."""

    fused: str
    expert: int
    part: int
    parts: int


def slice_of(name: str) -> ExpertSlice | None:
    """None if that is not the name of one expert's tensor."""
    if not (match := _APART.fullmatch(name)):
        return None
    fused = "down_proj" if match[3] == "down" else "gate_up_proj"
    return ExpertSlice(f"{match[1]}.{fused}", int(match[2]), _PARTS[fused].index(match[3]), len(_PARTS[fused]))


def names_apart(fused: str, expert: int) -> list[str]:
    """Empty if that is not the name of a layer's experts."""
    prefix, _, kind = fused.rpartition(".")
    parts = _PARTS.get(kind, ()) if prefix.endswith(".experts") else ()
    return [f"{prefix}.{expert}.{part}_proj.weight" for part in parts]


def apart(name: str, tensor: Tensor, first_expert: int = 0) -> dict[str, Tensor]:
    """Views of each expert. Any other tensor stays as it is."""
    if not (parts := len(names_apart(name, 0))):
        return {name: tensor}
    return {
        key: part
        for expert, rows in enumerate(tensor, first_expert)
        for key, part in zip(names_apart(name, expert), rows.chunk(parts), strict=True)
    }
