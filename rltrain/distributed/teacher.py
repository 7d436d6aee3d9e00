"""A teacher that a frozen engine group serves, behind the interface of one that the workers hold."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count

from torch import Tensor

from rltrain.algorithms.batch import padded
from rltrain.engines.protocol import Engine
from rltrain.types import Request, Sampling, Segment, Trajectory

# An engine has to sample something, so it needs room for one token more than a segment has.
_SCORING = Sampling(max_new_tokens=1, score_prompt=True)


@dataclass(frozen=True)
class ServedTeacher:
    """A `Scorer` that asks an engine for the log-probs of each segment as a prompt."""

    engine: Engine

    def score(self, trajectories: Sequence[Trajectory]) -> Tensor:
        """At temperature 1."""
        with ThreadPoolExecutor(1) as thread:  # The caller's own may be running a loop, as in a notebook.
            return padded(thread.submit(asyncio.run, self._score_all(trajectories)).result())

    def offload(self) -> None:
        """A frozen group has devices of its own."""

    async def _score_all(self, trajectories: Sequence[Trajectory]) -> list[list[float]]:
        numbers = count()
        parts = await asyncio.gather(
            *(asyncio.gather(*(self._score(segment, next(numbers)) for segment in t.segments)) for t in trajectories)
        )
        return [[score for part in own for score in part] for own in parts]

    async def _score(self, segment: Segment, number: int) -> list[float]:
        """Each request is a group of its own: the prefix cache holds no log-probs, so nothing ties it to a server."""
        sampled = segment.sampled_positions.tolist()
        prompt = segment.token_ids[: sampled[-1] + 1].tolist()
        request = Request(prompt, _SCORING, number, seed=0, images=segment.images)
        logprobs = (await self.engine.generate(request)).prompt_logprobs
        assert logprobs is not None
        return [logprobs[position] for position in sampled]
