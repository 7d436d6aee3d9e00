"""How weights get from a backend to an engine, without either knowing the other's kind."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Receipt:
    """What a sender sent."""

    version: int
    checksums: dict[str, int] = field(default_factory=dict)
    """By tensor name. Empty where nothing was copied."""


class WeightSender(Protocol):
    """Made by an engine, pickled if need be, and called where the backend's weights live."""

    def __call__(self, weights: Iterable[tuple[str, Tensor]], version: int) -> Receipt: ...
