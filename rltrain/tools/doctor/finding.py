"""What a check reports."""

from typing import Literal, NamedTuple

REINSTALL = "`uv sync` in a checkout restores the tested versions."


class Finding(NamedTuple):
    """One line of the doctor's report."""

    level: Literal["ok", "absent", "warning", "problem"]
    """A problem breaks every run, or every use of something installed. A warning breaks or slows some runs."""
    text: str
    fix: str = ""
    topic: str = ""
    """Empty: that of its check."""
