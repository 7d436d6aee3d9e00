"""Top-k, top-p and min-p as one value, which the settings make and a request carries."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Truncation:
    """Which tokens may be drawn. After the temperature, each filter in turn works on what those before it have kept."""

    top_k: int = 0
    """So many of the likeliest, and any that tie with the last. 0: all."""
    top_p: float = 1.0
    """The fewest of the likeliest that have this probability together."""
    min_p: float = 0.0
    """Those with at least this share of the likeliest one's probability."""

    def __bool__(self) -> bool:
        """Whether any filter is on."""
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0
