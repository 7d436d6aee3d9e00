"""Runs episodes on an engine and scores them."""

import logging
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rltrain.config.schema.reward import RewardConfig
from rltrain.data.order import derive_seed
from rltrain.data.prompts import TokenizedPrompt
from rltrain.engines.protocol import Engine
from rltrain.models.chat import Chat
from rltrain.rewards.call import RewardCall, RunProgress
from rltrain.rewards.outcome import RewardOutcome
from rltrain.rewards.scoring import Rewards
from rltrain.rollout.agent import Agent, EpisodeResult
from rltrain.rollout.event_loop import Tick, gather, run_all
from rltrain.rollout.policy import EpisodePolicy, Limits
from rltrain.types import Failure, Request, Sampling, Segment, StopReason, Trajectory

log = logging.getLogger(__name__)

_DURING_EPISODE = "while it ran, "


@dataclass
class FinishedEpisode:
    """An episode that is over, while its group may not be."""

    trajectory: Trajectory
    call: RewardCall
    outcome: RewardOutcome
    scored: bool
    """Whether the reward looked at it, so that the group's terms should too."""


@dataclass(frozen=True)
class EpisodeRunner:
    """Turns prompts into scored trajectories: an agent runs each episode on the engine, and the rewards score it."""

    engine: Engine
    chat: Chat
    agent: Agent
    limits: Limits
    rewards: Rewards
    config: RewardConfig
    evaluating: bool = False
    env_alone: bool = False
    """Whether the environment scores an episode even if the rollout function returns a reward."""
    progress: RunProgress = RunProgress()

    def run(
        self,
        prompts: Sequence[TokenizedPrompt],
        samples: int,
        sampling: Sampling,
        seed: int,
        tick: Tick = lambda: None,
        step: int = 0,
    ) -> list[Trajectory]:
        """`samples` episodes for each prompt, in order. Each runs at its own pace. Rewards are told the `step`."""
        runner = replace(self, progress=self.progress.at(step, self.evaluating))
        groups = [runner._group(prompt, group, samples, sampling, seed) for group, prompt in enumerate(prompts)]
        finished = run_all(groups, tick)
        self._set_rewards(finished)
        episodes = [item for group in finished for item in group]
        _warn_of_failures(episodes)
        return [item.trajectory for item in episodes]

    async def _group(
        self, prompt: TokenizedPrompt, group: int, samples: int, sampling: Sampling, seed: int
    ) -> list[FinishedEpisode]:
        seeds = [derive_seed(seed, group, prompt.row, sample) for sample in range(samples)]
        return await self._score_group(await gather([self._episode(prompt, group, sampling, own) for own in seeds]))

    async def _score_group(self, finished: list[FinishedEpisode]) -> list[FinishedEpisode]:
        if scored := [item for item in finished if item.scored]:
            outcomes = await self.rewards.finish([item.call for item in scored], [item.outcome for item in scored])
            for item, outcome in zip(scored, outcomes, strict=True):
                item.outcome = outcome
        return finished

    async def _episode(self, prompt: TokenizedPrompt, group: int, sampling: Sampling, seed: int) -> FinishedEpisode:
        def pending_call(ending: EpisodeResult) -> RewardCall | None:
            is_open = ending.policy.last is not None and self._preset_outcome(ending) is None
            return self._reward_call(prompt, ending, seed) if is_open else None

        policy = self._policy(sampling, group, seed)
        ending = await self.agent.run(policy, prompt, derive_seed(seed, "agent"), pending_call)
        policy, call = ending.policy, self._reward_call(prompt, ending, seed)
        if policy.last is None:
            return await self._without_response(prompt, group, sampling, ending, call)
        segments, preset = policy.context.segments, self._preset_outcome(ending)
        trajectory = Trajectory(
            segments, None, policy.stop_reason, group, prompt.row, None, ending.counts, call.response
        )
        if preset:
            return FinishedEpisode(trajectory, call, preset, preset.final)
        return FinishedEpisode(trajectory, call, await self.rewards.score(call, ending.env_score), True)

    def _policy(self, sampling: Sampling, group: int, seed: int) -> EpisodePolicy:
        return EpisodePolicy(self.engine, self.chat, sampling, self.limits, group, seed)

    def _reward_call(self, prompt: TokenizedPrompt, ending: EpisodeResult, seed: int) -> RewardCall:
        policy = ending.policy
        task, seed = replace(prompt.task, transcript=policy.transcript), derive_seed(seed, "reward")
        if policy.last is None:
            return RewardCall("", task, seed, prompt.env)
        response = ending.returned if isinstance(ending.returned, str) else policy.last.text
        *_, last = segments = policy.context.segments
        tokens = None if self.evaluating else sum(len(segment.sampled_positions) for segment in segments)
        ids, start = array("i", last.token_ids.tobytes()), int(last.loss_mask.argmax())
        return RewardCall(
            response, task, seed, prompt.env, tokens, ids, start, policy.stop_reason.cut_off, self.progress
        )

    def _preset_outcome(self, ending: EpisodeResult) -> RewardOutcome | None:
        """The outcome of an episode that is not for the reward to score."""
        if ending.failure:
            return replace(ending.failure, detail=_DURING_EPISODE + ending.failure.detail)
        on_truncated = self.config.on_truncated
        # In an evaluation, leaving out the responses that ran on would flatter the model.
        is_scored = on_truncated == "score" or (self.evaluating and on_truncated == "drop")
        if ending.policy.stop_reason.cut_off and not is_scored:
            return RewardOutcome(_fixed_reward(on_truncated))
        return ending.returned if isinstance(ending.returned, RewardOutcome) and not self.env_alone else None

    async def _without_response(
        self, prompt: TokenizedPrompt, group: int, sampling: Sampling, end: EpisodeResult, call: RewardCall
    ) -> FinishedEpisode:
        """An episode in which the policy never responded still has to be counted, and a trajectory needs a token."""
        segment = await self._one_token(prompt, group, sampling, call.seed)
        late = RewardOutcome(failure=Failure.TIMEOUT, detail="agent.timeout_s passed before any response")
        idle = RewardOutcome(failure=Failure.ERROR, detail="nothing was sampled")
        cause = end.failure or (late if end.timed_out else idle)
        trajectory = Trajectory([segment], None, StopReason.STOP, group, prompt.row, cause.failure)
        return FinishedEpisode(trajectory, call, RewardOutcome(detail=_DURING_EPISODE + cause.detail), False)

    async def _one_token(self, prompt: TokenizedPrompt, group: int, sampling: Sampling, seed: int) -> Segment:
        given, images = prompt.token_ids.tolist(), self.chat.render(prompt.messages).images
        request = Request(given, replace(sampling, max_new_tokens=1), group, seed, images=images)
        return (await self.engine.generate(request)).segment(given, images)

    def _set_rewards(self, groups: Sequence[Sequence[FinishedEpisode]]) -> None:
        earned = [[item.outcome.score for item in group if item.outcome.score is not None] for group in groups]
        # Where a whole group has failed, 0 could be the best reward of the batch, which a critic would see.
        batch = [score for scores in earned for score in scores]
        for group, scores in zip(groups, earned, strict=True):
            worst = min([0.0, *(scores or batch)])
            for item in group:
                self._set_reward(item, worst)

    def _set_reward(self, finished: FinishedEpisode, worst: float) -> None:
        """An evaluation leaves a failure without a reward, and makes up for it over its whole set."""
        trajectory, outcome, env = finished.trajectory, finished.outcome, finished.call.env
        trajectory.reward = outcome.score
        if outcome.failure:
            setting = self.config.on_timeout if outcome.failure is Failure.TIMEOUT else self.config.on_error
            penalty = worst if setting == "worst" and not self.evaluating else _fixed_reward(setting)
            trajectory.failure, trajectory.reward = outcome.failure, None if outcome.excused else penalty
        trajectory.reward_parts = outcome.parts | trajectory.reward_parts
        counted = worst if self.evaluating and trajectory.reward is None else trajectory.reward
        if self.agent.spec.mixed and not self.env_alone and counted is not None:
            trajectory.reward_parts[f"env/{env if env and ':' not in env else 'default'}"] = counted


def _warn_of_failures(episodes: Sequence[FinishedEpisode]) -> None:
    kinds = [(Failure.TIMEOUT, "timed out"), (Failure.ERROR, "failed"), (None, "failed in a term of weight 0")]
    for failure, what in kinds:
        if failed := [e for e in episodes if e.outcome.detail and e.trajectory.failure is failure]:
            row, detail = failed[0].trajectory.row, failed[0].outcome.detail
            who = "The episode" if detail.startswith(_DURING_EPISODE) else "The reward"
            count = f"{len(failed)} of {len(episodes)} responses"
            log.warning(f"{who} {what} on {count}. The first was for row {row}: {detail}")


def _fixed_reward(setting: str | float) -> float | None:
    return None if isinstance(setting, str) else setting
