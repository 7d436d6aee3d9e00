"""Hands the work of `NormalizeObservation` to the policy, which has one set of statistics for all copies."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import vector, wrappers
from gymnasium.wrappers import vector as vector_wrappers

_CLIP = 10.0
"""In deviations, as a policy clips."""
_NORMALIZERS = wrappers.NormalizeObservation, vector_wrappers.NormalizeObservation
_TRANSFORMS = wrappers.TransformObservation, vector_wrappers.TransformObservation
_KEEP_VALUES = (
    gymnasium.RewardWrapper,
    gymnasium.ActionWrapper,
    vector.VectorRewardWrapper,
    vector.VectorActionWrapper,
    wrappers.DelayObservation,
    wrappers.FlattenObservation,
    wrappers.FrameStackObservation,
    wrappers.NormalizeReward,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.ReshapeObservation,
    wrappers.TimeAwareObservation,
    wrappers.TimeLimit,
    vector_wrappers.FlattenObservation,
    vector_wrappers.NormalizeReward,
    vector_wrappers.RecordEpisodeStatistics,
    vector_wrappers.ReshapeObservation,
)
"""They at most rearrange an observation, so normalising after them comes to the same."""


def keeps_values(stack: Sequence[Any]) -> bool:
    return all(isinstance(layer, _KEEP_VALUES) for layer in stack)


def hand_over(stack: Sequence[Any]) -> bool:
    """Lets a `NormalizeObservation` pass observations as they are. Returns whether the policy must now do its work.

    `stack` has the outermost layer first. One whose statistics are frozen stays, and so does one whose result another
    wrapper computes with: its statistics are then a wrapper's state like any other.
    """
    place = next((i for i, layer in enumerate(stack) if type(layer) in _NORMALIZERS), None)
    if place is None or not stack[place].update_running_mean:
        return False
    normalizer, others = stack[place], [layer for layer in stack[:place] if not keeps_values([layer])]
    if not all(map(_only_clips, others)):
        return False
    statistics = normalizer.obs_rms
    statistics.mean, statistics.var = np.zeros_like(statistics.mean), np.ones_like(statistics.var)
    normalizer.update_running_mean, normalizer.epsilon = False, 0.0
    for layer in others:
        layer.func = _unchanged
    return True


def _only_clips(layer: Any) -> bool:
    """Whether it is the clip that customarily follows."""
    if type(layer) not in _TRANSFORMS or not (shape := layer.env.observation_space.shape):
        return False
    probes = [np.full(shape, value, np.float32) for value in (-1e3, -_CLIP, -0.5, 3.0, _CLIP, 1e3)]
    return all(np.array_equal(layer.func(probe.copy()), probe.clip(-_CLIP, _CLIP)) for probe in probes)


def _unchanged(observation: Any) -> Any:
    return observation
