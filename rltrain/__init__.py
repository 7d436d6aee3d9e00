"""Reinforcement learning. Names load on first use, so that importing this loads no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rltrain.errors import InputError, RunInterruptedError, RunStoppedError

if TYPE_CHECKING:
    from rltrain.algorithms.registry import register_advantage, register_loss
    from rltrain.config.control import ControlConfig
    from rltrain.config.schema import Config
    from rltrain.control.replay import PrioritizedReplayBuffer, ReplayBuffer
    from rltrain.launch.train import train
    from rltrain.rollout.remote_policy import LimitError, Policy
    from rltrain.session import Session
    from rltrain.tools.audit.audit import audit
    from rltrain.types import Segment, Trajectory

    __version__: str

__all__ = [
    "Config",
    "ControlConfig",
    "InputError",
    "LimitError",
    "Policy",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "RunInterruptedError",
    "RunStoppedError",
    "Segment",
    "Session",
    "Trajectory",
    "__version__",
    "audit",
    "register_advantage",
    "register_loss",
    "train",
]

_LAZY = {
    "Session": "rltrain.session",
    "Segment": "rltrain.types",
    "Trajectory": "rltrain.types",
    "train": "rltrain.launch.train",
    "audit": "rltrain.tools.audit.audit",
    "register_advantage": "rltrain.algorithms.registry",
    "register_loss": "rltrain.algorithms.registry",
    "Config": "rltrain.config.schema",
    "ControlConfig": "rltrain.config.control",
    "ReplayBuffer": "rltrain.control.replay",
    "PrioritizedReplayBuffer": "rltrain.control.replay",
    "LimitError": "rltrain.rollout.remote_policy",
    "Policy": "rltrain.rollout.remote_policy",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version("rltrain")
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
