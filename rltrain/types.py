"""The vocabulary of a run: what flows from the sampler, through the algorithm, to the backend."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import compress, pairwise

import numpy as np
from numpy.typing import NDArray

Metrics = dict[str, float | None]
"""A row of metrics.jsonl."""
Experts = NDArray[np.int16]
"""[tokens, layers that have a router, top-k]: the experts that each token went to when it was the model's input.

A token's entry is all -1 where nothing was recorded, as for the last of an answer.
"""
Images = tuple[bytes, ...]
"""Image files, such as PNG or JPEG, in the order of their placeholders among the token ids.

The ids hold every placeholder that the model's processor writes for an image.
"""


class StopReason(StrEnum):
    STOP = "stop"
    """The policy sampled an end token or a stop string."""
    LENGTH = "length"
    """The answer, or the episode's context, was cut off at the token limit."""
    TURNS = "turns"
    """The episode would have gone on past the limit on turns."""
    TIME = "time"
    """The episode ran out of time."""

    @property
    def cut_off(self) -> bool:
        return self is not StopReason.STOP


class Failure(StrEnum):
    """Why the reward gave no score of its own."""

    TIMEOUT = "timeout"
    ERROR = "error"


@dataclass(frozen=True)
class Routing:
    """What a record of experts must fit."""

    layers: int
    """Only those that have a router."""
    top_k: int
    experts: int


@dataclass
class Segment:
    """One unbroken context. Entry i of every list is about token i."""

    token_ids: list[int]
    loss_mask: list[bool]
    """Whether the policy sampled the token."""
    logprobs: list[float]
    """The sampler's log-prob; 0.0 where the policy did not sample."""
    versions: list[int]
    """How many steps had been trained when the token was sampled; -1 where the policy did not sample."""
    rewards: list[float] | None = None
    """Rewards earned at single tokens, on top of the trajectory's."""
    experts: Experts | None = None
    images: Images = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Segment) and self._values() == other._values()

    def _values(self) -> dict[str, object]:
        return {**vars(self), "experts": None if self.experts is None else self.experts.tolist()}

    @classmethod
    def from_turn(
        cls,
        prompt: list[int],
        response: list[int],
        logprobs: list[float],
        versions: list[int],
        experts: Experts | None = None,
        images: Images = (),
    ) -> "Segment":
        given = len(prompt)
        mask = [False] * given + [True] * len(response)
        return cls(prompt + response, mask, [0.0] * given + logprobs, [-1] * given + versions, None, experts, images)

    @property
    def sampled_positions(self) -> list[int]:
        return list(compress(range(len(self.loss_mask)), self.loss_mask))

    @property
    def context(self) -> list[int]:
        """The tokens that a model must read to predict every sampled one."""
        return self.token_ids[: self.sampled_positions[-1]]


@dataclass
class Trajectory:
    """One attempt at one prompt."""

    segments: list[Segment]
    reward: float | None
    """None leaves the trajectory out of its group's baseline and out of the loss."""
    stop_reason: StopReason
    group: int
    """Attempts at the same prompt in the same step share this number."""
    row: int
    """The index of the prompt's row in the data."""
    failure: Failure | None = None
    reward_parts: dict[str, float] = field(default_factory=dict)
    """Other values that the reward returned, to be logged."""

    @property
    def turns(self) -> int:
        """Unbroken runs of sampled tokens."""
        return sum(now and not before for s in self.segments for before, now in pairwise(s.loss_mask))

    @property
    def sampled_count(self) -> int:
        return sum(sum(segment.loss_mask) for segment in self.segments)

    @property
    def sampled_ids(self) -> list[int]:
        return [x for s in self.segments for x in compress(s.token_ids, s.loss_mask)]

    @property
    def sampled_logprobs(self) -> list[float]:
        return [x for s in self.segments for x in compress(s.logprobs, s.loss_mask)]

    @property
    def sampled_versions(self) -> list[int]:
        return [x for s in self.segments for x in compress(s.versions, s.loss_mask)]

    @property
    def sampled_rewards(self) -> list[float]:
        """The reward at each sampled token; the trajectory's own is earned at the last."""
        rewards = [x for s in self.segments for x in compress(s.rewards or [0.0] * len(s.token_ids), s.loss_mask)]
        rewards[-1] += self.reward or 0.0
        return rewards


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0
    """0 takes the most likely token."""
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    record_experts: bool = False
    """Only for an engine that was started for routing replay."""
    score_prompt: bool = False
    """Also return the log-probs of the prompt's own tokens, as a teacher does."""

    def stop_reason(self, answer: list[int], decode: Callable[[list[int]], str]) -> StopReason | None:
        """Whether the answer's last token ends it."""
        if answer[-1] in self.stop_ids:
            return StopReason.STOP
        for stop in self.stop_strings:
            # A token is at least a byte. One more keeps the leading space, which some tokenizers drop from the first.
            if stop in decode(answer[-len(stop.encode()) - 1 :]):
                return StopReason.STOP
        return StopReason.LENGTH if len(answer) >= self.max_new_tokens else None


@dataclass(frozen=True)
class Request:
    token_ids: list[int]
    sampling: Sampling
    group: int
    """Requests of one group share a prompt, so an engine keeps them together."""
    seed: int
    begun: int = 0
    """How many of the last `token_ids` are the answer so far, from before an interruption. The limit counts them."""
    images: Images = ()

    @property
    def recorded(self) -> int:
        """How many of `token_ids` the model read before the interruption. Their experts are on record already."""
        return len(self.token_ids) - 1 if self.begun else 0


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """What was sampled, up to and including the token that stopped it."""
    logprobs: list[float]
    """Under the distribution that was sampled from, temperature included."""
    versions: list[int]
    stop_reason: StopReason | None
    """None only from a `Server`, for an answer that `pause` interrupted."""
    cached: int = 0
    """How many of the prompt's tokens were served from the prefix cache."""
    experts: Experts | None = field(default=None, compare=False)
    """If asked for, and anything was sampled: from token `Request.recorded` of the prompt to the last but one here."""
    prompt_logprobs: list[float] | None = None
    """If asked for: entry i is about token i of the prompt, at temperature 1. The first is 0.0."""

    def followed_by(self, rest: "Completion") -> "Completion":
        """Each token keeps the experts that it had when the next one was sampled, whatever new weights make of it."""
        records = [part.experts for part in (self, rest) if part.experts is not None]
        return Completion(
            self.token_ids + rest.token_ids,
            self.logprobs + rest.logprobs,
            self.versions + rest.versions,
            rest.stop_reason,
            rest.cached,
            np.concatenate(records) if records else None,
            self.prompt_logprobs or rest.prompt_logprobs,
        )

    def segment(self, prompt: list[int], images: Images = ()) -> Segment:
        experts = None if self.experts is None else np.pad(self.experts, [(0, 1), (0, 0), (0, 0)], constant_values=-1)
        return Segment.from_turn(prompt, self.token_ids, self.logprobs, self.versions, experts, images)
