"""An episode's token ids as turns of text."""

import re
from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from rltrain.redaction import redact
from rltrain.types import Trajectory

Turn = dict[str, str]
"""`role` and `text`, with its special tokens.

The role is `prompt`, `policy`, `environment` (a tool's result or a reply) or `rewritten` (a new context).
"""
Decode = Callable[[list[int]], str]

MAX_CHARACTERS = 24_000
"""Of a shortened episode, shared among its turns."""
_MAX_TURNS = 120
_REPEATED_TAG = re.compile(r"(<[^<>]{1,40}>)\1{3,}")
"""Such as the placeholders of an image."""


def of(trajectory: Trajectory, decode: Decode) -> list[Turn]:
    return split([(segment.token_ids, segment.loss_mask) for segment in trajectory.segments], decode)


def split(segments: Iterable[tuple[ArrayLike, ArrayLike]], decode: Decode) -> list[Turn]:
    """From each segment's token ids and loss mask. A turn is an unbroken run of sampled or of given tokens."""
    turns: list[Turn] = []
    for token_ids, loss_mask in segments:
        ids, mask = np.asarray(token_ids), np.asarray(loss_mask, bool)
        changes = np.flatnonzero(mask[1:] != mask[:-1]) + 1
        given_role = "rewritten" if turns else "prompt"
        for start, end in pairwise([0, *changes, len(mask)] if len(mask) else []):
            sampled, text = mask[start], redact(decode(ids[start:end].tolist()))  # A tool's error may repeat its key.
            if not sampled:
                text = _REPEATED_TAG.sub(lambda run: f"{run[1]} x {run[0].count(run[1])} ", text)
            turns.append({"role": "policy" if sampled else given_role, "text": text})
            given_role = "environment"
    return turns


def shortened(turns: list[Turn]) -> list[Turn]:
    """Leaves out the middle of what is too long, and says so in its place."""
    if len(turns) > _MAX_TURNS + 1:
        gap = {"role": "gap", "text": f"{len(turns) - _MAX_TURNS:,} turns left out"}
        turns = [*turns[: _MAX_TURNS // 2], gap, *turns[-_MAX_TURNS // 2 :]]
    limit, left = MAX_CHARACTERS, MAX_CHARACTERS
    for place, length in enumerate(sorted(len(turn["text"]) for turn in turns)):  # Long turns share what is left.
        if length > (limit := left // (len(turns) - place)):
            break
        left -= length
    return [turn | {"text": clip(turn["text"], limit)} for turn in turns]


def clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters left out ...]\n{text[-half:]}"


def is_clipped(text: str) -> bool:
    return " characters left out ...]\n" in text
