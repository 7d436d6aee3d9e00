"""Plays prompts against an engine and scores the answers."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from rltrain.config.schema import RewardConfig
from rltrain.data.order import derive_seed
from rltrain.data.prompts import Prompt
from rltrain.engines.protocol import Engine, Request, Sampling
from rltrain.models.chat import Chat
from rltrain.rollout.reward_pool import RewardPool
from rltrain.rollout.reward_worker import Outcome, RewardCall
from rltrain.trajectory import Failure, StopReason, Trajectory

log = logging.getLogger(__name__)

TICK_S = 0.1
Tick = Callable[[], None]
"""Called again and again during a wait for episodes. If it raises, they are abandoned."""


class AbandonedError(Exception):
    """The caller no longer wanted the episodes."""


class Episode(NamedTuple):
    trajectory: Trajectory
    response: str
    failure_detail: str


@dataclass(frozen=True)
class Player:
    engine: Engine
    chat: Chat
    rewards: RewardPool
    config: RewardConfig

    def play(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        sampling: Sampling,
        seed: int,
        tick: Tick = lambda: None,
    ) -> list[Episode]:
        """`samples` episodes for each prompt, in order."""

        async def play_all() -> list[Episode]:
            everything = asyncio.gather(
                *(
                    self._episode(prompt, group, sampling, derive_seed(seed, group, prompt.row, sample))
                    for group, prompt in enumerate(prompts)
                    for sample in range(samples)
                )
            )
            try:
                while not everything.done():
                    tick()
                    await asyncio.wait([everything], timeout=TICK_S)
            finally:
                if everything.cancel():
                    await asyncio.gather(everything, return_exceptions=True)
            return everything.result()

        episodes = _run(play_all())
        for failure, what in [(Failure.TIMEOUT, "timed out"), (Failure.ERROR, "failed")]:
            if failed := [episode for episode in episodes if episode.trajectory.failure is failure]:
                first = f"row {failed[0].trajectory.row}: {failed[0].failure_detail}"
                log.warning(f"The reward {what} on {len(failed)} of {len(episodes)} answers. The first was for {first}")
        return episodes

    async def _episode(self, prompt: Prompt, group: int, sampling: Sampling, seed: int) -> Episode:
        given, turn = prompt.token_ids.tolist(), 0
        completion = await self.engine.generate(Request(given, sampling, group, derive_seed(seed, turn)))
        assert completion.stop_reason
        response = self.chat.response_text(completion.token_ids, sampling.stop_strings)
        if completion.stop_reason is StopReason.LENGTH and self.config.on_truncated != "score":
            outcome = Outcome(_fixed(self.config.on_truncated))
        else:
            outcome = await self.rewards.score(RewardCall(response, prompt.task, derive_seed(seed, "reward")))
        reward = outcome.score
        if outcome.failure:
            reward = _fixed(self.config.on_timeout if outcome.failure is Failure.TIMEOUT else self.config.on_error)
        segment = completion.segment(given)
        trajectory = Trajectory(
            [segment], reward, completion.stop_reason, group, prompt.row, outcome.failure, outcome.parts
        )
        return Episode(trajectory, response, outcome.detail)


def _fixed(setting: str | float) -> float | None:
    return None if isinstance(setting, str) else setting


def _run(work: Coroutine[Any, Any, list[Episode]]) -> list[Episode]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        # A notebook's thread already runs a loop.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)
