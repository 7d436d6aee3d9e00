"""Scores responses that are written beforehand, by running them through the run's own episodes. Loads no model."""

import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from rlgym.text.env import Message
from rlgym.text.tools.calls import QWEN, ToolCall
from rltrain.config.schema import Config
from rltrain.config.schema.evaluation import EvalSetConfig
from rltrain.config.schema.reward import LENGTH_PENALTY
from rltrain.data.order import derive_seed
from rltrain.data.prompts import Prompt, TokenizedPrompt
from rltrain.models.chat import Chat, Rendered
from rltrain.rewards.call import RunProgress
from rltrain.rewards.outcome import RewardOutcome
from rltrain.rewards.scoring import Rewards
from rltrain.rollout.agent import Agent
from rltrain.rollout.context import TurnInput
from rltrain.rollout.episodes import EpisodeRunner, FinishedEpisode
from rltrain.rollout.event_loop import gather, run_all
from rltrain.rollout.policy import DraftReply, EpisodePolicy, Limits, message_of
from rltrain.rollout.remote_policy import Reply
from rltrain.types import Completion, Failure, Sampling, Segment, StopReason, Trajectory

_UNUSED: Any = None
"""In place of an engine and a chat template, which only a policy that samples calls."""
_PIECE = re.compile(r" ?[^\W\d]{1,12}|\d{1,3}|\s+|.")
_MOST_TIMEOUTS, _MOST_FORMAT_TIMEOUTS, _MOST_GROUPS = 2, 8, 16
FORMAT = "format"
"""The kind of a probe that serves to find a format, and is not judged."""


class Probe(NamedTuple):
    """A response to try."""

    kind: str
    text: str
    variant: str = ""
    """What sets it apart from a row's other probes of its kind, such as its format."""
    cut_off: bool = False
    """Whether it runs into the limit on tokens."""


@dataclass(frozen=True)
class Scored:
    """A response, with what the run would make of it."""

    probe: Probe
    reward: float | None
    """As it is trained on, so after a failure it follows `reward.on_error`."""
    outcome: RewardOutcome

    @classmethod
    def of_sample(cls, trajectory: Trajectory) -> "Scored":
        probe = Probe("sample", trajectory.response, cut_off=trajectory.stop_reason.cut_off)
        return cls(probe, trajectory.reward, RewardOutcome(parts=trajectory.reward_parts, failure=trajectory.failure))

    @property
    def earned(self) -> float | None:
        """What the reward itself gave, before the length penalty."""
        if self.reward is None or self.outcome.failure:
            return None
        return self.reward - self.outcome.parts.get(LENGTH_PENALTY, 0.0)


class Tokenizer:
    """The model's tokens for a text or, without its `Chat`, a guess at them."""

    def __init__(self, chat: Chat | None) -> None:
        self._chat, self.is_real = chat, chat is not None
        self.end = min(chat.stop_ids, default=0) if chat else 0
        opening = chat.opening() if chat else ""
        self.opening = opening if re.fullmatch(r"<[\w:]+>\s*", opening) else ""
        """The tag by which the template begins the policy's reasoning."""
        self.encode = lru_cache(256)(self._encode)

    def _encode(self, text: str) -> list[int]:
        if self._chat:
            return list(self._chat.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        return [zlib.crc32(piece.encode(errors="replace")) % 2**15 for piece in _PIECE.findall(text)]

    def parse(self, text: str) -> tuple[str, list[ToolCall]]:
        return (self._chat.calls if self._chat else QWEN).parse(text)


class _ScriptedPolicy(EpisodePolicy):
    """Gives the same response at every turn. The reward gets its very text, whatever the tokenizer can spell."""

    def __init__(self, probe: Probe, tokenizer: Tokenizer, sampling: Sampling, limits: Limits) -> None:
        super().__init__(_UNUSED, _UNUSED, sampling, limits, group=0, seed=0)
        self._probe, self._tokenizer = probe, tokenizer

    def again(self) -> EpisodePolicy:
        return _ScriptedPolicy(self._probe, self._tokenizer, self._sampling, self._limits)

    async def sample(
        self, messages: Sequence[Message], tools: Sequence[dict[str, Any]], max_tokens: int | None, stop: Sequence[str]
    ) -> DraftReply:
        self.require_turns(1)
        number, tokenizer = self._requests, self._tokenizer
        self._requests, self._turns = number + 1, self._turns + 1
        written = self._probe.text.removeprefix(tokenizer.opening).removeprefix(tokenizer.opening.strip())
        stops = (*self._sampling.stop_strings, *([stop] if isinstance(stop, str) else stop))
        end = min((written.index(one) + len(one) for one in stops if one in written), default=None)
        text, ids = tokenizer.opening + written[:end], tokenizer.encode(written[:end])
        if self._probe.cut_off and end is None:
            ids, reason = ids[: self._sampling.max_new_tokens], StopReason.LENGTH
        else:
            ids, reason = [*ids, tokenizer.end], StopReason.STOP
        content, found = text, list[ToolCall]()
        if tools:
            content, found = await self.parse(text) if self.parse else tokenizer.parse(text)
        reply = Reply(text, *message_of(text, content, found, number), reason, 0, len(ids))
        turn = TurnInput(Rendered("", ()), [], None, len(messages))
        return DraftReply(
            reply, list(map(dict, messages)), turn, Completion(ids, [0.0] * len(ids), [0] * len(ids), reason)
        )

    def accept(self, draft: DraftReply) -> Reply:
        self.context.segments.append(draft.completion.segment([]))
        self.last, self.transcript = draft.reply, [*draft.messages, dict(draft.reply.message)]
        return draft.reply


@dataclass(frozen=True)
class _ScriptedRunner(EpisodeRunner):
    tokenizer: Tokenizer = _UNUSED
    probe: Probe = _UNUSED

    def score(
        self, groups: Sequence[tuple[Prompt, Sequence[Probe]]], sampling: Sampling, seed: int
    ) -> list[list[Scored]]:
        async def run_group(group: int, row: Prompt, probes: Sequence[Probe]) -> list[FinishedEpisode]:
            prompt = TokenizedPrompt(group, row.task, np.zeros(0, np.int32), row.messages, row.env, row.tools)
            episodes = [
                replace(self, probe=probe)._episode(prompt, group, sampling, derive_seed(seed, group, place))
                for place, probe in enumerate(probes)
            ]
            return await self._score_group(await gather(episodes))

        finished = run_all(run_group(group, *given) for group, given in enumerate(groups))
        self._set_rewards(finished)
        return [
            [Scored(probe, one.trajectory.reward, _outcome(one)) for probe, one in zip(probes, episodes, strict=True)]
            for (_, probes), episodes in zip(groups, finished, strict=True)
        ]

    def _policy(self, sampling: Sampling, group: int, seed: int) -> EpisodePolicy:
        return _ScriptedPolicy(self.probe, self.tokenizer, sampling, self.limits)

    async def _one_token(self, prompt: TokenizedPrompt, group: int, sampling: Sampling, seed: int) -> Segment:
        return Segment.from_turn([], [self.tokenizer.end], [0.0], [0])


def _outcome(episode: FinishedEpisode) -> RewardOutcome:
    return replace(episode.outcome, failure=episode.trajectory.failure)


class Scorer:
    """Scores groups of probes. It gives up on a kind that keeps timing out, and on a reward that never answers."""

    def __init__(self, config: Config, agent: Agent, rewards: Rewards, chat: Chat | None) -> None:
        self._config, self.tokenizer = config, Tokenizer(chat)
        limits, progress = Limits(config.agent.max_turns), RunProgress(config.trainer.steps or 1)
        self._runner = _ScriptedRunner(
            _UNUSED, _UNUSED, agent, limits, rewards, config.reward, progress=progress, tokenizer=self.tokenizer
        )
        self._timeouts = Counter[str]()
        self.history: list[tuple[Prompt, Scored]] = []

    @property
    def is_down(self) -> bool:
        return bool(self.history) and all(
            one.outcome.excused or one.outcome.failure is Failure.TIMEOUT for _, one in self.history
        )

    def max_new_tokens(self, dataset: EvalSetConfig | None) -> int:
        return (dataset and dataset.max_new_tokens) or self._config.rollout.max_new_tokens

    def score(
        self, dataset: EvalSetConfig | None, groups: Sequence[tuple[Prompt, Sequence[Probe]]]
    ) -> list[list[Scored]]:
        """As in the first step or, for an evaluation set, before it. Probes that were given up on are left out."""
        evaluating, alone = dataset is not None, bool(dataset and dataset.env)
        progress = self._runner.progress.at(0 if evaluating else 1, evaluating)
        runner = replace(self._runner, evaluating=evaluating, env_alone=alone, progress=progress)
        sampling = Sampling(self.max_new_tokens(dataset), stop_strings=tuple(self._config.rollout.stop))
        results: list[list[Scored]] = []
        for batch in _growing_batches(len(groups)):
            kept = [(row, list(filter(self._is_worth_trying, probes))) for row, probes in groups[batch]]
            results += runner.score(kept, sampling, derive_seed(self._config.seed, "audit", len(self.history)))
            for (row, _), scored in zip(kept, results[batch], strict=True):
                self.history += [(row, one) for one in scored]
                self._timeouts.update(one.probe.kind for one in scored if one.outcome.failure is Failure.TIMEOUT)
        return results

    def _is_worth_trying(self, probe: Probe) -> bool:
        most = _MOST_FORMAT_TIMEOUTS if probe.kind == FORMAT else _MOST_TIMEOUTS
        return self._timeouts[probe.kind] < most and not self.is_down


def _growing_batches(count: int) -> Iterator[slice]:
    """Few at first, so that a reward that hangs is found out before it has been given much."""
    start, size = 0, 1
    while start < count:
        yield slice(start, start + size)
        start, size = start + size, min(2 * size, _MOST_GROUPS)
