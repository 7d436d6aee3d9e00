"""Environments: what a policy acts in. Importing this package loads no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlgym.building import make
from rlgym.registry import register, score
from rlgym.text.env import OutageError, Task, TextEnv, ToolError
from rlgym.text.tools.calls import CallFormat, ToolCall

if TYPE_CHECKING:
    from rlgym.control.env import BatchedEnv, Step
    from rlgym.offline.episode import DataError, Episode
    from rlgym.offline.registry import read_episodes, read_spaces

__all__ = [
    "BatchedEnv",
    "CallFormat",
    "DataError",
    "Episode",
    "OutageError",
    "Step",
    "Task",
    "TextEnv",
    "ToolCall",
    "ToolError",
    "make",
    "read_episodes",
    "read_spaces",
    "register",
    "score",
]

# These load NumPy, which a reward worker need not wait for.
_LAZY = {
    "BatchedEnv": "rlgym.control.env",
    "Step": "rlgym.control.env",
    "DataError": "rlgym.offline.episode",
    "Episode": "rlgym.offline.episode",
    "read_episodes": "rlgym.offline.registry",
    "read_spaces": "rlgym.offline.registry",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'rlgym' has no attribute '{name}'")
