"""Checks the trajectories and numbers that a user's own loop gives a session, and makes a batch of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.algorithms.batch import Batch, Targets, padded
from rltrain.errors import InputError
from rltrain.types import Segment, Trajectory, is_list_like


@dataclass(frozen=True)
class ModelLimits:
    """The tokens that a model can read: which ids, and how many."""

    vocabulary: int
    context_length: int | None


def check_trajectories(
    given: Any, limits: ModelLimits, temperature: float | None = None, name: str = "trajectories"
) -> list[Trajectory]:
    """To train on them, also give the `temperature` that the policy is scored at."""
    if not is_list_like(given):
        raise InputError(f"{name} should be a list, not a {type(given).__name__}.")
    trajectories = list(given)
    for index, trajectory in enumerate(trajectories):
        if not isinstance(trajectory, Trajectory):
            hint = " Flatten the groups: [t for group in groups for t in group]." * isinstance(trajectory, list)
            raise InputError(f"{name}[{index}] is a {type(trajectory).__name__}, not a Trajectory.{hint}")
        faults = [_fault(segment, limits) for segment in trajectory.segments] or ["has no segment"]
        if fault := next(filter(None, faults), None):
            raise InputError(f"{name}[{index}] {fault}.")
        if temperature is not None and trajectory.temperature not in (None, temperature):
            raise InputError(
                f"{name}[{index}] was sampled at temperature {trajectory.temperature:g}, and the policy trains "
                f"at rollout.temperature={temperature:g}. Sample what you train on at that temperature."
            )
    return trajectories


def _fault(segment: Segment, limits: ModelLimits) -> str | None:
    ids, mask = segment.token_ids, segment.loss_mask
    if not len(ids) == len(mask) == len(segment.logprobs) == len(segment.versions):
        return "has a segment whose token_ids, loss_mask, logprobs and versions differ in length"
    if segment.sampling_masks is not None and segment.sampling_masks.shape != ids.shape:
        return "has a segment whose sampling_masks and token_ids differ in length. Give a token that you add None"
    if not mask.any() or mask[0]:
        return "has a segment whose loss_mask does not begin with a given token, or has no sampled one"
    if ids.min() < 0 or ids.max() >= limits.vocabulary:
        return f"has token ids outside the model's {limits.vocabulary}"
    if limits.context_length and len(ids) > limits.context_length:
        return f"has {len(ids)} tokens, and the model reads {limits.context_length}"
    if (place := segment.first_disallowed()) is not None:
        return f"has a token that could not be drawn at {place}. If you wrote it, set sampling_masks[{place}] to None"
    return None


def as_given(trajectory: Trajectory) -> Trajectory:
    """Its tokens, masks and images, without anything that a sampler recorded."""

    def bare(segment: Segment) -> Segment:
        ids = segment.token_ids
        return Segment(ids, segment.loss_mask, np.zeros(len(ids)), np.full(len(ids), -1), images=segment.images)

    return replace(trajectory, segments=list(map(bare, trajectory.segments)), temperature=None)


def batch_of(trajectories: list[Trajectory], advantages: Any) -> Batch:
    """Without `advantages`, they are 0. A token that was written by hand, or given, has no sampler's log-prob."""
    given = per_token("advantages", [0.0] * len(trajectories) if advantages is None else advantages, trajectories)
    counts = torch.tensor([trajectory.sampled_count for trajectory in trajectories])
    mask = torch.arange(given.shape[1]) < counts[:, None]
    sampled = padded([trajectory.sampled_logprobs for trajectory in trajectories])
    sampled[(sampled == 0) & (padded([trajectory.sampled_versions for trajectory in trajectories]) < 0)] = torch.nan
    return Batch(trajectories, Targets(mask, sampled, given))


def per_token(name: str, values: Any, trajectories: Sequence[Trajectory]) -> Tensor:
    """[trajectories, sampled tokens], from a number for each trajectory, each sampled token, or each token."""
    if not is_list_like(values):
        raise InputError(f"{name} should be a list with an entry for each trajectory, not {values!r:.40}.")
    rows = [np.asarray(row.detach().cpu().double() if isinstance(row, Tensor) else row) for row in values]
    if len(rows) != len(trajectories):
        raise InputError(f"{name} has {len(rows)} entries for {len(trajectories)} trajectories.")
    counts = [trajectory.sampled_count for trajectory in trajectories]
    masks = [np.concatenate([segment.loss_mask for segment in trajectory.segments]) for trajectory in trajectories]
    if all(row.shape in ((), mask.shape) for row, mask in zip(rows, masks, strict=True)):
        rows = [row[mask] if row.ndim else row for row, mask in zip(rows, masks, strict=True)]
    result = np.zeros((len(rows), max(counts, default=0)), np.float32)
    for index, (numbers, count) in enumerate(zip(rows, counts, strict=True)):
        if numbers.dtype.kind not in "biuf" or numbers.shape not in ((), (count,)):
            found = f"{numbers.size} numbers" if numbers.dtype.kind in "biuf" else f"{numbers.tolist()!r:.40}"
            raise InputError(f"{name}[{index}] should be a number, or one for each of {count} sampled tokens: {found}.")
        if not (np.abs(numbers.astype(float)) <= np.finfo(np.float32).max).all():
            raise InputError(f"{name}[{index}] is not finite. Does it divide by a deviation of 0?")
        result[index, :count] = numbers
    return torch.from_numpy(result)
