"""The vocabulary of a run: what flows from the sampler, through the algorithm, to the backend."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rltrain.sampling_masks import SamplingMasks, allows, token_ids
from rltrain.truncation import Truncation

Metrics = dict[str, float | None]
"""A row of metrics.jsonl."""
TokenIds = Sequence[int] | NDArray[np.int32]
Experts = NDArray[np.int16]
"""[tokens, layers that have a router, top-k]: the experts that each token went to when it was the model's input.

A token's entry is all -1 where nothing was recorded, as for the last of a response.
"""
Images = tuple[bytes, ...]
"""Image files, such as PNG or JPEG, in the order of their placeholders among the token ids.

The ids hold every placeholder that the model's processor writes for an image.
"""
_DTYPES = {"token_ids": "int32", "loss_mask": "bool", "logprobs": "float32", "versions": "int32", "rewards": "float64"}
_DTYPES |= {"sampling_masks": "object"}
"""Of a segment's arrays."""


def is_list_like(given: Any) -> bool:
    """Iterating a dict or a DataFrame would give its keys, and a set has no order."""
    is_keyed = isinstance(given, Mapping | Set) or hasattr(given, "columns")
    return isinstance(given, Iterable) and not is_keyed and getattr(given, "ndim", None) != 0


class StopReason(StrEnum):
    """Why a response or an episode ended."""

    STOP = "stop"
    """The policy sampled an end token or a stop string."""
    LENGTH = "length"
    """The response, or the episode's context, was cut off at the token limit."""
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
    """The shape of a mixture of experts' routing, which a record of experts must fit."""

    layers: int
    """Only those that have a router."""
    top_k: int
    experts: int


@dataclass(init=False, eq=False)
class Segment:
    """One unbroken context of an episode, as arrays in which entry i is about token i. It may be built from lists."""

    token_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    """Whether the policy sampled the token."""
    logprobs: NDArray[np.float32]
    """The sampler's log-prob; 0.0 where the policy did not sample."""
    versions: NDArray[np.int32]
    """How many steps had been trained when the token was sampled; -1 where the policy did not sample."""
    rewards: NDArray[np.float64] | None
    """Rewards earned at single tokens, on top of the trajectory's."""
    experts: Experts | None
    images: Images
    sampling_masks: SamplingMasks | None
    """The tokens that the sampler could have drawn, over which the policy is scored. None, also as an entry: all."""

    def __init__(
        self,
        token_ids: ArrayLike,
        loss_mask: ArrayLike,
        logprobs: ArrayLike,
        versions: ArrayLike,
        rewards: ArrayLike | None = None,
        experts: Experts | None = None,
        images: Images = (),
        sampling_masks: Sequence[bytes | None] | SamplingMasks | None = None,
    ) -> None:
        self.experts, self.images = experts, images
        arrays = token_ids, loss_mask, logprobs, versions, rewards, sampling_masks
        for name, given in zip(_DTYPES, arrays, strict=True):
            setattr(self, name, given)
            if (values := getattr(self, name)) is not None and values.shape != (self.token_ids.size,):
                raise ValueError(
                    f"A segment's {name} should have one entry for each of its {self.token_ids.size} tokens, "
                    f"not the shape {list(values.shape)}."
                )

    def __setattr__(self, name: str, value: Any) -> None:
        """What is assigned later is converted too: a mask of integers would index the tokens, not select them."""
        if name in _DTYPES and value is not None:
            given, value = value, np.asarray(value, _DTYPES[name])
            if name == "loss_mask" and value is not given and not np.array_equal(value, given):
                raise ValueError("A segment's loss_mask holds only 0 and 1. Put weights into the advantages.")
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Segment):
            return NotImplemented
        arrays = [name for name in vars(self) if name != "images"]
        return self.images == other.images and all(np.array_equal(vars(self)[n], vars(other)[n]) for n in arrays)

    @classmethod
    def from_turn(
        cls,
        prompt: TokenIds,
        response: TokenIds,
        logprobs: ArrayLike,
        versions: ArrayLike,
        experts: Experts | None = None,
        images: Images = (),
        sampling_masks: Sequence[bytes | None] | None = None,
    ) -> "Segment":
        """A prompt and its sampled response. `logprobs`, `versions` and `sampling_masks` are the response's."""
        given = len(prompt)
        return cls(
            np.concatenate([np.asarray(prompt, np.int32), np.asarray(response, np.int32)]),
            np.arange(given + len(response)) >= given,
            np.concatenate([np.zeros(given, np.float32), np.asarray(logprobs, np.float32)]),
            np.concatenate([np.full(given, -1, np.int32), np.asarray(versions, np.int32)]),
            experts=experts,
            images=images,
            sampling_masks=None if sampling_masks is None else [*[None] * given, *sampling_masks],
        )

    def allowed_ids(self, position: int) -> NDArray[np.int32] | None:
        """The tokens that the sampler could have drawn at that position. None: all."""
        mask = None if self.sampling_masks is None else self.sampling_masks[position]
        return None if mask is None else token_ids(mask)

    def first_disallowed(self) -> int | None:
        """The position of the first sampled token that its own mask rules out, which would have no probability."""
        if self.sampling_masks is None:
            return None
        at = self.sampled_positions
        allowed = list(map(allows, self.sampling_masks[at], self.token_ids[at].tolist()))
        return None if all(allowed) else int(at[allowed.index(False)])

    @property
    def sampled_positions(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.loss_mask)

    @property
    def context_length(self) -> int:
        """How many tokens a model must read to predict every sampled one."""
        return len(self.loss_mask) - 1 - int(np.argmax(self.loss_mask[::-1]))

    @property
    def context(self) -> NDArray[np.int32]:
        return self.token_ids[: self.context_length]


def sampled_masks(segments: Sequence[Segment]) -> SamplingMasks | None:
    """An entry for every sampled token, across the segments. None if none of them has masks."""
    if all(segment.sampling_masks is None for segment in segments):
        return None
    return np.concatenate([masks_or_blanks(segment)[segment.loss_mask] for segment in segments])


def masks_or_blanks(segment: Segment) -> SamplingMasks:
    return np.full(len(segment.token_ids), None) if segment.sampling_masks is None else segment.sampling_masks


@dataclass
class Trajectory:
    """One attempt at one prompt. Each `sampled_` array has an entry for every sampled token, across the segments."""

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
    response: str = field(default="", compare=False)
    """The text of the last response, or what a rollout function returned in its place. Rollout files do not hold it."""
    temperature: float | None = None
    """What `Session.sample` drew it at."""
    session_id: str | None = field(default=None, compare=False)
    """Of the session that sampled it. Its versions say nothing about another session's weights."""

    @property
    def turns(self) -> int:
        """Unbroken runs of sampled tokens."""
        return sum(int(np.count_nonzero(s.loss_mask[1:] & ~s.loss_mask[:-1])) for s in self.segments)

    @property
    def sampled_count(self) -> int:
        return sum(int(np.count_nonzero(segment.loss_mask)) for segment in self.segments)

    @property
    def sampled_ids(self) -> NDArray[np.int32]:
        return np.concatenate([segment.token_ids[segment.loss_mask] for segment in self.segments])

    @property
    def sampled_logprobs(self) -> NDArray[np.float32]:
        return np.concatenate([segment.logprobs[segment.loss_mask] for segment in self.segments])

    @property
    def sampled_versions(self) -> NDArray[np.int32]:
        return np.concatenate([segment.versions[segment.loss_mask] for segment in self.segments])

    @property
    def sampled_rewards(self) -> NDArray[np.float64]:
        """The trajectory's own reward is earned at the last token."""
        rewards = np.concatenate(
            [
                np.zeros(np.count_nonzero(s.loss_mask)) if s.rewards is None else s.rewards[s.loss_mask]
                for s in self.segments
            ]
        )
        rewards[-1] += self.reward or 0.0
        return rewards


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters of a request."""

    max_new_tokens: int
    temperature: float = 1.0
    """0 takes the most likely token."""
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    record_experts: bool = False
    """Only for an engine that was started for routing replay."""
    score_prompt: bool = False
    """Also return the log-probs of the prompt's own tokens, as a teacher does."""
    truncation: Truncation = field(default_factory=Truncation)
    """No effect at temperature 0."""
    record_masks: bool = False
    """Where it truncates, also return each token's sampling mask. vLLM must have been started for that."""

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and bool(self.truncation)

    def stop_reason(self, response: list[int], decode: Callable[[list[int]], str]) -> StopReason | None:
        """Whether the response's last token ends it."""
        if response[-1] in self.stop_ids:
            return StopReason.STOP
        for stop in self.stop_strings:
            # A token is at least a byte. One more keeps the leading space, which some tokenizers drop from the first.
            if stop in decode(response[-len(stop.encode()) - 1 :]):
                return StopReason.STOP
        return StopReason.LENGTH if len(response) >= self.max_new_tokens else None


@dataclass(frozen=True)
class Request:
    """One prompt for an engine to continue."""

    token_ids: list[int]
    sampling: Sampling
    group: int
    """Requests of one group share a prompt, so an engine keeps them together."""
    seed: int
    begun: int = 0
    """How many of the last `token_ids` are the response so far, from before an interruption. The limit counts them."""
    images: Images = ()

    @property
    def recorded(self) -> int:
        """How many of `token_ids` the model read before the interruption. Their experts are on record already."""
        return len(self.token_ids) - 1 if self.begun else 0


@dataclass(frozen=True)
class Completion:
    """What an engine sampled for a `Request`."""

    token_ids: list[int]
    """What was sampled, up to and including the token that stopped it."""
    logprobs: list[float]
    """Under the distribution that was sampled from, temperature and truncation included."""
    versions: list[int]
    stop_reason: StopReason | None
    """None only from a `Server`, for a response that `pause` interrupted."""
    cached: int = 0
    """How many of the prompt's tokens were served from the prefix cache."""
    experts: Experts | None = field(default=None, compare=False)
    """If asked for, and anything was sampled: from token `Request.recorded` of the prompt to the last but one here."""
    prompt_logprobs: list[float] | None = None
    """If asked for: entry i is about token i of the prompt, at temperature 1. The first is 0.0."""
    sampling_masks: list[bytes] | None = None
    """If asked for, and anything was sampled."""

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
            [*(self.sampling_masks or ()), *(rest.sampling_masks or ())] or None,
        )

    def segment(self, prompt: list[int], images: Images = ()) -> Segment:
        experts = None if self.experts is None else np.pad(self.experts, [(0, 1), (0, 0), (0, 0)], constant_values=-1)
        sampled = self.token_ids, self.logprobs, self.versions
        return Segment.from_turn(prompt, *sampled, experts, images, self.sampling_masks)
