"""When rewards count as equal. It loads no torch, so that filters and metrics can agree with the advantages."""

from collections.abc import Collection

_ROUNDING = 1e-12


def is_tie(rewards: Collection[float]) -> bool:
    """Whether they differ by no more than sums of doubles round, as 0.1 + 0.2 and 0.3 do."""
    low, high = min(rewards, default=0.0), max(rewards, default=0.0)
    return high - low <= _ROUNDING * max(1.0, -low, high)
