"""Advantages and losses: pure functions of tensors, each under its name in a registry.

Per-token tensors are [trajectories, tokens]. `mask` is true at the tokens that the policy sampled; whatever the other
entries hold has no effect.

The built-in functions use only a tensor's methods and never import torch, so that settings are checked against their
signatures in a moment.
"""

from rltrain.algorithms import advantages, losses  # noqa: F401 (They register their functions.)
from rltrain.algorithms.registry import ADVANTAGES, LOSSES

ADVANTAGES.seal()
LOSSES.seal()
