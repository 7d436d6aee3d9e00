"""The probe: a fixed request that each server completes after a sync, to show which weights it samples from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rltrain.backends.protocol import Scorer
from rltrain.types import Completion, Metrics, Request, Sampling, StopReason, Trajectory
from rltrain.weight_sync.checksums import Checksums, sync_error

PROBE_TOKENS = 72
"""The most that a probe takes, with its response."""
_PROMPT_TOKENS = 40
"""Enough to fill blocks of a prefix cache."""
_TEXT = (
    "A ferry crossed 3 times each day, at 7, 12 and 19, and had done so for as long as anybody there could remember. "
)
_ROUNDING = 1e-4
_MISSED_UPDATES = 5
"""In bf16, a few tiny steps may be rounded away on one side only."""


def make_probe(
    encode: Callable[[str], list[int]],
    length: int,
    temperature: float,
    full_precision: bool,
    record_experts: bool = False,
) -> Request:
    """A probe of at most `length` tokens. Rounding to bf16 takes a longer response to average out."""
    prompt = encode(_TEXT * 4)[: min(_PROMPT_TOKENS, length * 2 // 3)]
    tokens = min(length - len(prompt), 8 if full_precision else 32)
    return Request(prompt, Sampling(tokens, temperature, record_experts=record_experts), -1, seed=0)


@dataclass
class _Repeat:
    """A completion that a server has given to every probe since some sync."""

    completion: Completion
    logprobs: Tensor
    """The trainer's, when they last moved."""
    weights: set[int]
    """A hash of the first weights that the trainer scored it with, and of each that then moved those log-probs."""


class ProbeCheck:
    """Stops a run whose servers' completions of the probe do not follow the trainer's weights."""

    def __init__(self, request: Request, adapter: bool, full_precision: bool) -> None:
        self.request = request
        self._stale = "a stale adapter" if adapter else "stale weights"
        self._most_missed = 1 if full_precision else _MISSED_UPDATES
        self._version = self._weights = 0
        self._completions: Mapping[str, Completion] = {}
        self._repeats: dict[str, _Repeat] = {}

    def record(self, version: int, checksums: Checksums, completions: Mapping[str, Completion]) -> None:
        """Takes each server's completion after a sync, and checks what needs no trainer."""
        self._version, self._weights, self._completions = version, hash(tuple(checksums.values())), completions
        for server, completion in completions.items():
            if set(completion.versions) != {version}:
                fault = f"serves {self._stale}: the sync was dropped, and version {completion.versions[0]} answered"
                raise sync_error(version, server, fault)
            if completion.cached:
                fault = f"has a stale prefix cache: it reused {completion.cached} tokens from before the update"
                raise sync_error(version, server, fault)

    def compare(self, policy: Scorer) -> Metrics:
        """Scores the recorded completions, once. `probe_gap` is the largest mean gap between the two log-probs."""
        completions, self._completions = self._completions, {}
        if not completions:
            return {}
        segments = [completion.segment(self.request.token_ids) for completion in completions.values()]
        scores = policy.score([Trajectory([segment], None, StopReason.LENGTH, 0, 0) for segment in segments])
        gaps = []
        for (server, completion), row in zip(completions.items(), scores, strict=True):
            logprobs = row[: len(completion.logprobs)]
            gaps.append(float((logprobs - torch.tensor(completion.logprobs)).abs().mean()))
            # One step of RL can move the policy by less than any workable limit on the gap. This needs no limit.
            if self._count_missed_updates(server, completion, logprobs) >= self._most_missed:
                fault = f"serves {self._stale}: its probe has not changed, while the trainer's score of it has"
                raise sync_error(self._version, server, fault)
        return {"probe_gap": max(gaps)}

    def _count_missed_updates(self, server: str, new: Completion, logprobs: Tensor) -> int:
        """How many weights have moved the trainer's log-probs while the server's stayed the same to the last bit.

        Weights that come again, as after a checkpoint is loaded, count once.
        """
        seen = self._repeats.get(server)
        if seen is None or (seen.completion.token_ids, seen.completion.logprobs) != (new.token_ids, new.logprobs):
            seen = self._repeats[server] = _Repeat(new, logprobs, {self._weights})
        elif self._weights not in seen.weights and (logprobs - seen.logprobs).abs().mean() > _ROUNDING:
            seen.logprobs = logprobs
            seen.weights.add(self._weights)
        return len(seen.weights) - 1
