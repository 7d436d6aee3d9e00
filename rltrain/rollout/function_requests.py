"""Serves what a rollout function asks for from its worker process: the policy's replies, and tool calls."""

import asyncio
import pickle
from time import monotonic
from typing import Any

from rlgym import OutageError
from rltrain.errors import describe
from rltrain.rollout.episode_worker import CallEvent, EpisodeCodeError
from rltrain.rollout.policy import DraftReply, EpisodePolicy
from rltrain.rollout.remote_episode import RemoteEpisode, WorkerLostError
from rltrain.rollout.remote_policy import LimitError


class FunctionRequests:
    """One rollout function's requests. A response becomes part of the episode only when the function receives it."""

    def __init__(self, episode: RemoteEpisode, policy: EpisodePolicy) -> None:
        self._episode, self._policy = episode, policy
        self._serving: dict[int, asyncio.Task[None]] = {}
        self._sent: dict[int, DraftReply] = {}
        self._served_at = 0.0

    def waited_until(self) -> float:
        """When the function last had to wait for the policy or a tool."""
        return monotonic() if self._serving or self._policy.is_busy else max(self._served_at, self._policy.responded_at)

    def handle(self, event: CallEvent, value: Any) -> None:
        if event is CallEvent.REQUEST:
            self._serving[value[0]] = task = asyncio.create_task(self._serve(*value))
            task.add_done_callback(lambda _: self._serving.pop(value[0]))
        elif event is CallEvent.RECEIVED and value in self._sent:
            self._policy.accept(self._sent.pop(value))
        elif event is CallEvent.WITHDRAWN and value in self._sent:
            self._policy.discard(self._sent.pop(value))
        elif event is CallEvent.WITHDRAWN and value in self._serving:
            self._serving[value].cancel()

    async def aclose(self) -> None:
        if tasks := [*self._serving.values()]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _serve(self, request: int, kind: str, arguments: bytes) -> None:
        result: Any = None
        raised: Exception | None = None
        try:
            if kind == "tool":
                result = await self._episode.call_tool(*pickle.loads(arguments))
            else:
                draft = self._sent[request] = await self._policy.sample(*pickle.loads(arguments))
                result = draft.reply
        except LimitError as error:
            raised = LimitError(str(error))
        except (EpisodeCodeError, WorkerLostError) as error:
            raised = OutageError(str(error))
        except Exception as error:
            raised = ValueError(describe(error))
        self._served_at = monotonic()
        self._episode.worker.client.call("respond", request, result, raised)
