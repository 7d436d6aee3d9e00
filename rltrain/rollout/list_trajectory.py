"""A trajectory as a user's filter gets it: with Python lists in place of arrays.

Filters are written for lists. On an array, `+`, `==`, `in` and `if` would mean something else, and some silently.
"""

from dataclasses import replace
from typing import Any

from rltrain.types import Segment, Trajectory


def _as_list(name: str) -> Any:
    return property(lambda self: getattr(self._with_arrays(), name).tolist())


class ListSegment(Segment):
    """A `Segment` with lists in place of its arrays."""

    sampled_positions = _as_list("sampled_positions")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in ("token_ids", "loss_mask", "logprobs", "versions", "rewards", "sampling_masks"):
            if (values := getattr(self, name)) is not None:
                vars(self)[name] = values.tolist()

    def _with_arrays(self) -> Segment:
        return Segment(**vars(self))


class ListTrajectory(Trajectory):
    """A `Trajectory` of `ListSegment`s, whose properties are lists too."""

    sampled_ids = _as_list("sampled_ids")
    sampled_logprobs = _as_list("sampled_logprobs")
    sampled_versions = _as_list("sampled_versions")
    sampled_rewards = _as_list("sampled_rewards")

    @property
    def turns(self) -> int:
        return self._with_arrays().turns

    def _with_arrays(self) -> Trajectory:
        return replace(Trajectory(**vars(self)), segments=[Segment(**vars(segment)) for segment in self.segments])


def with_lists(trajectory: Trajectory) -> Trajectory:
    segments = [ListSegment(**vars(segment)) for segment in trajectory.segments]
    return ListTrajectory(**{**vars(trajectory), "segments": segments})
