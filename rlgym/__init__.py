"""Environments: what a policy acts in. Importing this package loads no torch."""

from rlgym.registry import make, register, score
from rlgym.text.env import Task, TextEnv

__all__ = ["Task", "TextEnv", "make", "register", "score"]
