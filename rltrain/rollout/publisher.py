"""Hands each version of the policy to the engine, and probes whether the engine then samples from it."""

from collections.abc import Callable, Mapping
from typing import NoReturn

import torch

from rltrain.backends.protocol import Scorer
from rltrain.engines.protocol import Completion, Engine, Request, Sampling
from rltrain.errors import RunStoppedError
from rltrain.models.transfer import Receipt, WeightSender
from rltrain.trajectory import Metrics, Segment, StopReason, Trajectory

PROBE_TOKENS = 48
"""With its answer. The prompt is long enough to fill blocks of a prefix cache."""
_ANSWER_TOKENS = 8
_TEXT = (
    "A ferry crossed 3 times each day, at 7, 12 and 19, and had done so for as long as anybody there could remember. "
)
_ROUNDING = 1e-4


def make_probe(encode: Callable[[str], list[int]], length: int, temperature: float) -> Request:
    prompt = encode(_TEXT * 4)[: max(1, length - _ANSWER_TOKENS)]
    return Request(prompt, Sampling(min(_ANSWER_TOKENS, length - 1), temperature), group=-1, seed=0)


class Publisher:
    def __init__(
        self, send: Callable[[WeightSender, int], Receipt] | None, engine: Engine | None, probe: Request, adapter: bool
    ) -> None:
        """Without `send` the weights never change, and without `engine` nothing is sampled."""
        self._send, self._engine, self._probe = send, engine, probe
        self._stale = "a stale adapter" if adapter else "stale weights"
        self._version = 0
        self._answers: Mapping[str, Completion] = {}
        self._unchanged: dict[str, tuple[Completion, float]] = {}
        """Each server's last answer, and its gap when it first gave that answer."""

    def publish(self, version: int) -> None:
        engine, self._version = self._engine, version
        while engine and self._send:
            self._answers = engine.accept(self._send(engine.sender(), version), self._probe)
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
        """Replaces any server that was lost. Call it only while the policy is as it was last published."""
        if self._engine and self._engine.needs_weights:
            self.publish(self._version)

    def check(self, policy: Scorer) -> Metrics:
        """Scores the probes' answers, any time before the next update: by then, a shared device is the trainer's."""
        answers, self._answers = self._answers, {}
        if not answers:
            return {}
        segments = [
            Segment.from_turn(self._probe.token_ids, a.token_ids, a.logprobs, a.versions) for a in answers.values()
        ]
        scores = policy.score([Trajectory([segment], None, StopReason.LENGTH, 0, 0) for segment in segments])
        gaps = []
        for (name, answer), row in zip(answers.items(), scores, strict=True):
            gaps.append(gap := float((row[: len(answer.logprobs)] - torch.tensor(answer.logprobs)).abs().mean()))
            earlier, first_gap = self._unchanged.get(name, (None, 0.0))
            if earlier is None or (earlier.token_ids, earlier.logprobs) != (answer.token_ids, answer.logprobs):
                self._unchanged[name] = answer, gap
            elif gap > max(10 * first_gap, _ROUNDING):
                # One step of RL can move the policy by less than any workable limit on the gap. This needs no limit.
                self._fail(
                    name, f"serves {self._stale}: its probe has not changed, while the trainer's moved {gap:.2g}"
                )
        return {"probe_gap": max(gaps)}

    def _fail(self, name: str, fault: str) -> NoReturn:
        raise RunStoppedError(f"The sampler check failed at version {self._version}. Engine {name} {fault}.")
