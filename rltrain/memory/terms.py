"""The lines that an estimate is made of, and what it is an estimate of."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """The longest sequence that a run expects."""

    prompt: int
    length: int
    """With its response. In an episode of several turns, all that follows the prompt counts as that."""
    certain: int = 0
    """A length that the settings allow for sure, where `length` is a guess. Only that is ground for a refusal."""
    longest_request: int = 0
    """The cache must hold this many tokens, however unlikely such a request is."""
    has_images: bool = False
    accumulates: bool = False
    """Whether gradients may add up over several calls, as in a session."""
    segments: int = 1
    """The most sequences in one trajectory, which no plan splits. A preference pair has two."""
    tree_tokens: int = 0
    """The most tokens of such a trajectory, with what its sequences share counted once."""

    @property
    def response(self) -> int:
        return self.length - self.prompt


@dataclass(frozen=True)
class MemoryTerm:
    """One line of an estimate: what takes the memory, how much, and the arithmetic in words."""

    name: str
    bytes: float
    how: str
    exact: bool = False
    """Whether it follows from the parameters' count. The others depend on the model's code and on what is sampled."""


def dequantized(values: int, width: int) -> list[MemoryTerm]:
    """The weights that are in use, of a base in NF4. No term for any other."""
    return [MemoryTerm("dequantised", values * width, f"{amount(values)} at once x {width} bytes")] * bool(values)


def total(terms: Iterable[MemoryTerm], rough: float = 1.0) -> float:
    """`rough` multiplies the terms that are not exact."""
    return sum(term.bytes * (1 if term.exact else rough) for term in terms)


def amount(number: float) -> str:
    unit, suffix = next((pair for pair in [(1e9, " B"), (1e6, " M"), (1e3, " k")] if number >= pair[0]), (1, ""))
    return f"{number / unit:.3g}{suffix}"


def gib(size: float) -> str:
    return f"{size / 2**30:.1f}"
