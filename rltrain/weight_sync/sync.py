"""Hands each version of the policy to the engine, and probes whether the engine then samples from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from rltrain.backends.protocol import NamedTensors, Scorer
from rltrain.engines.protocol import Engine
from rltrain.errors import RunStoppedError
from rltrain.types import Completion, Metrics, Request, Sampling, StopReason, Trajectory
from rltrain.weight_sync.buckets import SyncManifest

SendWeights = Callable[[Callable[[NamedTensors], SyncManifest]], SyncManifest]
"""The policy's `Backend.send_weights`."""
PROBE_TOKENS = 72
"""The most that a probe takes, with its answer."""
_PROMPT_TOKENS = 40
"""Enough to fill blocks of a prefix cache."""
_TEXT = (
    "A ferry crossed 3 times each day, at 7, 12 and 19, and had done so for as long as anybody there could remember. "
)
_ROUNDING = 1e-4
_MOVES = 5
"""In bf16, a few tiny steps may be rounded away on one side only."""


def make_probe(
    encode: Callable[[str], list[int]],
    length: int,
    temperature: float,
    full_precision: bool,
    record_experts: bool = False,
) -> Request:
    """Of at most `length` tokens. Rounding to bf16 takes a longer answer to average out."""
    prompt = encode(_TEXT * 4)[: min(_PROMPT_TOKENS, length * 2 // 3)]
    tokens = min(length - len(prompt), 8 if full_precision else 32)
    return Request(prompt, Sampling(tokens, temperature, record_experts=record_experts), -1, seed=0)


@dataclass
class _Repeats:
    """A server's last answer to the probe, and what the trainer has made of it for as long as it has not changed."""

    answer: Completion
    scores: Tensor
    moves: int = 0


class WeightSync:
    def __init__(
        self,
        send: SendWeights | None,
        engine: Engine | None,
        probe: Request,
        adapter: bool,
        full_precision: bool = True,
    ) -> None:
        """Without `send` the weights never change, and without `engine` nothing is sampled."""
        self._send, self._engine, self._probe = send, engine, probe
        self._stale = "a stale adapter" if adapter else "stale weights"
        self._version, self._moves = 0, 1 if full_precision else _MOVES
        self._answers: Mapping[str, Completion] = {}
        self._repeats: dict[str, _Repeats] = {}

    def sync(self, version: int) -> None:
        engine, self._version = self._engine, version
        while engine and self._send:
            self._answers = engine.accept(self._send(partial(engine.sender(), version=version)), self._probe)
            if not engine.needs_weights:
                break
        for name, answer in self._answers.items():
            if set(answer.versions) != {version}:
                self._fail(
                    name, f"serves {self._stale}: the sync was dropped, and version {answer.versions[0]} answered"
                )
            if answer.cached:
                self._fail(name, f"has a stale prefix cache: it reused {answer.cached} tokens from before the update")

    def mend(self) -> None:
        """Replaces any server that was lost. Call it only while the policy is as it was last synced."""
        if self._engine and self._engine.needs_weights:
            self.sync(self._version)

    def check(self, policy: Scorer) -> Metrics:
        """Scores the probes' answers, any time before the next update: by then, a shared device is the trainer's."""
        answers, self._answers = self._answers, {}
        if not answers:
            return {}
        segments = [answer.segment(self._probe.token_ids) for answer in answers.values()]
        scores = policy.score([Trajectory([segment], None, StopReason.LENGTH, 0, 0) for segment in segments])
        gaps = []
        for (name, answer), row in zip(answers.items(), scores, strict=True):
            row = row[: len(answer.logprobs)]
            gaps.append(float((row - torch.tensor(answer.logprobs)).abs().mean()))
            seen = self._repeats.get(name)
            if seen is None or (seen.answer.token_ids, seen.answer.logprobs) != (answer.token_ids, answer.logprobs):
                self._repeats[name] = _Repeats(answer, row)
                continue
            # One step of RL can move the policy by less than any workable limit on the gap. This needs no limit.
            if (row - seen.scores).abs().mean() > _ROUNDING:
                seen.moves, seen.scores = seen.moves + 1, row
            if seen.moves >= self._moves:
                self._fail(
                    name, f"serves {self._stale}: its probe has not changed, while the trainer's score of it has"
                )
        return {"probe_gap": max(gaps)}

    def _fail(self, name: str, fault: str) -> NoReturn:
        raise RunStoppedError(f"The sampler check failed at version {self._version}. Engine {name} {fault}.")
