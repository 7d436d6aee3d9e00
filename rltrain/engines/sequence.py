"""A request while the torch engine works on it, and what every way of batching does with such requests."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rltrain.engines.sampling import sample_as_requested
from rltrain.errors import RunStoppedError
from rltrain.types import Completion, Experts, Images, Request, StopReason

Detokenize = Callable[[list[int]], str]


@dataclass(eq=False)
class SequenceState:
    """A request and what has been sampled for it so far."""

    request: Request
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    experts: list[Experts] = field(default_factory=list)
    sampling_masks: list[bytes] = field(default_factory=list)
    prompt_logprobs: list[float] | None = None
    cached: int = 0
    stop_reason: StopReason | None = None
    aborted: bool = False

    def __post_init__(self) -> None:
        # A stream of its own makes a request's draws independent of what it is batched with.
        self.random = random.Random(self.request.seed)
        self.response = self.request.token_ids[len(self.request.token_ids) - self.request.begun :]

    @property
    def context(self) -> list[int]:
        return self.request.token_ids + self.token_ids

    @property
    def length(self) -> int:
        return len(self.request.token_ids) + len(self.token_ids)

    @property
    def tokens_left(self) -> int:
        return self.request.sampling.max_new_tokens - len(self.response)

    @property
    def goes_on(self) -> bool:
        return not (self.stop_reason or self.aborted)

    @property
    def first_unrecorded(self) -> int:
        """The first token of the context whose experts it does not have."""
        return self.length - 1 if self.experts else self.request.recorded

    def completion(self, version: int) -> Completion:
        sampled = [*self.token_ids], [*self.logprobs], [version] * len(self.token_ids)
        experts = np.concatenate(self.experts) if self.experts else None
        masks = [*self.sampling_masks] or None
        return Completion(*sampled, self.stop_reason, self.cached, experts, self.prompt_logprobs, masks)


Row = list[SequenceState]
"""Sequences with the same tokens and images so far, which are computed once."""


class Scheduler(Protocol):
    """Decides which sequences each forward pass is for. It owns the KV cache."""

    @property
    def sequences(self) -> list[SequenceState]:
        """Those that are running or waiting."""

    @property
    def is_idle(self) -> bool: ...

    def add(self, sequences: Sequence[SequenceState]) -> None: ...

    def step(self) -> list[SequenceState]:
        """Samples one more token for some of the sequences, and returns those that it finished."""

    def close(self) -> None:
        """Frees the cache. No step may follow."""


def into_rows(sequences: Iterable[SequenceState]) -> list[Row]:
    rows: dict[tuple[tuple[int, ...], Images], Row] = {}
    for sequence in sequences:
        rows.setdefault((tuple(sequence.context), sequence.request.images), []).append(sequence)
    return list(rows.values())


class NextTokens:
    """A token for each sequence, from its row's logits. The host does not wait for them until they are appended."""

    def __init__(self, rows: Sequence[Row], logits: Tensor) -> None:
        self._sequences = [sequence for row in rows for sequence in row]
        owners = [index for index, row in enumerate(rows) for _ in row]
        samplings = [sequence.request.sampling for sequence in self._sequences]
        draws = [sequence.random.random() for sequence in self._sequences]
        self.on_device, logprobs, self._masks = sample_as_requested(logits, owners, samplings, draws)
        self._on_host = [result.to("cpu", non_blocking=True) for result in (self.on_device, logprobs)]
        self._copied = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None

    def append(self, detokenize: Detokenize) -> list[SequenceState]:
        """Adds each to its sequence, and returns the sequences that this finished."""
        if self._copied:
            self._copied.synchronize()
        tokens, logprobs = (result.tolist() for result in self._on_host)
        if math.isnan(sum(logprobs)):
            raise RunStoppedError("The model's logits are not finite. Its weights are damaged or have diverged.")
        for pending in self._masks:
            for index, mask in pending.by_sequence().items():
                self._sequences[index].sampling_masks.append(mask)
        for sequence, token, logprob in zip(self._sequences, tokens, logprobs, strict=True):
            sequence.token_ids.append(token)
            sequence.logprobs.append(logprob)
            sequence.response.append(token)
            sequence.stop_reason = sequence.request.sampling.stop_reason(sequence.response, detokenize)
        return [sequence for sequence in self._sequences if sequence.stop_reason]


def branches(row: Row) -> list[Row]:
    """Those of its sequences that go on, by the token that they have just sampled."""
    by_token: dict[int, Row] = {}
    for sequence in row:
        if sequence.goes_on:
            by_token.setdefault(sequence.token_ids[-1], []).append(sequence)
    return list(by_token.values())
