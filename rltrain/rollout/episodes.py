"""Plays prompts against an engine and scores the answers."""

import logging
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rltrain.config.schema.reward import RewardConfig
from rltrain.data.order import derive_seed
from rltrain.data.prompts import TokenizedPrompt
from rltrain.engines.protocol import Engine
from rltrain.models.chat import Chat
from rltrain.rewards.call import RewardCall
from rltrain.rewards.scoring import Rewards
from rltrain.rewards.worker import Outcome
from rltrain.rollout.agent import Agent, Ending
from rltrain.rollout.event_loop import Tick, gather, run_all
from rltrain.rollout.policy import Limits, Policy
from rltrain.types import Failure, Request, Sampling, StopReason, Trajectory

log = logging.getLogger(__name__)

_IN_PLAY = "while it was played, "


class Episode(NamedTuple):
    trajectory: Trajectory
    response: str
    failure_detail: str


@dataclass
class _Played:
    """An episode that is over, while its group may not be."""

    trajectory: Trajectory
    call: RewardCall
    outcome: Outcome
    scored: bool
    """Whether the reward looked at it, so that the group's terms should too."""


@dataclass(frozen=True)
class EpisodeRunner:
    engine: Engine
    chat: Chat
    agent: Agent
    limits: Limits
    rewards: Rewards
    config: RewardConfig
    evaluating: bool = False
    env_alone: bool = False
    """Whether the environment scores an episode even if the rollout function returns a reward."""
    total_steps: int = 0

    def play(
        self,
        prompts: Sequence[TokenizedPrompt],
        samples: int,
        sampling: Sampling,
        seed: int,
        tick: Tick = lambda: None,
    ) -> list[Episode]:
        """`samples` episodes for each prompt, in order. Each runs at its own pace."""
        groups = [self._group(prompt, group, samples, sampling, seed) for group, prompt in enumerate(prompts)]
        played = run_all(groups, tick)
        earned = [[item.outcome.score for item in group if item.outcome.score is not None] for group in played]
        # Where a whole group has failed, 0 could be the best reward of the batch, which a critic would see.
        batch = [score for scores in earned for score in scores]
        episodes = [
            self._settle(item, worst=min([0.0, *(scores or batch)]))
            for group, scores in zip(played, earned, strict=True)
            for item in group
        ]
        _warn_of_failures(episodes)
        return episodes

    async def _group(
        self, prompt: TokenizedPrompt, group: int, samples: int, sampling: Sampling, seed: int
    ) -> list[_Played]:
        seeds = [derive_seed(seed, group, prompt.row, sample) for sample in range(samples)]
        played = await gather([self._episode(prompt, group, sampling, own) for own in seeds])
        if scored := [item for item in played if item.scored]:
            outcomes = await self.rewards.finish([item.call for item in scored], [item.outcome for item in scored])
            for item, outcome in zip(scored, outcomes, strict=True):
                item.outcome = outcome
        return played

    async def _episode(self, prompt: TokenizedPrompt, group: int, sampling: Sampling, seed: int) -> _Played:
        def question(ending: Ending) -> RewardCall | None:
            is_open = ending.policy.last is not None and self._given(ending) is None
            return self._call(prompt, ending, seed) if is_open else None

        policy = Policy(self.engine, self.chat, sampling, self.limits, group, seed)
        ending = await self.agent.play(policy, prompt, derive_seed(seed, "agent"), question)
        policy, call = ending.policy, self._call(prompt, ending, seed)
        if policy.last is None:
            return await self._unplayed(prompt, group, sampling, ending, call)
        segments, given = policy.context.segments, self._given(ending)
        trajectory = Trajectory(
            segments, None, policy.stop_reason, group, prompt.row, None, ending.counts, call.response
        )
        if given:
            return _Played(trajectory, call, given, given.final)
        return _Played(trajectory, call, await self.rewards.score(call, ending.env_score), True)

    def _call(self, prompt: TokenizedPrompt, ending: Ending, seed: int) -> RewardCall:
        policy = ending.policy
        task, seed = replace(prompt.task, transcript=policy.transcript), derive_seed(seed, "reward")
        if policy.last is None:
            return RewardCall("", task, seed, prompt.env)
        response = ending.result if isinstance(ending.result, str) else policy.last.text
        *_, last = segments = policy.context.segments
        tokens = None if self.evaluating else sum(len(segment.sampled_positions) for segment in segments)
        ids, start = array("i", last.token_ids.tobytes()), int(last.loss_mask.argmax())
        cut_off, step = policy.stop_reason.cut_off, int(last.versions.max())
        return RewardCall(response, task, seed, prompt.env, tokens, ids, start, cut_off, step, self.total_steps)

    def _given(self, ending: Ending) -> Outcome | None:
        """The outcome of an episode that is not for the reward to score."""
        if ending.failure:
            return replace(ending.failure, detail=_IN_PLAY + ending.failure.detail)
        on_truncated = self.config.on_truncated
        # In an evaluation, leaving out the answers that ran on would flatter the model.
        is_scored = on_truncated == "score" or (self.evaluating and on_truncated == "drop")
        if ending.policy.stop_reason.cut_off and not is_scored:
            return Outcome(_fixed(on_truncated))
        return ending.result if isinstance(ending.result, Outcome) and not self.env_alone else None

    async def _unplayed(
        self, prompt: TokenizedPrompt, group: int, sampling: Sampling, end: Ending, call: RewardCall
    ) -> _Played:
        """An episode in which the policy never answered still has to be counted, and a trajectory needs a token."""
        given, images = prompt.token_ids.tolist(), self.chat.render(prompt.messages).images
        request = Request(given, replace(sampling, max_new_tokens=1), group, call.seed, images=images)
        segment = (await self.engine.generate(request)).segment(given, images)
        late = Outcome(failure=Failure.TIMEOUT, detail="agent.timeout_s passed before any answer")
        cause = end.failure or (late if end.timed_out else Outcome(failure=Failure.ERROR, detail="nothing was sampled"))
        failure, detail = cause.failure, cause.detail
        trajectory = Trajectory([segment], None, StopReason.STOP, group, prompt.row, failure)
        return _Played(trajectory, call, Outcome(detail=_IN_PLAY + detail), False)

    def _settle(self, played: _Played, worst: float) -> Episode:
        """An evaluation leaves a failure without a reward, and makes up for it over its whole set."""
        trajectory, outcome, env = played.trajectory, played.outcome, played.call.env
        trajectory.reward = outcome.score
        if outcome.failure:
            setting = self.config.on_timeout if outcome.failure is Failure.TIMEOUT else self.config.on_error
            penalty = worst if setting == "worst" and not self.evaluating else _fixed(setting)
            trajectory.failure, trajectory.reward = outcome.failure, None if outcome.excused else penalty
        trajectory.reward_parts = outcome.parts | trajectory.reward_parts
        counted = worst if self.evaluating and trajectory.reward is None else trajectory.reward
        if self.agent.script.mixed and not self.env_alone and counted is not None:
            trajectory.reward_parts[f"env/{env if env and ':' not in env else 'default'}"] = counted
        return Episode(trajectory, played.call.response, outcome.detail)


def _warn_of_failures(episodes: Sequence[Episode]) -> None:
    kinds = [(Failure.TIMEOUT, "timed out"), (Failure.ERROR, "failed"), (None, "failed in a term of weight 0")]
    for failure, what in kinds:
        if failed := [e for e in episodes if e.failure_detail and e.trajectory.failure is failure]:
            first = f"row {failed[0].trajectory.row}: {failed[0].failure_detail}"
            who = "The episode" if failed[0].failure_detail.startswith(_IN_PLAY) else "The reward"
            log.warning(f"{who} {what} on {len(failed)} of {len(episodes)} answers. The first was for {first}")


def _fixed(setting: str | float) -> float | None:
    return None if isinstance(setting, str) else setting
